"""Streams from a plain publisher's `[topic, audio, optional offset]`, one topic a stream."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.sessions import Handler, Peer, Session, Sessions
from voxloom.stream.net import protocol
from voxloom.stream.net.logs import log
from voxloom.stream.results import Event, Result

MAX_FILL = 60  # seconds: a longer gap ends the stream, and another begins after it
MAX_TOPICS = 100_000


@dataclass
class _Topic:
    session: Session | None  # None if its name is no id
    offset: int  # of the next byte, as the publisher counts
    heard: float
    fed: int = 0  # bytes


class Bridge(Handler):
    """Its one peer has many streams, so one that fails ends nothing else."""

    name = "bridge"
    room = 1 << 26

    def __init__(
        self,
        sessions: Sessions,
        peer: Peer,
        found: Callable[[str, Event], None],
        model: str | None,
        rate: int,
        encoding: str,
        names: Collection[bytes] = (),
        prefixes: tuple[bytes, ...] = (b"",),
    ) -> None:
        """Take the topics that are among `names`, or start with one of `prefixes`."""
        super().__init__(sessions, peer)
        self._found, self._model, self._rate, self._encoding = found, model, rate, encoding
        self._names, self._prefixes = names, prefixes
        self._width = ENCODINGS[encoding].width
        self._topics: dict[bytes, _Topic] = {}  # the one heard from longest ago first
        self.now = 0.0  # for its owner to set
        self.losses = 0  # how often audio was found missing, or could not be run

    def receive(self, message: list[bytes]) -> None:
        name = message[0]
        if name not in self._names and not name.startswith(self._prefixes):
            return  # ZeroMQ matches by prefix, so subscribing to call-1 brings call-10 too
        try:
            audio, offset = _parse(message)
        except ValueError as error:
            self._lose("message ignored", name, cause=str(error))
            return
        topic = self._topics.pop(name, None)
        if topic and offset is not None and self._breaks(topic, offset, len(audio)):
            self._lose("stream restarted", name, offset=offset, expected=topic.offset)
            self._end(name, topic)
            topic = None
        if topic is None:
            if not audio:
                return
            if len(self._topics) >= MAX_TOPICS:
                self._lose("message ignored", name, cause=f"{MAX_TOPICS} topics are in use")
                return
            topic = self._begin(name, offset or 0)
        ended, gap = not audio, 0 if offset is None else offset - topic.offset
        if gap > 0:
            self._lose("gap", name, offset=topic.offset, bytes=gap)
            topic.offset += gap
            if topic.session:
                topic.session.pad(gap)
        elif gap < 0 and audio:
            log("repeat dropped", "warning", topic=_text(name), offset=offset)
            audio = audio[-gap:]
        topic.offset += len(audio)
        topic.fed += len(audio)
        if topic.session:
            topic.session.feed(audio)
        if ended:
            self._end(name, topic)
        else:
            topic.heard, self._topics[name] = self.now, topic

    def expire(self, since: float) -> None:
        """End the streams that have not been heard from since then."""
        while self._topics:
            name, topic = next(iter(self._topics.items()))
            if topic.heard >= since:
                break
            self._end(name, self._topics.pop(name))

    def flush(self) -> None:
        self.expire(float("inf"))

    def heard(self, session: Session, result: Result) -> None:
        for event in result.events:
            if event.type != "warning":  # Those are in the log.
                self._found(session.id, event)

    def failed(self, session: Session, error: StreamError) -> None:
        if session.stream:
            self._lose("stream failed", session.id.encode(), cause=str(error))
        else:
            self._lose("stream refused", session.id.encode(), code=error.code, cause=str(error))

    def ended(self, session: Session) -> None:
        if not session.stream:
            log("audio dropped", "warning", topic=session.id, bytes=session.offset)

    def _breaks(self, topic: _Topic, offset: int, size: int) -> bool:
        """Whether the publisher has started again, or has skipped too much to fill."""
        return (offset == 0 and 0 < size < topic.offset) or self._far(offset - topic.offset)

    def _far(self, gap: int) -> bool:
        return gap > MAX_FILL * self._rate * self._width

    def _begin(self, name: bytes, offset: int) -> _Topic:
        topic = _Topic(None, 0, self.now)
        if self._far(offset):
            topic.offset = offset - offset % self._width
            self._lose("joined late", name, offset=offset)
        try:
            topic.session = Session(self, _text(name), self._model, self._rate, self._encoding)
        except StreamError as error:
            self._lose("stream refused", name, code=error.code, cause=str(error))
        return topic

    def _end(self, name: bytes, topic: _Topic) -> None:
        if topic.session:
            topic.session.finish()
        else:
            log("audio dropped", "warning", topic=_text(name)[: protocol.MAX_ID], bytes=topic.fed)

    def _lose(self, what: str, name: bytes, **fields: object) -> None:
        self.losses += 1
        log(what, "warning", topic=_text(name)[: protocol.MAX_ID], **fields)


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _parse(parts: list[bytes]) -> tuple[bytes, int | None]:
    if len(parts) == 2:
        return parts[1], None
    if len(parts) != 3:
        raise ValueError(f"it has {len(parts)} parts, not a topic, audio and perhaps an offset")
    _, audio, offset = parts
    if offset.isdigit() and len(offset) < 20:  # eight digits would be an absurd binary offset
        return audio, int(offset)
    if len(offset) == 8:
        return audio, int.from_bytes(offset, "little")
    raise ValueError("its offset is neither decimal digits nor 8 bytes, little-endian")
