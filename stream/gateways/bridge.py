"""Streams from a plain publisher's `[topic, audio, optional offset]`, one topic a stream."""

from collections.abc import Collection
from dataclasses import dataclass

from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.handlers import Handler, Peer
from voxloom.stream.gateways.sessions import ClientPool, Session
from voxloom.stream.net import protocol
from voxloom.stream.net.logs import log
from voxloom.stream.results import Event, Result

MAX_FILL = 60  # seconds: a longer gap ends the stream, and another begins after it
MAX_TOPICS = 100_000


@dataclass
class _Topic:
    session: Session | None  # None if its name is no id
    offset: int  # of the next byte, as the publisher counts
    received_at: float
    fed: int = 0  # bytes


class Bridge(Handler):
    """A bridge's one peer has many streams, so a stream that fails ends nothing else."""

    name = "bridge"
    max_queued = 1 << 26

    def __init__(
        self,
        pool: ClientPool,
        peer: Peer,
        model: str | None,
        rate: int,
        encoding: str,
        names: Collection[bytes] = (),
        prefixes: tuple[bytes, ...] = (b"",),
    ) -> None:
        """Take the topics that are among `names`, or start with one of `prefixes`."""
        super().__init__(pool, peer)
        self._model, self._rate, self._format = model, rate, SampleFormat.of(encoding)
        self._names, self._prefixes = names, prefixes
        self._max_gap = self._format.offset(MAX_FILL * rate)
        self._topics: dict[bytes, _Topic] = {}  # the one heard from longest ago first
        self.now = 0.0  # Its owner keeps this up to date.
        self.events: list[tuple[str, Event]] = []  # by stream id, until its owner takes them
        self.losses = 0  # how often audio was found missing, or could not be run

    def receive(self, message: list[bytes]) -> None:
        name = message[0]
        if name not in self._names and not name.startswith(self._prefixes):
            return  # ZeroMQ matches by prefix, so subscribing to call-1 brings call-10 too.
        try:
            audio, offset = _parse(message)
        except ValueError as error:
            self._report_loss("message ignored", name, cause=str(error))
            return
        topic = self._topics.pop(name, None)
        if topic and offset is not None and self._is_discontinuous(topic, offset, len(audio)):
            self._report_loss("stream restarted", name, offset=offset, expected=topic.offset)
            self._end(name, topic)
            topic = None
        if topic is None:
            if not audio:
                return
            if len(self._topics) >= MAX_TOPICS:
                self._report_loss("message ignored", name, cause=f"{MAX_TOPICS} topics are in use")
                return
            topic = self._begin(name, offset or 0)
        ended, gap = not audio, 0 if offset is None else offset - topic.offset
        if gap > 0:
            self._report_loss("gap", name, offset=topic.offset, bytes=gap)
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
            topic.received_at, self._topics[name] = self.now, topic

    def expire(self, since: float) -> None:
        """End the streams that have not been heard from since then."""
        while self._topics:
            name, topic = next(iter(self._topics.items()))
            if topic.received_at >= since:
                break
            self._end(name, self._topics.pop(name))

    def _finish_sessions(self) -> None:
        self.expire(float("inf"))

    def on_result(self, session: Session, result: Result) -> None:
        for event in result.events:
            if event.type != "warning":  # Those are in the log.
                self.events.append((session.id, event))

    def on_error(self, session: Session, error: StreamError) -> None:
        name = session.id.encode()
        if session.stream:
            self._report_loss("stream failed", name, cause=str(error))
        else:
            self._report_loss("stream refused", name, code=error.code, cause=str(error))

    def on_end(self, session: Session) -> None:
        if not session.stream:
            log("audio dropped", "warning", topic=session.id, bytes=session.offset)

    def _is_discontinuous(self, topic: _Topic, offset: int, size: int) -> bool:
        """Whether the publisher has started again, or has skipped too much to fill."""
        return (offset == 0 and 0 < size < topic.offset) or offset - topic.offset > self._max_gap

    def _begin(self, name: bytes, offset: int) -> _Topic:
        topic = _Topic(None, 0, self.now)
        if offset > self._max_gap:
            topic.offset = self._format.floor(offset)
            self._report_loss("joined late", name, offset=offset)
        try:
            encoding = self._format.encoding
            topic.session = Session(self, _text(name), self._model, self._rate, encoding)
        except StreamError as error:
            self._report_loss("stream refused", name, code=error.code, cause=str(error))
        return topic

    def _end(self, name: bytes, topic: _Topic) -> None:
        if topic.session:
            topic.session.finish()
        else:
            log("audio dropped", "warning", topic=_text(name)[: protocol.MAX_ID], bytes=topic.fed)

    def _report_loss(self, what: str, name: bytes, **fields: object) -> None:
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
