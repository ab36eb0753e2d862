"""Streams from a plain publisher's `[topic, audio, optional offset]`, one topic a stream."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.errors import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.logs import log
from voxloom.stream.results import Event
from voxloom.stream.runtime.interface import HubLike, StreamLike

MAX_FILL = 60  # seconds: a longer gap ends the stream, and another begins after it
MAX_TOPICS = 100_000
_SILENCE = {"mulaw": b"\xff", "alaw": b"\xd5"}  # otherwise zeros


@dataclass
class _Topic:
    stream: StreamLike | None  # None if it was refused
    offset: int  # of the next byte, as the publisher counts
    heard: float
    dropped: int = 0  # bytes


class Bridge:
    def __init__(
        self,
        hub: HubLike,
        rate: int,
        encoding: str,
        idle_timeout: float,
        names: Collection[bytes] = (),
        prefixes: tuple[bytes, ...] = (b"",),
    ) -> None:
        """Take the topics that are among `names`, or start with one of `prefixes`."""
        self._hub, self._rate, self._encoding = hub, rate, encoding
        self._idle_timeout, self._names, self._prefixes = idle_timeout, names, prefixes
        self._width = ENCODINGS[encoding].width
        self._topics: dict[bytes, _Topic] = {}  # the one heard from longest ago first
        self._ending: set[Hashable] = set()
        self._failed: set[Hashable] = set()
        self._unfed = defaultdict[Hashable, bytearray](bytearray)
        self._events: list[tuple[Hashable, Event]] = []
        self.losses = 0  # how often audio was found missing, or could not be run

    @property
    def idle(self) -> bool:
        return not (self._topics or self._ending)

    def receive(self, parts: list[bytes], now: float) -> None:
        name = parts[0]
        if name not in self._names and not name.startswith(self._prefixes):
            return  # ZeroMQ matches by prefix, so subscribing to call-1 brings call-10 too
        try:
            audio, offset = _parse(parts)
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
            topic = self._begin(name, offset or 0, now)
        ended = not audio
        if offset is not None and offset > topic.offset:
            self._lose("gap", name, offset=topic.offset, bytes=offset - topic.offset)
            self._take(topic, _SILENCE.get(self._encoding, b"\0") * (offset - topic.offset))
        elif offset is not None and offset < topic.offset and audio:
            log("repeat dropped", "warning", topic=_text(name), offset=offset)
            audio = audio[topic.offset - offset :]
        self._take(topic, audio)
        if ended:
            self._end(name, topic)
        else:
            topic.heard, self._topics[name] = now, topic

    def expire(self, now: float) -> None:
        """End the streams that have been idle too long: at infinity, all."""
        while self._topics:
            name, topic = next(iter(self._topics.items()))
            if now - topic.heard <= self._idle_timeout:
                break
            self._end(name, self._topics.pop(name))

    def events(self, timeout: float = 0) -> list[tuple[Hashable, Event]]:
        """Feed all that has been received, in one call, and take the events that have come."""
        self._feed()
        self._collect(0 if self._events else timeout)
        events, self._events = self._events, []
        return events

    def _collect(self, timeout: float | None) -> None:
        for batch in self._hub.poll_batches(timeout):
            self._events += [(id, event) for id, own in batch.events.items() for event in own]
            for id in batch.errors.keys() - self._failed:
                self._lose("stream failed", str(id).encode(), cause=batch.errors[id])
            self._failed.update(batch.errors)
            self._failed.difference_update(batch.ended)
            self._ending.difference_update(batch.ended)

    def _breaks(self, topic: _Topic, offset: int, size: int) -> bool:
        """Whether the publisher has started again, or has skipped too much to fill."""
        return (offset == 0 and 0 < size < topic.offset) or self._far(offset - topic.offset)

    def _far(self, gap: int) -> bool:
        return gap > MAX_FILL * self._rate * self._width

    def _begin(self, name: bytes, offset: int, now: float) -> _Topic:
        topic = _Topic(None, 0, now)
        if self._far(offset):
            topic.offset = offset - offset % self._width
            self._lose("joined late", name, offset=offset)
        while _text(name) in self._ending:  # its last stream still has the id
            self._collect(None)
        try:
            id = protocol.checked_id(_text(name))
            topic.stream = self._hub.open(id, self._rate, self._encoding)
        except StreamError as error:
            self._lose("stream refused", name, code=error.code, cause=str(error))
        return topic

    def _take(self, topic: _Topic, audio: bytes) -> None:
        topic.offset += len(audio)
        if topic.stream:
            self._unfed[topic.stream.id] += audio
        else:
            topic.dropped += len(audio)

    def _feed(self) -> None:
        while packets := self._unfed.values():
            try:
                self._hub.feed_many([*self._unfed], b"".join(packets), [*map(len, packets)], 0)
                self._unfed.clear()
            except StreamError as error:
                if error.code != "overflow":
                    raise
                self._collect(0.1)

    def _end(self, name: bytes, topic: _Topic) -> None:
        if topic.stream:
            self._feed()
            topic.stream.finish(wait=False)
            self._ending.add(topic.stream.id)
        else:
            log("audio dropped", "warning", topic=_text(name), bytes=topic.dropped)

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
