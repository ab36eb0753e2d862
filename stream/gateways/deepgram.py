"""Deepgram's `/v1/listen`: the options, shapes and errors that live audio and files share."""

import hashlib
import re
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl

import msgspec

from voxloom.stream.audio.files import RawFormat
from voxloom.stream.audio.signatures import HEAD, is_known
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways import requests
from voxloom.stream.gateways.inventory import Inventory, told
from voxloom.stream.gateways.recognisers import Recogniser, unsupported
from voxloom.stream.gateways.requests import Request, Response
from voxloom.stream.gateways.sentences import Passage, bare, languages_in, passage_of
from voxloom.stream.gateways.sessions import Session, usable_rate
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.gateways.uploads import FileHandler, Upload, check_size
from voxloom.stream.results import Event

MAX_CHANNELS = 20
_LEAST_PAUSE = 300  # milliseconds. A recogniser takes the gaps within words for shorter pauses.
_AT_ONCE = 100  # milliseconds, below which `endpointing` means "as soon as the model is sure"
_PCM = {"linear16": "s16le", "linear32": "f32le", "mulaw": "mulaw", "alaw": "alaw"}
_SIGNATURES = {"amr-nb": b"#!AMR\n", "amr-wb": b"#!AMR-WB\n"}  # that their frames lack
_REFUSED = {  # The result would mislead without these, so each has what Voxloom does not do.
    **dict.fromkeys(("diarize", "diarize_model"), "does not tell speakers apart; try multichannel"),
    **dict.fromkeys(("redact", "profanity_filter", "replace", "dictation"), "never edits words"),
    **dict.fromkeys(
        ("detect_entities", "intents", "search", "sentiment", "summarize", "topics"),
        "does not analyse a transcript",
    ),
    "callback": "never calls a URL for a client",
}
_HARMLESS = {"callback_method", "filler_words", "mip_opt_out", "no_delay", "tier", "version"}
_HARMLESS |= {"punctuate", "token"}  # Text is always as the model writes it.
_CODES = {"denied": "INVALID_AUTH", "option": "INVALID_QUERY_PARAMETER"}
_WEIGHTED = re.compile(r"(?s)(.*?)(?::(-?)[0-9.]+)?")  # "phrase:2", or "phrase:-2" to suppress

Json = dict[str, Any]
_Milliseconds = Annotated[int, msgspec.Meta(ge=0, le=10_000)]


class Options(msgspec.Struct, frozen=True):
    model: str = ""
    language: str = ""
    language_hint: tuple[str, ...] = ()
    detect_language: tuple[str, ...] = ()  # "true", "false", or the codes to choose among
    encoding: str = ""
    sample_rate: int | None = None
    channels: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHANNELS)] = 1
    multichannel: bool = False
    keyterm: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()
    interim_results: bool = False
    endpointing: _Milliseconds | Literal["true", "false", "True", "False"] = "true"
    utterance_end_ms: _Milliseconds | None = None
    vad_events: bool = False
    utterances: bool = False
    utt_split: Annotated[float, msgspec.Meta(ge=0)] = 0.8
    paragraphs: bool = False
    smart_format: bool = False
    tag: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()


class Job:
    """One request. Making it raises why it is refused."""

    def __init__(self, request: Request, inventory: Inventory, settings: GatewaySettings) -> None:
        self.id, self.max_upload = str(uuid.uuid4()), settings.max_upload
        self.digest, self._created = hashlib.sha256(), datetime.now(UTC)
        self._warnings: list[Json] = []
        self.options, others = requests.converted(parse_qsl(request.query), Options)
        for name in sorted(others.keys() - _HARMLESS):
            if name in _REFUSED:
                raise unsupported(name, _REFUSED[name])
            self.warn(f"{name[:80]} has no effect", name[:80])
        self.raw = self._raw_format(request.is_websocket)
        languages = self._languages()
        self.recogniser = Recogniser(inventory, self.options.model, languages, settings.languages)
        if request.is_websocket and self.recogniser.offer.detects and not languages:
            # A short utterance can mislead detection, and Deepgram detects only if asked to.
            self.recogniser.settings |= told(self.recogniser.offer, settings.languages[0])
        self._favour()
        kind = request.headers.get("content-type", "").lower()
        if request.is_websocket:
            self._set_endpointing()
        elif "json" in kind:
            raise unsupported("a url", "never fetches one for a client, so send the file's bytes")
        elif kind.startswith("multipart/"):
            raise unsupported("a form", "takes the file's bytes here, as curl --data-binary sends")
        check_size(request.size, self.max_upload)

    def warn(self, message: str, parameter: str = "") -> None:
        warning = {"parameter": parameter, "type": "warning", "message": message}
        self._warnings += [warning] if warning not in self._warnings[-100:] else []

    def upload(self, handler: FileHandler, first: bytes, whole: bool) -> Upload:
        """Begin to decode audio with these first bytes. A header outranks the options."""
        encoding, is_bare = self.options.encoding, not is_known(first[:HEAD])
        name = "audio.g729" if encoding == "g729" else ""
        channel: Literal["split", "mix"] = "split" if self.options.multichannel else "mix"
        upload = Upload(handler, name, raw=self.raw, channel=channel, whole=whole)
        upload.write(_SIGNATURES.get(encoding, b"") * is_bare + first)
        return upload

    def open(
        self, handler: FileHandler, rate: int, encoding: str, streams: int, live: bool | None
    ) -> list[Session]:
        if streams > MAX_CHANNELS:
            raise StreamError("audio", f"multichannel takes {MAX_CHANNELS} channels, not {streams}")
        return self.recogniser.open(handler, self.id, rate, encoding, streams, live)

    def model_info(self) -> tuple[str, Json]:
        name = self.recogniser.offer.name
        info = {"name": name, "version": "", "arch": "voxloom"}
        return str(uuid.uuid5(uuid.NAMESPACE_OID, name)), info

    def metadata(self, sessions: Sequence[Session]) -> Json:
        model, info = self.model_info()
        optional = {"tags": self.options.tag, "warnings": self._warnings}
        return {
            "transaction_key": "deprecated",
            "request_id": self.id,
            "sha256": self.digest.hexdigest(),
            "created": self._created.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "duration": max((each.seconds for each in sessions), default=0.0),
            "channels": len(sessions),
            "models": [model],
            "model_info": {model: info},
            **self.extra(),
            **{name: value for name, value in optional.items() if value},
        }

    def extra(self) -> Json:
        pairs = dict(each.partition(":")[::2] for each in self.options.extra)
        return {"extra": pairs} if pairs else {}

    def alternative(self, transcripts: Sequence[Event]) -> Json:
        languages = languages_in(transcripts) if self.recogniser.detects else None
        return reading(passage_of(transcripts)) | ({"languages": languages} if languages else {})

    def _raw_format(self, live: bool) -> RawFormat | None:
        encoding, rate = self.options.encoding, self.options.sample_rate
        if encoding in ("", "flac", "opus", "ogg-opus", "speex", "g729", *_SIGNATURES):
            return None
        if encoding not in _PCM:
            known = f"{', '.join(_PCM)}, or none for a format that has a header"
            raise StreamError("option", f"encoding cannot be {encoding[:40]!r}: give {known}")
        if rate is None and live:
            raise StreamError("option", f"encoding={encoding} needs a sample_rate")
        channels = self.options.channels
        return None if rate is None else RawFormat(usable_rate(rate), _PCM[encoding], channels)

    def _languages(self) -> list[str]:
        options = self.options
        detect = [x for x in options.detect_language if x.lower() != "false"]
        if options.language == "multi":
            return ["auto", *options.language_hint]
        if detect:
            return ["auto" if code.lower() == "true" else code for code in detect]
        return [options.language] if options.language else []

    def _favour(self) -> None:
        weighted = [match for x in self.options.keywords if (match := _WEIGHTED.fullmatch(x))]
        if any(match[2] for match in weighted):
            self.warn("a keyword cannot be suppressed", "keywords")
        phrases = [*self.options.keyterm, *(match[1] for match in weighted if not match[2])]
        if phrases and (settings := self.recogniser.favouring(phrases)):
            self.recogniser.settings |= settings
        elif phrases:
            self.warn(f"{self.recogniser.offer.name} cannot favour terms", "keyterm")

    def _set_endpointing(self) -> None:
        pause, recogniser = self.options.endpointing, self.recogniser
        if isinstance(pause, int) and pause >= _AT_ONCE:
            stage, pause = recogniser.offer.recogniser, max(pause, _LEAST_PAUSE)
            if stage in recogniser.offer.utterance_stages:
                recogniser.settings[f"{stage}.pause_ms"] = pause
            else:
                recogniser.settings |= {f"{stage}.endpoint_ms": pause, f"{stage}.endpoints": []}


def reading(passage: Passage) -> Json:
    words = [
        {
            "word": bare(word).lower(),
            "start": word.start,
            "end": word.end,
            "confidence": word.confidence or 0.0,
            "punctuated_word": word.text.lstrip(),
        }
        for word in passage.words
    ]
    return {"transcript": passage.text, "confidence": passage.confidence, "words": words}


def failure(error: StreamError, id: str | None = None) -> Response:
    status, id = requests.status_of(error), id or str(uuid.uuid4())
    body = {"err_code": _CODES.get(error.code, status.phrase), "err_msg": str(error)}
    response = requests.json(body | {"request_id": id}, status)
    response.headers = {"dg-request-id": id, "dg-error": requests.header(error)}
    return response
