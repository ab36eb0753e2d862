"""Our own WebSocket protocol: audio in binary messages, and all else in JSON."""

from typing import Annotated, Any

import msgspec

from voxloom.stream.audio.encodings import encode
from voxloom.stream.audio.sources import AudioFile, Samples
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.handlers import Peer, SteadyCall, parsed
from voxloom.stream.gateways.peaks import Peaks
from voxloom.stream.gateways.sessions import ClientPool, Session
from voxloom.stream.gateways.settings import MAX_UPLOAD
from voxloom.stream.gateways.uploads import FileHandler, Upload, check_size
from voxloom.stream.net.protocol import checked_id, malformed
from voxloom.stream.results import Event, Result
from voxloom.stream.runtime.wants import WANTS
from voxloom.stream.subtitles import Subtitles
from voxloom.stream.validation import suggestion

# A message holds no more than these, and so stays below the 1 MiB that many clients allow.
_MAX_SCORES, _MAX_SAMPLES = 1 << 14, 1 << 16
_OWN_WANTS = "progress", "input", "subtitles"  # The gateway makes these, and the server the others.


class _Message(msgspec.Struct, tag=lambda name: name[1:].lower(), forbid_unknown_fields=True):
    pass


class _Start(_Message):
    id: str | None = None
    model: str | None = None
    rate: int | None = None  # Without a rate, the audio is a file.
    encoding: str | None = None
    name: str = ""  # of a file, as are the next two
    size: int = 0
    track: Annotated[int, msgspec.Meta(ge=0)] | None = None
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


class Native(FileHandler):
    name = "stream"

    def __init__(self, pool: ClientPool, peer: Peer, max_upload: int = MAX_UPLOAD) -> None:
        super().__init__(pool, peer, max_upload)
        self._start: _Start | None = None
        self._encoding = "s16le"  # of the audio that is sent back
        self._session: Session | None = None
        self._subtitles: dict[str, Subtitles] = {}
        self._rows: dict[str, int] = {}  # how many each stage has sent

    def receive(self, message: str | bytes) -> None:
        if isinstance(message, bytes):
            if self._start is None and message:
                self._begin(_Start())
            if self.upload:
                self.upload.write(message)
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
            case _Flush() if self._session and not self.upload:
                self._session.flush()
            case _Flush():
                raise malformed("a flush needs a start with a rate: a file's bytes name no sample")
            case _End():
                self.close()
            case _:
                raise malformed("a stream has one start, which comes before its audio")

    def steady(self) -> SteadyCall | None:
        return SteadyCall(self._session) if self._session and not self.upload else None

    def on_file(self, audio: AudioFile, streams: int) -> list[Session]:
        self._duration = audio.length and audio.length / audio.rate
        self._peaks = Peaks(audio.rate)
        return [self._open(audio.rate, "f32le")]

    def on_samples(self, samples: Samples) -> None:
        if self._start and self._session and self.upload and "progress" in self._start.want:
            done = {"seconds": self._session.seconds, "read": self.upload.taken}
            own = {"audio": encode(samples[0], "s16le")} if "input" in self._start.want else {}
            peaks = self._peaks.of(samples[0])
            self._send("progress", **done, duration=self._duration, peaks=peaks, **own)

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
            if self._subtitles and event.type == "transcript" and event.words:
                self._send_subtitles(event)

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
        if stray := min({*start.want} - {*WANTS, *_OWN_WANTS}, default=None):
            advice = suggestion(stray[:80], [*WANTS, *_OWN_WANTS])
            raise StreamError("want", f"want cannot be {stray[:80]!r}: {advice}")
        if "subtitles" in start.want:
            self._subtitles = {"srt": Subtitles(vtt=False), "vtt": Subtitles(vtt=True)}
        if start.rate is not None:
            self._encoding = self._open(start.rate, start.encoding or "s16le").format.encoding
        elif start.far_end:
            raise StreamError("far_end", "a far end is a channel of raw samples, which need a rate")
        elif start.encoding is not None:
            raise StreamError("rate", "raw samples need a rate, and a file needs no encoding")
        else:
            check_size(start.size, self.max_upload)
            self.upload = Upload(self, start.name, track=start.track)

    def _open(self, rate: int, encoding: str) -> Session:
        assert self._start
        start, model = self._start, self._offer.name
        want = {"events" if each == "subtitles" else each for each in start.want} & {*WANTS}
        options: dict[str, Any] = {"settings": start.settings, "want": want, "live": start.live}
        options |= {"far_end": "interleaved"} if start.far_end else {}
        self._session = Session(self, self._id, model, rate, encoding, **options)
        return self._session

    def _send_subtitles(self, transcript: Event) -> None:
        pieces = {
            name: each.heading + each.of(transcript) for name, each in self._subtitles.items()
        }
        self._subtitles["vtt"].heading = ""
        self._send("subtitles", **pieces)

    def _on_configured(self, refusal: str | None) -> None:
        self._send("configured", refusal=refusal)

    def _send(self, type: str, **fields: object) -> None:
        self.peer.send(msgspec.json.encode({"type": type, **fields}), text=True)
