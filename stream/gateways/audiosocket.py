"""Asterisk's AudioSocket. A message is a kind, a length of two bytes, and a payload."""

import struct
import time
import uuid

from voxloom.stream.audio.encodings import encode
from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.byte_rate import ByteRateCheck
from voxloom.stream.gateways.handlers import Handler, Peer
from voxloom.stream.gateways.sessions import ClientPool, Session
from voxloom.stream.net.protocol import malformed
from voxloom.stream.results import Result

_HEADER = struct.Struct(">BH")
# Other kinds, such as a keypad's digit, are passed over.
_HANGUP, _ID, _AUDIO, _ERROR = 0x00, 0x01, 0x10, 0xFF
_RATES = dict(enumerate((8000, 12000, 16000, 24000, 32000, 44100, 48000, 96000, 192000), _AUDIO))
_BYTE_RATES = {kind: SampleFormat.of("s16le").offset(rate) for kind, rate in _RATES.items()}
_PACKET_SIZES = {kind: size // 50 for kind, size in _BYTE_RATES.items()}  # of 20 ms
_CALLER_HUNG_UP = b"\x01"  # an error's code


class AudioSocket(Handler):
    name = "audiosocket"
    is_telephony = True

    def __init__(self, pool: ClientPool, peer: Peer, return_audio: bool) -> None:
        super().__init__(pool, peer)
        self._return_audio = return_audio
        self._id, self._kind = "", _AUDIO
        self._session: Session | None = None
        self._cleaned = bytearray()  # less than a packet

    def next_message(self, buffer: bytearray) -> tuple[int, bytes] | None:
        if len(buffer) < _HEADER.size:
            return None
        kind, size = _HEADER.unpack_from(buffer)
        if not self._id and kind not in (_HANGUP, _ID, _ERROR):
            raise malformed("a call begins with its UUID")
        if len(buffer) < (end := _HEADER.size + size):
            return None
        payload = bytes(buffer[_HEADER.size : end])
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
            self.may_be_silent = True  # A caller on hold sends nothing.
        elif kind == _HANGUP or message == (_ERROR, _CALLER_HUNG_UP):
            self.close()
        elif kind == _ERROR:
            raise StreamError("peer", f"Asterisk reports the error 0x{payload[:8].hex()}")

    def on_result(self, session: Session, result: Result) -> None:
        """Asterisk plays each message as one frame, as it comes, so each holds the usual 20 ms."""
        if result.audio is not None:
            self._cleaned += encode(result.audio, "s16le")
        size = _PACKET_SIZES[self._kind]
        while len(self._cleaned) >= (1 if result.final else size):
            packet = self._cleaned[:size]
            del self._cleaned[:size]
            self.peer.send(_HEADER.pack(self._kind, len(packet)) + packet)

    def keep_alive(self) -> None:
        """Asterisk hangs up after 2 s of no traffic, and takes an empty frame for an error."""
        if self._id:
            size = _PACKET_SIZES[self._kind]
            self.peer.send(_HEADER.pack(self._kind, size) + bytes(size))

    def probe(self) -> None:
        if not self._return_audio:  # Cleaned audio is a probe, and silence would spoil it.
            self.keep_alive()

    def _send_last(self) -> None:
        """An error stops Asterisk's dialplan, so a call that is merely refused gets none."""
        if self.error and self.error.code == "encoding":
            self.peer.send(_HEADER.pack(_ERROR, 0))
        self.peer.send(_HEADER.pack(_HANGUP, 0))

    def _take(self, kind: int, audio: bytes) -> None:
        if self._session is None:
            self._session = self._open(kind)
        elif kind != self._kind:
            change = f"from {self._session.rate} to {_RATES[kind]} Hz"
            raise StreamError("rate", f"call {self._id} changed {change}")
        if measured := self._byte_rate.wrong_rate(len(audio), time.monotonic()):
            cause = (
                f"call {self._id} sends {measured:,.0f} bytes a second, but its kind 0x{kind:02x} "
                f"means 16-bit samples at {_RATES[kind]} Hz, which take {_BYTE_RATES[kind]:,}: "
                "name the codec, as in Dial(AudioSocket/HOST:PORT/UUID/c(slin))"
            )
            self.abort(StreamError("encoding", cause))
        else:
            self._session.feed(audio)

    def _open(self, kind: int) -> Session:
        offer, rate, self._kind = self.inventory.offer(), _RATES[kind], kind
        self._byte_rate = ByteRateCheck(_BYTE_RATES[kind], _BYTE_RATES.values())
        self._return_audio &= offer.audio
        want = ("events", "audio") if self._return_audio else ("events",)
        return Session(self, self._id, offer.name, rate, "s16le", want=want, live=True)
