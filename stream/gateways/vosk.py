"""The WebSocket protocol of vosk-server. Each message of audio gets exactly one answer."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import msgspec

from voxloom.stream.adapters import vosk_json
from voxloom.stream.decoders.words import MAX_ALTERNATIVES
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.handlers import Handler, Peer, parsed
from voxloom.stream.gateways.inventory import speaking
from voxloom.stream.gateways.sessions import ClientPool, Session, warnings_in
from voxloom.stream.net.protocol import Offer, malformed
from voxloom.stream.recognition.settings import ENDPOINTS
from voxloom.stream.results import Event, Result, retimed


class _ClientConfig(msgspec.Struct, frozen=True):
    sample_rate: Annotated[float, msgspec.Meta(ge=1, le=1e9)] | None = None
    phrase_list: list[str] | None = None
    words: bool | None = None
    max_alternatives: Annotated[int, msgspec.Meta(ge=0)] | None = None
    model: str | None = None


class _Message(msgspec.Struct):
    config: _ClientConfig | None = None
    eof: int = 0
    reset: int = 0


_DEFAULTS = _ClientConfig(phrase_list=[], words=True, max_alternatives=0)
_MESSAGE = msgspec.json.Decoder(_Message, strict=False)  # Clients write 0, 1 and "8000".
_MAX_SILENCE = ENDPOINTS[0].silence  # seconds with no word, after which Vosk gives an empty result


@dataclass
class _Unsent:
    """A session's words that have not been sent. A reset begins another session."""

    origin: float  # seconds of the connection's audio before it
    recogniser: str | None  # the stage that can give alternatives
    final: list[Event] = field(default_factory=list)
    partial: list[Event] = field(default_factory=list)  # the latest, if it has words
    answered: int = 0  # the session's bytes before its last whole result


class Vosk(Handler):
    name = "vosk"

    def __init__(self, pool: ClientPool, peer: Peer, rate: int, path: str = "") -> None:
        super().__init__(pool, peer)
        self._config = msgspec.structs.replace(_DEFAULTS, sample_rate=rate)
        self._id, self._path, self._seconds = self._new_id(), path, 0.0
        self._warnings: list[str] = []  # for the next answer
        self._session: Session | None = None
        self._unsent = dict[Session, _Unsent]()  # They run in turn, since they have one id.

    def receive(self, message: str | bytes) -> None:
        if isinstance(message, bytes):
            session = self._session or self._open()
            if (rate := round(self._config.sample_rate or 0)) != session.rate:
                change = f"from {session.rate} to {rate} Hz"
                raise StreamError("rate", f"the sample_rate changed {change} with no reset")
            self._seconds += len(message) / session.format.offset(session.rate)
            answer = partial(self._answer, session, session.offset + len(message))
            return session.run(message, answer)
        head = parsed(message, _MESSAGE)
        if head.config:
            given = msgspec.structs.asdict(head.config).items()
            changes = {key: value for key, value in given if value is not None}
            before, self._config = self._config, msgspec.structs.replace(self._config, **changes)
            open = self._session
            if open and (settings := self._settings(before, self._unsent[open].recogniser)):
                open.configure(settings, self._on_configured)
        elif head.eof or head.reset:
            (self._session or self._open()).finish()
            self._session = None
            if head.eof:
                self.close()
        else:
            raise malformed("a text message is a config, an eof or a reset")

    def on_result(self, session: Session, result: Result) -> None:
        unsent = self._unsent[session]
        self._warnings += warnings_in(result.events)
        for event in result.events:
            event = retimed(event, lambda time: unsent.origin + time)
            if event.type == "transcript":
                unsent.final, unsent.partial = [*unsent.final, event], []
            elif event.type == "partial":
                unsent.partial = [event] if event.words else []

    def on_error(self, session: Session, error: StreamError) -> None:
        self.close(self._explained(error))

    def on_end(self, session: Session) -> None:
        unsent = self._unsent.pop(session)
        if any(each.words for each in unsent.final) or not session.error:
            self._send_result(unsent.final)

    def _open(self) -> Session:
        offer, rate = self._choose(), round(self._config.sample_rate or 0)
        options = {"settings": self._settings(_DEFAULTS, offer.recogniser), "want": ["events"]}
        self._session = session = Session(self, self._id, offer.name, rate, "s16le", **options)
        self._unsent[session] = _Unsent(self._seconds, offer.recogniser)
        return session

    def _settings(self, before: _ClientConfig, recogniser: str | None) -> dict[str, object] | None:
        """Give any settings that take a stream from an earlier config to the present one."""
        config, settings = self._config, dict[str, object]()
        if config.phrase_list != before.phrase_list:
            settings["phrases"] = config.phrase_list
        if recogniser and config.max_alternatives != before.max_alternatives:
            count = min(config.max_alternatives or 0, MAX_ALTERNATIVES)
            settings[f"{recogniser}.alternatives"] = count
        return settings or None

    def _choose(self) -> Offer:
        """On vosk-server, `model` is a folder. Here it only chooses among the models served."""
        self.inventory.offer()  # This raises if the server has no workers.
        able = [offer for offer in self.inventory.offers if offer.transcribes]
        if not able:
            raise StreamError("model", "the server has no model that transcribes")
        names = (self._config.model or self._path).split("/")
        chosen = [offer for offer in able if offer.name in names]
        chosen += [offer for offer in able if offer.name.partition(":")[2] in filter(None, names)]
        chosen += [offer for name in names if name for offer in speaking(name, able)]
        if self._config.model and not chosen:
            served = ", ".join(offer.name for offer in able)
            if len(able) > 1:
                raise StreamError("model", f"the config's model is none of these: {served}")
            self._warnings.append(f"the config's model is not served, so {served} is used")
        return (chosen or able)[0]

    def _on_configured(self, refusal: str | None) -> None:
        if refusal:
            self.abort(self._explained(StreamError("settings", refusal)))

    def _explained(self, error: StreamError) -> StreamError:
        if error.code == "settings" and self._config.phrase_list:
            return StreamError("settings", f"the model cannot keep to the phrase_list: {error}")
        return error

    def _answer(self, session: Session, offset: int) -> None:
        """Answer the message whose audio ends at this byte."""
        unsent = self._unsent[session]
        waited = session.format.seconds(offset - unsent.answered, session.rate)
        if not unsent.final and (unsent.partial or waited < _MAX_SILENCE):
            self._send(vosk_json.partial_result(unsent.partial, timed=False))
        else:
            self._send_result(unsent.final)
            unsent.final, unsent.answered = [], offset

    def _send_result(self, utterances: list[Event]) -> None:
        config = self._config
        self._send(vosk_json.result(utterances, bool(config.words), config.max_alternatives or 0))

    def _send(self, answer: vosk_json.Table) -> None:
        # Warnings in a message of their own would be taken for the next one's answer.
        answer["warnings"], self._warnings = self._warnings, []
        self.peer.send(vosk_json.dumps(answer).encode(), text=True)
