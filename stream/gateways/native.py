"""Our own WebSocket protocol: audio in binary messages, and all else in JSON."""

from typing import Annotated, Any

import msgspec

from voxloom.stream.audio.encodings import encode
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.messages import parsed
from voxloom.stream.gateways.sessions import Handler, Peer, Session, Sessions, new_id
from voxloom.stream.gateways.uploads import Upload
from voxloom.stream.net.protocol import checked_id, malformed
from voxloom.stream.results import Result
from voxloom.stream.validation import suggestion

_SCORES = 1 << 14  # in one message, which so stays below the 1 MiB that many clients allow
_SAMPLES = 1 << 16  # likewise


class _Message(msgspec.Struct, tag=lambda name: name[1:].lower(), forbid_unknown_fields=True):
    pass


class _Start(_Message):
    id: str | None = None
    model: str | None = None
    rate: int | None = None  # without which the audio is a file
    encoding: str | None = None
    track: Annotated[int, msgspec.Meta(ge=0)] | None = None  # of a file
    settings: dict[str, Any] | None = None
    want: tuple[str, ...] = ("events", "audio")
    live: bool | None = None  # whether it is a call or a file; None: judge by its pace
    stages: frozenset[str] | None = None  # whose scores are wanted


class _Configure(_Message):
    settings: dict[str, Any]


class _End(_Message):
    pass


_MESSAGE = msgspec.json.Decoder[_Start | _Configure | _End](
    _Start | _Configure | _End, strict=False
)


class Native(Handler):
    name = "stream"

    def __init__(self, sessions: Sessions, peer: Peer) -> None:
        super().__init__(sessions, peer)
        self._start: _Start | None = None
        self._session: Session | None = None
        self._upload: Upload | None = None
        self._rows: dict[str, int] = {}  # sent, by stage

    def receive(self, message: str | bytes) -> None:
        if isinstance(message, bytes):
            if self._start is None and message:
                self._begin(_Start())
            if self._upload:
                self._upload.write(message)
            elif self._session:
                self._session.feed(message)
            return
        match parsed(message, _MESSAGE):
            case _Start() as start if self._start is None:
                self._begin(start)
            case _Configure(settings) if self._session:
                self._session.configure(settings, self._configured)
            case _Configure():
                self._configured("settings can be changed once the stream is ready")
            case _End():
                self.leave()
            case _:
                raise malformed("a stream has one start, which comes before its audio")

    def opened(self, session: Session) -> None:
        own = {"id": session.id, "model": self._offer.name, "rate": session.rate}
        self._say("ready", **own, encoding=self._encoding)

    def heard(self, session: Session, result: Result) -> None:
        assert self._start
        for stage, own in (result.stages or {self._offer.name: result}).items():
            if own.scores.size and (self._start.stages is None or stage in self._start.stages):
                step = max(_SCORES // own.scores.shape[1], 1)
                first = self._rows.get(stage, 0)
                for at in range(0, len(own.scores), step):
                    rows = own.scores[at : at + step].tolist()
                    self._say("scores", stage=stage, first=first + at, scores=rows)
                self._rows[stage] = first + len(own.scores)
        if result.audio is not None:
            for at in range(0, len(result.audio), _SAMPLES):
                self.peer.send(encode(result.audio[at : at + _SAMPLES], self._encoding))
        if result.behind:
            self._say("behind", seconds=result.behind)
        for event in result.events:
            fields = event.as_dict()
            if event.audio is not None:
                fields["audio"] = encode(event.audio, self._encoding)
            self._say(**fields)

    def failed(self, session: Session, error: StreamError) -> None:
        if self._upload:
            self._upload.abandon(error)
        self.leave(error)

    def abandon(self, error: StreamError) -> None:
        if self._upload:
            self._upload.abandon(error)
        super().abandon(error)

    def flush(self) -> None:
        if self._upload:
            self._upload.end()
        else:
            super().flush()

    def close_if_done(self) -> None:
        if not self._upload:
            super().close_if_done()

    def farewell(self) -> None:
        if self.error:
            self._say("error", code=self.error.code, message=str(self.error))
        else:
            self._say("end")

    def _begin(self, start: _Start) -> None:
        self._start, self._offer = start, self.sessions.offer(start.model)
        self._id = new_id(self) if start.id is None else checked_id(start.id)
        scored = [stage.name for stage in self._offer.stages]
        if stray := min((start.stages or set()) - {*scored}, default=None):
            advice = suggestion(stray[:80], scored) if scored else "this model gives no scores"
            raise malformed(f"no stage with scores is named {stray[:80]!r}: {advice}")
        if start.rate is not None:
            self._encoding = self._open(start.rate, start.encoding or "s16le").encoding
        elif start.encoding is not None:
            raise StreamError("rate", "raw samples need a rate, and a file needs no encoding")
        else:
            self._encoding = "s16le"
            self._upload = Upload(self._open, self.count, self._decoded, start.track)

    def _open(self, rate: int, encoding: str = "f32le") -> Session:
        assert self._start
        asked = self._start.settings, self._start.want, self._start.live
        self._session = Session(self, self._id, self._offer.name, rate, encoding, *asked)
        return self._session

    def _decoded(self, error: StreamError | None) -> None:
        self._upload, self.leaving = None, False
        self.leave(error)

    def _configured(self, refusal: str | None) -> None:
        self._say("configured", refusal=refusal)

    def _say(self, type: str, **fields: object) -> None:
        self.peer.send(msgspec.json.encode({"type": type, **fields}), text=True)
