"""Deepgram's `/v1/listen` over a WebSocket: audio in binary messages, and all else in JSON."""

from functools import partial
from typing import Literal

import msgspec

from voxloom.stream.audio.files import RawFormat
from voxloom.stream.audio.signatures import HEAD, is_known
from voxloom.stream.audio.sources import AudioFile, Samples
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways import opus
from voxloom.stream.gateways.deepgram import Job, Json
from voxloom.stream.gateways.deepgram_channel import Channel
from voxloom.stream.gateways.handlers import Peer, parsed
from voxloom.stream.gateways.sessions import ClientPool, Session, warnings_in
from voxloom.stream.gateways.uploads import FileHandler
from voxloom.stream.results import Result


class _Message(msgspec.Struct):
    type: Literal["KeepAlive", "Finalize", "CloseStream", "Configure"]
    keyterms: list[str] | None = None
    features: dict[str, bool] | None = None


_MESSAGE = msgspec.json.Decoder(_Message)
_CLOSE_FRAMES = {"audio": (1008, "DATA-0000"), "idle": (1011, "NET-0001")}


class DeepgramLive(FileHandler):
    name = "deepgram"
    close_frames = _CLOSE_FRAMES

    def __init__(self, pool: ClientPool, peer: Peer, job: Job) -> None:
        super().__init__(pool, peer, job.max_upload)
        self._job, self._channels = job, dict[Session, Channel]()
        self._opus: opus.Packets | None = None
        self._plain: Session | None = None  # Mono samples need no decoder, and go straight to this.
        self._waiting: set[Session] = set()  # to learn whether a gap has come
        self._was_empty = False

    def receive(self, message: str | bytes) -> None:
        self._was_empty = message == b""
        if isinstance(message, bytes):
            return self._take(message) if message else None
        try:
            control = parsed(message, _MESSAGE)
        except StreamError as error:
            own = {"variant": "SchemaError", "description": str(error), "message": message[:200]}
            return self._send({"type": "Error", **own})
        if control.type == "Finalize":
            self.upload.flush() if self.upload else self.on_flush()
        elif control.type == "Configure":
            self._configure(control)
        elif control.type == "CloseStream":
            self.close()

    def keep_alive(self) -> None:
        """Older clients end with an empty message, but a browser's recorder sends those too."""
        if self._was_empty:
            self.close()

    def on_file(self, audio: AudioFile, streams: int) -> list[Session]:
        return self._open(audio.rate, "f32le", streams)

    def on_samples(self, samples: Samples) -> None:
        for session in self._channels:
            self._watch(session)

    def on_flush(self) -> None:
        for session, channel in self._channels.items():
            channel.finalizes += 1
            session.flush()
        if not self._channels:
            count = self._job.options.channels if self._job.options.multichannel else 1
            for number in range(count):
                Channel(self._job, (number, count), self._send).answer_finalize(0.0)

    def on_decoded(self, error: StreamError | None) -> None:
        """A call may end anywhere, as in the middle of a frame, where a file may not."""
        if error and self.closing and self._channels and "cut short" in str(error):
            self._job.warn(str(error))
            error = None
        super().on_decoded(error)

    def on_result(self, session: Session, result: Result) -> None:
        for text in warnings_in(result.events):
            self._job.warn(text)
        for event in result.events:
            self._channels[session].take(event)
        self._watch(session)

    def on_end(self, session: Session) -> None:
        channel = self._channels[session]
        channel.release() if session.error else channel.finish(session.seconds)

    def _send_last(self) -> None:
        if self.error:
            self._send(
                {"type": "Error", "variant": self.error.code, "description": str(self.error)}
            )
        else:
            self._send({"type": "Metadata", **self._job.metadata([*self._channels])})

    def _take(self, audio: bytes) -> None:
        job, is_first = self._job, not (self._plain or self.upload or self._opus)
        job.digest.update(audio)
        is_bare = is_first and not is_known(audio[:HEAD])
        if is_bare and job.options.encoding == "opus":
            self._opus = opus.Packets(job.options.channels)
            job.raw = RawFormat(opus.RATE, "f32le", job.options.channels)
        if self._opus:
            audio = self._opus.decode(audio)
        if is_bare and job.raw and job.raw.channels == 1:
            (self._plain,) = self._open(job.raw.rate, job.raw.encoding, 1)
        if self._plain:
            self._plain.feed(audio)
            self._watch(self._plain)
        elif self.upload:
            self.upload.write(audio)
        else:
            self.upload = job.upload(self, audio, whole=False)

    def _open(self, rate: int, encoding: str, streams: int) -> list[Session]:
        sessions = self._job.open(self, rate, encoding, streams, live=None)
        for number, session in enumerate(sessions):
            self._channels[session] = Channel(self._job, (number, streams), self._send)
        return sessions

    def _watch(self, session: Session) -> None:
        """A gap is judged only once the server has run the audio, however fast that was sent."""
        channel = self._channels[session]
        if session.seconds >= channel.due and not (session.finished or session in self._waiting):
            self._waiting.add(session)
            session.run(b"", partial(self._on_heard, session, session.seconds))

    def _on_heard(self, session: Session, seconds: float) -> None:
        self._waiting.remove(session)
        self._channels[session].hear(seconds)
        self._watch(session)

    def _configure(self, message: _Message) -> None:
        recogniser, terms = self._job.recogniser, message.keyterms
        answer = partial(self._on_configured, terms)
        if any((message.features or {}).values()):
            answer("text is always as the model writes it")
        elif terms is None:
            answer(None)
        elif (settings := recogniser.favouring(terms)) is None:
            answer(f"{recogniser.offer.name} cannot favour terms", "KEYTERMS_NOT_SUPPORTED")
        elif not self._channels:
            recogniser.settings |= settings
            answer(None)
        else:
            for number, session in enumerate(self._channels):
                session.configure(settings, (lambda _: None) if number else answer)

    def _on_configured(
        self, terms: list[str] | None, refusal: str | None, code: str = "INTERNAL_ERROR"
    ) -> None:
        own: Json = {"type": "ConfigureSuccess", **({} if terms is None else {"keyterms": terms})}
        if refusal:
            own = {"type": "ConfigureFailure", "code": f"CONFIGURE_{code}", "description": refusal}
        self._send(own | {"request_id": self._job.id})

    def _send(self, message: Json) -> None:
        self.peer.send(msgspec.json.encode(message), text=True)
