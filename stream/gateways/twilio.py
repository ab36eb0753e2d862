"""Twilio's Media Streams: JSON messages that carry 8 kHz mu-law, on one track or two."""

import time
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from voxloom.stream.audio.encodings import encode
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.access import AccessPolicy
from voxloom.stream.gateways.far_end import TrackJoiner, interleaved
from voxloom.stream.gateways.handlers import Handler, Peer, SteadyCall, parsed
from voxloom.stream.gateways.sessions import ClientPool, Session
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import malformed
from voxloom.stream.results import Result

RATE = 8000
MAX_LEAD = 60  # seconds by which a track's gaps may add up to more than its call has lasted
_TOKEN_TIMEOUT = 5  # seconds for each message until the token, as a stranger takes a call's place
_JITTER = 160  # bytes: a timestamp that is off by less than a packet shows no gap

_Number = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]


class _Format(msgspec.Struct, frozen=True, rename="camel"):
    encoding: str = "audio/x-mulaw"
    sample_rate: int = RATE
    channels: int = 1


class _Parameters(msgspec.Struct, frozen=True):
    """The `<Parameter>`s of a `<Stream>` that are for us."""

    token: str | None = None
    id: str | None = None
    model: str | None = None
    settings: str = "{}"
    return_audio: bool | None = None


class _Start(msgspec.Struct, rename="camel"):
    stream_sid: str = ""
    call_sid: str = ""
    tracks: tuple[str, ...] = ()
    media_format: _Format = _Format()
    custom_parameters: _Parameters = _Parameters()


class _Media(msgspec.Struct, gc=False):
    payload: bytes
    track: Literal["inbound", "outbound"] = "inbound"
    timestamp: _Number = 0  # milliseconds
    chunk: _Number | None = None


class _Message(msgspec.Struct, rename="camel", gc=False):
    event: str
    stream_sid: str = ""
    start: _Start | None = None
    media: _Media | None = None


_MESSAGE = msgspec.json.Decoder(_Message, strict=False)  # Its numbers come as strings.
_SETTINGS = msgspec.json.Decoder(dict[str, Any])


@dataclass(slots=True)
class _Track:
    session: Session
    length: int = 0  # samples, each of which is a byte
    chunk: int = -1  # the latest
    fill: int = 0  # bytes of silence
    gaps: int = 0  # after the first packet, which is seldom at 0
    repeats: int = 0

    def skip(self, size: int, chunk: int) -> None:
        self.length, self.chunk = self.length + size, chunk


class Twilio(Handler):
    name = "twilio"
    is_telephony = True

    def __init__(
        self, pool: ClientPool, peer: Peer, return_audio: bool, access: AccessPolicy | None = None
    ) -> None:
        """With `access`, the call has yet to give the token."""
        super().__init__(pool, peer)
        self._return_audio, self._access = return_audio, access
        self._id, self._greeted = "", False
        self._tracks: dict[str, _Track] = {}
        self._joiner: TrackJoiner | None = None  # if the outbound track is the caller's far end
        if access:
            self.idle_timeout = _TOKEN_TIMEOUT

    def receive(self, message: str | bytes) -> None:
        head = parsed(message, _MESSAGE)
        if head.event == "media" and head.media:
            self._take(head.media)
        elif head.event == "start" and head.start:
            self._start(head.start, head.start.stream_sid or head.stream_sid)
        elif head.event == "stop":
            self.close()
        elif head.event in ("media", "start"):
            raise malformed(f"a {head.event} message has no `{head.event}`")
        elif self._access and not self._id and self._greeted:
            raise StreamError("denied", "the token must come in the second message, the start")
        self._greeted = True

    def steady(self) -> SteadyCall | None:
        if self._joiner or [*self._tracks] != ["inbound"]:
            return None
        track = self._tracks["inbound"]
        return SteadyCall(track.session, _next_packet, track.chunk, track.skip)

    def on_result(self, session: Session, result: Result) -> None:
        if result.audio is not None and len(result.audio):
            media = {"payload": encode(result.audio, "mulaw")}
            message = {"event": "media", "streamSid": self._stream, "media": media}
            self.peer.send(msgspec.json.encode(message), text=True)

    def on_end(self, session: Session) -> None:
        for track in self._tracks.values():
            if track.session is session and (track.gaps or track.repeats):
                counts = {"gaps": track.gaps, "repeats": track.repeats}
                log("packets astray", "warning", id=session.id, **counts, filled=track.fill / RATE)

    def _finish_sessions(self) -> None:
        if self._joiner and not self._tracks["inbound"].session.finished:
            self._joiner.release()
        super()._finish_sessions()

    def _start(self, start: _Start, stream: str) -> None:
        own = start.custom_parameters
        if self._access and not self._access.admits(own.token):
            raise StreamError("denied", "the <Parameter> named token is missing or wrong")
        self.idle_timeout = Handler.idle_timeout
        if self._id or not stream:
            raise malformed("a call has one start, with a streamSid")
        if start.media_format != _Format():
            raise StreamError("encoding", "a call's audio must be mono mu-law at 8000 Hz")
        offer = self.inventory.offer(own.model)
        self._model = offer.name
        self._settings = parsed(own.settings, _SETTINGS)
        self._id, self._is_named = own.id or start.call_sid or stream, bool(own.id)
        self._stream, self._began = stream, time.monotonic()
        if own.return_audio is not None:
            self._return_audio = own.return_audio
        # Only <Connect> can take audio back, and it never has an outbound track.
        self._return_audio &= "outbound" not in start.tracks
        self._has_far_end = offer.far_end and {"inbound", "outbound"} <= {*start.tracks}
        if self._has_far_end:
            self._joiner = TrackJoiner(self._open("inbound").session)

    def _open(self, name: str) -> _Track:
        if not self._id:
            raise malformed("audio came before the start")
        id = self._id if name == "inbound" else f"{self._id}/{name}"
        if not self._is_named and self.pool.model(self._model).is_taken(id):
            id += f"/{self._stream}"  # A call may have several streams.
        want = ("events", "audio") if self._return_audio and name == "inbound" else ("events",)
        options: dict[str, Any] = {"settings": self._settings, "want": want, "live": True}
        options |= {"far_end": "interleaved"} if self._has_far_end else {}
        self._tracks[name] = _Track(Session(self, id, self._model, RATE, "mulaw", **options))
        return self._tracks[name]

    def _take(self, media: _Media) -> None:
        track = self._tracks.get(media.track) or self._open(media.track)
        gap = media.timestamp * (RATE // 1000) - track.length
        if media.chunk is not None:
            if media.chunk <= track.chunk and gap < 0:
                track.repeats += 1
                return
            track.chunk = media.chunk
        if gap := gap * (gap >= _JITTER):
            track.fill += gap
            if track.fill > (time.monotonic() - self._began + MAX_LEAD) * RATE:
                raise malformed("its timestamp is far beyond the length of the call")
            track.gaps += bool(track.length)
        audio, session = media.payload, track.session
        track.length += gap + len(audio)
        if self._joiner and media.track == "inbound":
            self._joiner.hear(gap, audio)
            return
        if self._joiner:
            self._joiner.play(gap, audio)
            audio = interleaved(audio, b"")  # It has events of its own too, with no echo to cancel.
        if gap:
            session.pad(session.format.offset(gap))
        session.feed(audio)


def _next_packet(text: bytes, length: int, chunk: int) -> tuple[bytes, int] | None:
    """The audio and the number of an inbound packet that is no repeat, and follows no gap."""
    try:
        head = _MESSAGE.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if head.event == "media" and (media := head.media) and media.track == "inbound":
        number, gap = media.chunk, media.timestamp * (RATE // 1000) - length
        if gap < _JITTER and (number is None or number > chunk):
            return media.payload, chunk if number is None else number
    return None
