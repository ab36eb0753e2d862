"""OpenAI's `/v1/audio/transcriptions` and `/v1/models`."""

import math
import time
import zlib
from http import HTTPStatus
from statistics import fmean
from typing import Annotated, Any, Literal
from urllib.parse import unquote

import msgspec

from voxloom.stream.audio.sources import AudioFile
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways import requests
from voxloom.stream.gateways.forms import Form
from voxloom.stream.gateways.handlers import Peer
from voxloom.stream.gateways.inventory import Inventory
from voxloom.stream.gateways.posts import Post
from voxloom.stream.gateways.recognisers import Recogniser, unsupported
from voxloom.stream.gateways.requests import Response
from voxloom.stream.gateways.sentences import (
    Passage,
    bare,
    continuation,
    languages_in,
    passage_of,
    sentences,
)
from voxloom.stream.gateways.sessions import ClientPool, Session
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.gateways.uploads import Upload
from voxloom.stream.languages import name_of
from voxloom.stream.results import Event, Word
from voxloom.stream.subtitles import Subtitles

Json = dict[str, Any]

_STARTED = int(time.time())
_SPEAKERS = "does not tell speakers apart"
_CODES = {"denied": "invalid_api_key", "model": "model_not_found", "audio": "invalid_value"}


class _Options(msgspec.Struct, frozen=True):
    model: str = ""
    language: str = ""
    languages: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"] = "json"
    timestamp_granularities: tuple[Literal["word", "segment"], ...] = ()
    include: tuple[Literal["logprobs"], ...] = ()
    stream: bool = False
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0  # No recogniser samples.
    chunking_strategy: str = "auto"


class OpenAI(Post):
    name = "openai"

    def __init__(
        self, pool: ClientPool, peer: Peer, boundary: str, settings: GatewaySettings
    ) -> None:
        super().__init__(pool, peer, settings.max_upload)
        self._form, self._assumed = Form(boundary, self._begin_file), settings.languages
        self._options, self._id = _Options(), self._new_id()
        self._is_streaming = False  # whether its events have begun

    def receive(self, message: bytes) -> None:
        self._form.write(message)
        if not message:
            self._read_options()
            self.close()

    def on_file(self, audio: AudioFile, streams: int) -> list[Session]:
        (session,) = self._recogniser.open(self, self._id, audio.rate, "f32le", 1, live=False)
        self.transcripts = {session: []}
        return [session]

    def on_transcript(self, session: Session, transcript: Event) -> None:
        if self._options.stream:
            before = "".join(each.text or "" for each in self.transcripts[session][-1:])
            delta = {"delta": continuation(before, transcript.text or "")}
            delta |= self._logprobs(passage_of([transcript]))
            self._send_event(msgspec.json.encode({"type": "transcript.text.delta", **delta}))
        super().on_transcript(session, transcript)

    def answer(self) -> Response:
        ((session, transcripts),) = self.transcripts.items()
        style, whole = self._options.response_format, passage_of(transcripts)
        body: Json = {"text": whole.text, **({"warnings": self.warnings} if self.warnings else {})}
        usage = {"usage": {"type": "duration", "seconds": math.ceil(session.seconds)}}
        if style == "verbose_json":
            return requests.json(self._verbose(transcripts, session.seconds) | body | usage)
        if detected := languages_in(transcripts):
            body["languages"] = [{"code": code} for code in detected]
        if self._options.stream:
            return requests.json({"type": "transcript.text.done"} | body | self._logprobs(whole))
        if style == "json":
            return requests.json(body | self._logprobs(whole) | usage)
        if style == "text":
            return requests.text(whole.text)
        subtitles = Subtitles(vtt=style == "vtt")
        cues = subtitles.heading + "".join(map(subtitles.of, transcripts))
        return Response(cues.encode(), "text/vtt" if style == "vtt" else "text/plain")

    def failure(self, error: StreamError) -> Response:
        return failure(error)

    def _respond(self, response: Response) -> None:
        """An error has a status of its own, unless the events have begun."""
        if self._is_streaming or (self._options.stream and not self.error):
            self._send_event(response.body or b"")
            self._send_event(b"[DONE]")
            return
        response.headers["x-request-id"] = self._id
        if self.warnings:
            response.headers["voxloom-warning"] = requests.header("; ".join(self.warnings))
        self.peer.respond(response)

    def _send_event(self, data: bytes) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            # Without the second header, nginx would hold the events back.
            headers = {"x-request-id": self._id, "X-Accel-Buffering": "no"}
            self.peer.respond(Response(None, "text/event-stream", headers=headers))
        self.peer.send(b"data: " + data + b"\n\n")

    def _begin_file(self, name: str) -> Upload:
        self.upload = Upload(self, name, whole=True)
        return self.upload

    def _read_options(self) -> None:
        options, others = requests.converted(self._form.fields(), _Options)
        self._options, style = options, options.response_format
        if style == "diarized_json":
            raise unsupported("diarized_json", _SPEAKERS)
        if named := [name for name in others if name.startswith("known_speaker")]:
            raise unsupported(named[0][:80], _SPEAKERS)
        if "word" in options.timestamp_granularities and style != "verbose_json":
            cause = "word needs the response_format verbose_json"
            raise StreamError("option", f"timestamp_granularities: {cause}")
        if options.stream and style not in ("json", "text"):
            raise StreamError("option", "stream: it needs the response_format json or text")
        languages = [options.language] if options.language else options.languages
        self._recogniser = Recogniser(self.inventory, options.model, languages, self._assumed)
        advice = {"prompt": ": give names and terms as keywords"}
        self.warnings += [f"{x[:80]} has no effect{advice.get(x, '')}" for x in [*others][:20]]
        if options.keywords and (settings := self._recogniser.favouring(options.keywords)):
            self._recogniser.settings |= settings
        elif options.keywords:
            self.warnings.append(f"{self._recogniser.offer.name} cannot favour keywords")

    def _verbose(self, transcripts: list[Event], seconds: float) -> Json:
        language = name_of([*languages_in(transcripts), self._recogniser.language][0])
        body: Json = {"task": "transcribe", "language": language, "duration": seconds}
        wanted = self._options.timestamp_granularities or ("segment",)
        if "segment" in wanted:
            body["segments"] = [_segment(*each) for each in enumerate(sentences(transcripts))]
        if "word" in wanted:
            words = passage_of(transcripts).words
            body["words"] = [{"word": bare(x), "start": x.start, "end": x.end} for x in words]
        return body

    def _logprobs(self, passage: Passage) -> Json:
        """Each word counts as a token."""
        tokens = (
            {"token": word.text, "logprob": _logprob(word), "bytes": [*word.text.encode()]}
            for word in passage.words
        )
        return {"logprobs": [*tokens]} if self._options.include else {}


def _segment(number: int, sentence: Passage) -> Json:
    data = sentence.text.encode()
    return {
        "id": number,
        "seek": 0,
        "start": sentence.start,
        "end": sentence.end,
        "text": f" {sentence.text}",  # Programs join segments with nothing between them.
        "tokens": [],
        "temperature": 0.0,
        "avg_logprob": fmean(map(_logprob, sentence.words)),
        "compression_ratio": len(data) / len(zlib.compress(data)),
        "no_speech_prob": 0.0,
    }


def _logprob(word: Word) -> float:
    return 0.0 if word.confidence is None else math.log(max(word.confidence, 1e-9))


def models(inventory: Inventory, id: str) -> Response:
    """List the models that transcribe, or describe one. A vendor's name stands for the first."""

    def described(name: str) -> Json:
        return {"id": name, "object": "model", "created": _STARTED, "owned_by": "voxloom"}

    if not id:
        able = [described(offer.name) for offer in inventory.offers if offer.transcribes]
        return requests.json({"object": "list", "data": able})
    try:
        return requests.json(described(Recogniser(inventory, unquote(id), (), ()).offer.name))
    except StreamError as error:
        response = failure(error)
        response.status = HTTPStatus.NOT_FOUND if error.code == "model" else response.status
        return response


def failure(error: StreamError) -> Response:
    status = requests.status_of(error)
    parameter = {"option": str(error).partition(":")[0], "audio": "file"}.get(error.code)
    body = {
        "message": str(error),
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": parameter,
        "code": _CODES.get(error.code, error.code),
    }
    return requests.json({"error": body}, status)
