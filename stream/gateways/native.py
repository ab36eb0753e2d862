"""Our own WebSocket protocol: audio in binary messages, and all else in JSON."""

from functools import partial
from typing import Annotated, Any

import msgspec

from voxloom.stream.audio.encodings import encode
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.handlers import Handler, Peer, parsed
from voxloom.stream.gateways.sessions import ClientPool, Session
from voxloom.stream.gateways.uploads import Upload
from voxloom.stream.net.protocol import checked_id, malformed
from voxloom.stream.results import Result
from voxloom.stream.validation import suggestion

# A message holds no more than these, and so stays below the 1 MiB that many clients allow.
_MAX_SCORES, _MAX_SAMPLES = 1 << 14, 1 << 16


class _Message(msgspec.Struct, tag=lambda name: name[1:].lower(), forbid_unknown_fields=True):
    pass


class _Start(_Message):
    id: str | None = None
    model: str | None = None
    rate: int | None = None  # Without a rate, the audio is a file.
    encoding: str | None = None
    track: Annotated[int, msgspec.Meta(ge=0)] | None = None  # of a file
    settings: dict[str, Any] | None = None
    want: tuple[str, ...] = ("events", "audio")
    live: bool | None = None  # whether it is a call or a file; None: judge by its pace
    stages: frozenset[str] | None = None  # whose scores are wanted
    far_end: bool = False  # whether the raw samples have that as a second channel


class _Configure(_Message):
    settings: dict[str, Any]


class _Flush(_Message):
    pass


class _End(_Message):
    pass


_Request = _Start | _Configure | _Flush | _End
_MESSAGE = msgspec.json.Decoder[_Request](_Request, strict=False)


class Native(Handler):
    name = "stream"

    def __init__(self, pool: ClientPool, peer: Peer) -> None:
        super().__init__(pool, peer)
        self._start: _Start | None = None
        self._encoding = "s16le"  # of the audio that is sent back
        self._session: Session | None = None
        self._upload: Upload | None = None
        self._rows: dict[str, int] = {}  # how many each stage has sent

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
                self._session.configure(settings, self._on_configured)
            case _Configure():
                self._on_configured("settings can be changed once the stream is ready")
            case _Flush() if self._session and not self._upload:
                self._session.flush()
            case _Flush():
                raise malformed("a flush needs a start with a rate: a file's bytes name no sample")
            case _End():
                self.close()
            case _:
                raise malformed("a stream has one start, which comes before its audio")

    def on_open(self, session: Session) -> None:
        own = {"id": session.id, "model": self._offer.name, "rate": session.rate}
        self._send("ready", **own, encoding=self._encoding)

    def on_result(self, session: Session, result: Result) -> None:
        assert self._start
        for stage, own in (result.stages or {self._offer.name: result}).items():
            if own.scores.size and (self._start.stages is None or stage in self._start.stages):
                step = max(_MAX_SCORES // own.scores.shape[1], 1)
                first = self._rows.get(stage, 0)
                for at in range(0, len(own.scores), step):
                    rows = own.scores[at : at + step].tolist()
                    self._send("scores", stage=stage, first=first + at, scores=rows)
                self._rows[stage] = first + len(own.scores)
        if result.audio is not None:
            for at in range(0, len(result.audio), _MAX_SAMPLES):
                self.peer.send(encode(result.audio[at : at + _MAX_SAMPLES], self._encoding))
        if result.behind:
            self._send("behind", seconds=result.behind)
        for event in result.events:
            fields = event.as_dict()
            if event.audio is not None:
                fields["audio"] = encode(event.audio, self._encoding)
            self._send(**fields)

    def on_error(self, session: Session, error: StreamError) -> None:
        if self._upload:
            self._upload.abort(error)
        self.close(error)

    def abort(self, error: StreamError) -> None:
        if self._upload:
            self._upload.abort(error)
        super().abort(error)

    def _finish_sessions(self) -> None:
        if self._upload:
            self._upload.end()
        else:
            super()._finish_sessions()

    def _close_if_done(self) -> None:
        if not self._upload:
            super()._close_if_done()

    def _send_last(self) -> None:
        if self.error:
            self._send("error", code=self.error.code, message=str(self.error))
        else:
            self._send("end")

    def _begin(self, start: _Start) -> None:
        self._start, self._offer = start, self.inventory.offer(start.model)
        self._id = self._new_id() if start.id is None else checked_id(start.id)
        scored = [stage.name for stage in self._offer.stages]
        if stray := min((start.stages or set()) - {*scored}, default=None):
            advice = suggestion(stray[:80], scored) if scored else "this model gives no scores"
            raise malformed(f"no stage with scores is named {stray[:80]!r}: {advice}")
        options: dict[str, Any] = {
            "settings": start.settings,
            "want": start.want,
            "live": start.live,
        }
        if start.rate is not None:
            options |= {"far_end": "interleaved"} if start.far_end else {}
            session = self._open(options, start.rate, start.encoding or "s16le")
            self._encoding = session.format.encoding
        elif start.far_end:
            raise StreamError("far_end", "a far end is a channel of raw samples, which need a rate")
        elif start.encoding is not None:
            raise StreamError("rate", "raw samples need a rate, and a file needs no encoding")
        else:
            open = partial(self._open, options)
            self._upload = Upload(open, self.add_queued, self._on_decoded, start.track)

    def _open(self, options: dict[str, Any], rate: int, encoding: str) -> Session:
        self._session = Session(self, self._id, self._offer.name, rate, encoding, **options)
        return self._session

    def _on_decoded(self, error: StreamError | None) -> None:
        """A close that came while the file was being decoded has waited for this."""
        self._upload, self.closing = None, False
        self.close(error)

    def _on_configured(self, refusal: str | None) -> None:
        self._send("configured", refusal=refusal)

    def _send(self, type: str, **fields: object) -> None:
        self.peer.send(msgspec.json.encode({"type": type, **fields}), text=True)
