"""The WebSocket protocol of vosk-server. Each message of audio gets exactly one answer."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import msgspec

from voxloom.stream.adapters.vosk_json import vosk_json
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.sessions import Handler, Peer, Session, Sessions, new_id, parsed
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import malformed
from voxloom.stream.results import Result, Word, retimed


class _Config(msgspec.Struct, frozen=True):
    sample_rate: Annotated[float, msgspec.Meta(ge=1, le=1e9)] | None = None
    phrase_list: list[str] | None = None
    words: bool | None = None
    max_alternatives: int | None = None
    model: str | None = None


class _Message(msgspec.Struct):
    config: _Config | None = None
    eof: int = 0
    reset: int = 0


_MESSAGE = msgspec.json.Decoder(_Message, strict=False)  # clients write 0, 1 and "8000"


@dataclass
class _Heard:
    """A session's words that have not been sent. A reset begins another session."""

    origin: float  # seconds of the connection's audio before it
    final: list[Word] | None = None
    partial: list[Word] = field(default_factory=list)


class Vosk(Handler):
    name = "vosk"

    def __init__(self, sessions: Sessions, peer: Peer, rate: int) -> None:
        super().__init__(sessions, peer)
        self._config = _Config(rate, None, True, 0)
        self._id, self._seconds = new_id(self), 0.0
        self._session: Session | None = None
        self._heard = dict[Session, _Heard]()  # they run in turn, since they have one id

    def receive(self, message: str | bytes) -> None:
        if isinstance(message, bytes):
            session = self._session or self._open()
            self._seconds += len(message) / (2 * session.rate)
            return session.run(message, partial(self._answer, self._heard[session]))
        head = parsed(message, _MESSAGE)
        if head.config:
            given = msgspec.structs.asdict(head.config).items()
            changes = {key: value for key, value in given if value is not None}
            self._config = msgspec.structs.replace(self._config, **changes)
        elif head.eof or head.reset:
            (self._session or self._open()).finish()
            self._session = None
            if head.eof:
                self.leave()
        else:
            raise malformed("a text message is a config, an eof or a reset")

    def heard(self, session: Session, result: Result) -> None:
        heard = self._heard[session]
        for event in result.events:
            words = list(retimed(event, lambda time: heard.origin + time).words or ())
            if event.type == "transcript":
                heard.final, heard.partial = (heard.final or []) + words, []
            elif event.type == "partial":
                heard.partial = words

    def ended(self, session: Session) -> None:
        heard = self._heard.pop(session)
        if heard.final or not session.error:
            self._send(heard.final or [], final=True)

    def _open(self) -> Session:
        config = self._config
        able = [offer for offer in self.sessions.offers if offer.transcribes]
        # There, `model` is a folder on the server's disk. Here it only chooses among those served.
        named = [offer for offer in able if offer.name in str(config.model).split("/")]
        offer = next(iter(named or able), None) or self.sessions.offer()
        if not offer.transcribes:
            raise StreamError("model", "the server has no model that transcribes")
        rate = round(config.sample_rate or 0)
        self._session = Session(self, self._id, offer.name, rate, "s16le", want=["events"])
        if config.phrase_list:
            self._session.configure({"phrases": config.phrase_list}, self._configured)
        self._heard[self._session] = _Heard(self._seconds)
        return self._session

    def _configured(self, refusal: str | None) -> None:
        if refusal:  # Vosk too goes on without them
            log("phrases ignored", "warning", id=self._id, cause=refusal)

    def _answer(self, heard: _Heard) -> None:
        self._send(heard.partial if heard.final is None else heard.final, heard.final is not None)
        heard.final = None

    def _send(self, words: list[Word], final: bool) -> None:
        text = vosk_json(words, final, timed=final and bool(self._config.words))
        if final and self._config.max_alternatives:  # the search keeps only its best
            best = {"confidence": 1.0} | msgspec.json.decode(text)
            text = msgspec.json.encode({"alternatives": [best]}).decode()
        self.peer.send(text.encode(), text=True)
