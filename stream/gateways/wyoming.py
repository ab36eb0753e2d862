"""Wyoming, as Home Assistant speaks it. A message is a line of JSON, more JSON, and a payload."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from voxloom.stream.audio.mixing import Mixer
from voxloom.stream.audio.wav import MAX_CHANNELS, integers
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.connections import MAX_MESSAGE
from voxloom.stream.gateways.handlers import Handler, Peer, parsed
from voxloom.stream.gateways.inventory import languages_of, no_model, told
from voxloom.stream.gateways.sessions import ClientPool, Session
from voxloom.stream.net.protocol import malformed
from voxloom.stream.results import Result

MAX_LINE = 1 << 16  # bytes
# Each chunk repeats the whole text, and many clients read nothing until they have sent all their
# audio. So beyond this many characters, the text must grow by this factor to earn another chunk.
_SHORT_TEXT, _GROWTH = 500, 1.1
_CREDIT = {"name": "Voxloom", "url": ""}

T = TypeVar("T")
_Length = Annotated[int, msgspec.Meta(ge=0)] | None


class _FirstLine(msgspec.Struct):
    type: str
    data: dict[str, Any] | None = None
    data_length: _Length = None
    payload_length: _Length = None


class _Format(msgspec.Struct):
    rate: int
    width: Literal[1, 2, 3, 4]
    channels: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHANNELS)]
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None  # milliseconds

    @property
    def layout(self) -> tuple[int, int, int]:
        return self.rate, self.width, self.channels


class _Query(msgspec.Struct):
    """The data of `detect` or `transcribe`."""

    names: list[str] | None = None
    name: str | None = None
    language: str | None = None
    context: dict[str, Any] | None = None
    transcript_names: list[str] | None = None
    transcript_terms: list[str] | None = None


@dataclass
class _Plan:
    """What a request needs of one model."""

    words: set[str] = field(default_factory=set)  # to detect
    settings: dict[str, object] | None = None
    language: str | None = None  # of its transcript, if that is known beforehand


@dataclass
class _Request:
    """What is asked and found between an `audio-start` and an `audio-stop`."""

    task: str  # "detect", "transcribe", or else "speech"
    query: _Query
    origin: float  # milliseconds, on the peer's clock
    words: dict[Session, set[str]] = field(default_factory=dict)  # that each is to detect
    found: list[str] = field(default_factory=list)
    language: str | None = None
    shown: str | None = None  # the text of the latest `transcript-chunk`


_FIRST_LINE, _DATA = msgspec.json.Decoder(_FirstLine), msgspec.json.Decoder(dict[str, Any])


class Wyoming(Handler):
    name = "wyoming"

    def __init__(self, pool: ClientPool, peer: Peer, languages: Sequence[str]) -> None:
        super().__init__(pool, peer)
        self._languages, self._id = languages, self._new_id()
        self._header: _FirstLine | None = None  # of a message whose rest has not come
        self._task: str | None = None
        self._query = _Query()
        self._origin: float | None = None
        self._listening: list[Session] = []  # one for each model that the request needs
        self._requests = dict[Session, _Request]()
        self._mixer: Mixer | None = None  # None if the audio is 16-bit mono
        self._started = False  # whether an `audio-start` awaits its stop

    def next_message(self, buffer: bytearray) -> tuple[str, dict[str, Any], bytes] | None:
        if self._header is None:
            if (end := buffer.find(b"\n", 0, MAX_LINE)) < 0:
                if len(buffer) >= MAX_LINE:
                    raise StreamError("size", f"a message's first line may take {MAX_LINE:,} bytes")
                return None
            self._header = parsed(buffer[:end], _FIRST_LINE)
            del buffer[: end + 1]
        header = self._header
        middle = header.data_length or 0
        if (end := middle + (header.payload_length or 0)) > MAX_MESSAGE:
            raise StreamError("size", f"a message may take {MAX_MESSAGE:,} bytes")
        if len(buffer) < end:
            return None
        data = (header.data or {}) | (parsed(buffer[:middle], _DATA) if middle else {})
        payload, self._header = bytes(buffer[middle:end]), None
        del buffer[:end]
        return header.type, data, payload

    def receive(self, message: tuple[str, dict[str, Any], bytes]) -> None:
        """Messages of other types are for other services, and are passed over."""
        type, data, payload = message
        if type == "audio-chunk":
            self._take(_converted(data, _Format), payload)
        elif type == "audio-start":
            self._stop()
            self._format, self._started = _converted(data, _Format), True
            self._origin = self._format.timestamp
        elif type == "audio-stop":
            self._stop()
        elif type in ("detect", "transcribe"):
            self._task, self._query = type, _converted(data, _Query)
        elif type == "describe":
            self._send("info", **self._info())
        elif type == "ping":
            self._send("pong", text=data.get("text"))

    def on_result(self, session: Session, result: Result) -> None:
        request = self._requests[session]
        for event in result.events:
            now = round(request.origin + 1000 * (event.start if event.end is None else event.end))
            match request.task, event.type:
                case "detect", "keyword" if event.label in request.words[session]:
                    request.found = [str(event.label)]
                    context = request.query.context
                    self._send("detection", name=event.label, timestamp=now, context=context)
                case "transcribe", "partial":
                    self._on_guess(request, event.text)
                case "transcribe", "transcript":
                    if event.text:
                        request.found.append(event.text)
                        request.language = request.language or event.language
                    self._on_guess(request)
                case "speech", "speech_start":
                    self._send("voice-started", timestamp=now)
                case "speech", "speech":
                    self._send("voice-stopped", timestamp=now)

    def on_end(self, session: Session) -> None:
        request = self._requests.pop(session)
        if any(each.error or each in self._requests for each in request.words):
            return
        if request.task == "transcribe":
            text, context = " ".join(request.found), request.query.context
            self._show(request, text)
            self._send("transcript", text=text, language=request.language, context=context)
            self._send("transcript-stop")
        elif request.task == "detect" and not request.found:
            self._send("not-detected", context=request.query.context)

    def probe(self) -> None:
        self.peer.send(b" ")  # The next message's JSON may begin with spaces.

    def _finish_sessions(self) -> None:
        self._flush_mixer()
        super()._finish_sessions()

    def _send_last(self) -> None:
        if self.error:
            self._send("error", text=str(self.error), code=self.error.code)

    def _on_guess(self, request: _Request, partial: str | None = None) -> None:
        text = " ".join([*request.found, partial] if partial else request.found)
        is_due = len(text) <= _SHORT_TEXT or len(text) >= _GROWTH * len(request.shown or "")
        if is_due and (text or request.shown):
            self._show(request, text)

    def _show(self, request: _Request, text: str) -> None:
        """Send the text so far. In Wyoming, a chunk replaces the one before it."""
        # The start waits for text, since a write to a peer that has gone discards its unread audio.
        if request.shown is None:
            self._send("transcript-start", language=request.language, context=request.query.context)
        if text != request.shown:
            request.shown = text
            self._send("transcript-chunk", text=text)

    def _take(self, format: _Format, audio: bytes) -> None:
        if not self._listening:
            self._format = format
            self._origin = self._origin if format.timestamp is None else format.timestamp
            self._listening = self._open()
            if self._listening[0].format.encoding == "f32le":
                self._mixer = Mixer(format.rate, format.channels)
        elif format.layout != self._format.layout:
            raise malformed("the audio's format changed with no audio-start")
        if self._mixer:
            if len(audio) % (format.width * format.channels):
                raise malformed("a chunk ends in the middle of a sample")
            samples = integers(audio, format.width, "<").reshape(-1, format.channels)
            audio = self._mixer.mix(samples).astype("<f4").tobytes()
        self._feed(audio)

    def _feed(self, audio: bytes) -> None:
        for session in self._listening:
            session.feed(audio)

    def _flush_mixer(self) -> None:
        if self._mixer:
            self._feed(self._mixer.flush().astype("<f4").tobytes())
            self._mixer = None

    def _stop(self) -> None:
        self._flush_mixer()
        if self._listening or self._started:  # A request with no audio gets its answer too.
            for session in self._listening or self._open():
                session.finish()
        self._listening, self._origin, self._started = [], None, False

    def _open(self) -> list[Session]:
        task, models = self._choose()
        encoding = "s16le" if self._format.layout[1:] == (2, 1) else "f32le"
        request = _Request(task, self._query, self._origin or 0)
        for model, plan in models.items():
            options = {"settings": plan.settings, "want": ["events"]}
            session = Session(self, self._id, model, self._format.rate, encoding, **options)
            self._requests[session], request.words[session] = request, plan.words
            request.language = plan.language
        return list(request.words)

    def _choose(self) -> tuple[str, dict[str, _Plan]]:
        """Give the task, and the models that it needs."""
        first, query = self.inventory.offer(), self._query
        usual = "detect" if first.keywords else "transcribe" if first.transcribes else "speech"
        task = self._task or usual  # Unless it is told, it does what the default model does.
        if task == "speech":
            return task, {first.name: _Plan()}
        if task == "detect":
            return task, self._detectors()
        offer = self.inventory.transcriber(query.name, query.language, self._languages)
        settings = told(offer, query.language)
        hotwords = [*(query.transcript_names or ()), *(query.transcript_terms or ())]
        if hotwords and offer.hotwords:
            settings[f"{offer.recogniser}.hotwords"] = hotwords
        language = offer.language or query.language
        return task, {offer.name: _Plan(settings=settings or None, language=language)}

    def _detectors(self) -> dict[str, _Plan]:
        """A name that no model lists becomes a keyword of the first that can take any."""
        offers, names = self.inventory.offers, self._query.names
        left = {*(names or (word for offer in offers for word in offer.keywords))}
        models: dict[str, _Plan] = {}
        for offer in offers:
            if words := left.intersection(offer.keywords):
                models[offer.name] = _Plan(words)
                left -= words
        if left and (able := next((offer for offer in offers if offer.spotter), None)):
            plan = models.setdefault(able.name, _Plan())
            plan.words |= {name.strip() for name in left}
            plan.settings = {f"{able.spotter}.keywords": sorted(plan.words)}
        if not models:
            raise no_model(f"detects {', '.join(names or ['wake words'])[:200]}")
        return models

    def _info(self) -> dict[str, Any]:
        def item(name: str, description: str, **more: object) -> dict[str, object]:
            common = {"attribution": _CREDIT, "installed": True, "version": None}
            return {"name": name, "description": description, **common, **more}

        asr, wake = [], dict[str, dict[str, object]]()
        for offer in self.inventory.offers:
            languages = languages_of(offer, self._languages)
            if offer.transcribes:
                asr.append(item(offer.name, offer.name, languages=languages))
            for word in offer.keywords:
                phrase = word.replace("_", " ")
                wake.setdefault(word, item(word, phrase, languages=languages, phrase=phrase))
        recogniser = item("voxloom", "Voxloom", models=asr, supports_transcript_streaming=True)
        detector = item("voxloom", "Voxloom", models=list(wake.values()))
        return {"asr": [recogniser] if asr else [], "wake": [detector] if wake else []}

    def _send(self, type: str, **fields: object) -> None:
        data = msgspec.json.encode({key: x for key, x in fields.items() if x is not None})
        self.peer.send(msgspec.json.encode({"type": type, "data_length": len(data)}) + b"\n" + data)


def _converted(data: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise malformed(str(error)[:200]) from None
