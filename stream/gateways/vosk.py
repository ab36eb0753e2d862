"""The WebSocket protocol of vosk-server. Each message of audio gets exactly one answer."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import msgspec

from voxloom.stream.adapters.vosk_json import vosk_json
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.handlers import Handler, Peer, parsed
from voxloom.stream.gateways.inventory import speaking
from voxloom.stream.gateways.sessions import ClientPool, Session, warnings_in
from voxloom.stream.net.protocol import Offer, malformed
from voxloom.stream.recognition.settings import ENDPOINTS
from voxloom.stream.results import Result, Word, retimed


class _ClientConfig(msgspec.Struct, frozen=True):
    sample_rate: Annotated[float, msgspec.Meta(ge=1, le=1e9)] | None = None
    phrase_list: list[str] | None = None
    words: bool | None = None
    max_alternatives: int | None = None
    model: str | None = None


class _Message(msgspec.Struct):
    config: _ClientConfig | None = None
    eof: int = 0
    reset: int = 0


_MESSAGE = msgspec.json.Decoder(_Message, strict=False)  # Clients write 0, 1 and "8000".
_MAX_SILENCE = ENDPOINTS[0].silence  # seconds with no word, after which Vosk gives an empty result


@dataclass
class _Unsent:
    """A session's words that have not been sent. A reset begins another session."""

    origin: float  # seconds of the connection's audio before it
    final: list[Word] | None = None
    partial: list[Word] = field(default_factory=list)
    answered: int = 0  # the session's bytes before its last whole result


class Vosk(Handler):
    name = "vosk"

    def __init__(self, pool: ClientPool, peer: Peer, rate: int, path: str = "") -> None:
        super().__init__(pool, peer)
        self._config = _ClientConfig(rate, None, True, 0)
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
            self._config = msgspec.structs.replace(self._config, **changes)
            if self._session and head.config.phrase_list is not None:
                self._session.configure({"phrases": head.config.phrase_list}, self._on_configured)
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
            words = list(retimed(event, lambda time: unsent.origin + time).words or ())
            if event.type == "transcript":
                unsent.final, unsent.partial = (unsent.final or []) + words, []
            elif event.type == "partial":
                unsent.partial = words

    def on_end(self, session: Session) -> None:
        unsent = self._unsent.pop(session)
        if unsent.final or not session.error:
            self._send(unsent.final or [], final=True)

    def _open(self) -> Session:
        config, model = self._config, self._choose().name
        rate = round(config.sample_rate or 0)
        settings = {"phrases": config.phrase_list} if config.phrase_list else None
        session = Session(self, self._id, model, rate, "s16le", settings=settings, want=["events"])
        self._session, self._unsent[session] = session, _Unsent(self._seconds)
        return session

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
            self.abort(StreamError("settings", refusal))

    def _answer(self, session: Session, offset: int) -> None:
        """Answer the message whose audio ends at this byte."""
        unsent = self._unsent[session]
        waited = session.format.seconds(offset - unsent.answered, session.rate)
        if unsent.final is None and (unsent.partial or waited < _MAX_SILENCE):
            self._send(unsent.partial, final=False)
        else:
            self._send(unsent.final or [], final=True)
            unsent.final, unsent.answered = None, offset

    def _send(self, words: list[Word], final: bool) -> None:
        text = vosk_json(words, final, timed=final and bool(self._config.words)).encode()
        if final and self._config.max_alternatives:  # The search keeps only its best path.
            best = {"confidence": 1.0} | msgspec.json.decode(text)
            text = msgspec.json.encode({"alternatives": [best]})
        if self._warnings:  # A message of their own would be taken for the next one's answer.
            member = b',\n  "warnings" : ' + msgspec.json.encode(self._warnings)
            text, self._warnings = text.removesuffix(b"}").rstrip() + member + b"\n}", []
        self.peer.send(text, text=True)
