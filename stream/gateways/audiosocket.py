"""Asterisk's AudioSocket. A message is a kind, a length of two bytes, and a payload."""

import struct
import uuid

from voxloom.stream.audio.encodings import encode
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.sessions import Handler, Peer, Session, Sessions
from voxloom.stream.net.protocol import malformed
from voxloom.stream.results import Result

_HEAD = struct.Struct(">BH")
_HANGUP, _ID, _ERROR = 0x00, 0x01, 0xFF  # other kinds, such as a keypad's digit, are passed over
_RATES = dict(enumerate((8000, 12000, 16000, 24000, 32000, 44100, 48000, 96000, 192000), 0x10))
_CALLER_HUNG_UP = b"\x01"  # an error's code


class AudioSocket(Handler):
    name = "audiosocket"

    def __init__(self, sessions: Sessions, peer: Peer, return_audio: bool) -> None:
        super().__init__(sessions, peer)
        self._want = ("events", "audio") if return_audio else ("events",)
        self._id = ""
        self._session: Session | None = None
        self._cleaned = bytearray()  # less than a packet

    def split(self, buffer: bytearray) -> tuple[int, bytes] | None:
        if len(buffer) < _HEAD.size:
            return None
        kind, size = _HEAD.unpack_from(buffer)
        if not self._id and kind not in (_HANGUP, _ID, _ERROR):
            raise malformed("a call begins with its UUID")
        if len(buffer) < (end := _HEAD.size + size):
            return None
        payload = bytes(buffer[_HEAD.size : end])
        del buffer[:end]
        return kind, payload

    def receive(self, message: tuple[int, bytes]) -> None:
        kind, payload = message
        if kind in _RATES:
            self._take(kind, payload)
        elif kind == _ID:
            if self._id or len(payload) != 16:
                raise malformed("a call has one UUID, of 16 bytes")
            self._id = str(uuid.UUID(bytes=payload))
        elif kind == _HANGUP or message == (_ERROR, _CALLER_HUNG_UP):
            self.leave()
        elif kind == _ERROR:
            raise StreamError("peer", f"Asterisk reports the error 0x{payload[:8].hex()}")

    def heard(self, session: Session, result: Result) -> None:
        """Asterisk plays each message as one frame, as it comes, so each holds the usual 20 ms."""
        if result.audio is not None:
            self._cleaned += encode(result.audio, "s16le")
        size = session.rate // 50 * 2
        while len(self._cleaned) >= (1 if result.final else size):
            packet = self._cleaned[:size]
            del self._cleaned[:size]
            self.peer.send(_HEAD.pack(self._kind, len(packet)) + packet)

    def farewell(self) -> None:
        self.peer.send(_HEAD.pack(_HANGUP, 0))

    def _take(self, kind: int, audio: bytes) -> None:
        if self._session is None:
            model, self._kind = self.sessions.offer().name, kind
            self._session = Session(
                self, self._id, model, _RATES[kind], "s16le", want=self._want, live=True
            )
        elif kind != self._kind:
            change = f"from {self._session.rate} to {_RATES[kind]} Hz"
            raise StreamError("rate", f"call {self._id} changed {change}")
        self._session.feed(audio)
