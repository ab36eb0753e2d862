"""Streams from a plain publisher's `[topic, audio, optional offset]`, one topic a stream."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.errors import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.client.blocking import Client, RemoteStream
from voxloom.stream.net.logs import log
from voxloom.stream.results import Result
from voxloom.stream.runtime.hub import Hub, Stream

MAX_FILL = 60  # seconds: a longer gap ends the stream, and another begins after it
MAX_TOPICS = 100_000
_SILENCE = {"mulaw": b"\xff", "alaw": b"\xd5"}  # otherwise zeros


@dataclass
class _Topic:
    stream: Stream | RemoteStream | None  # None if it was refused
    offset: int  # of the next byte, as the publisher counts
    heard: float
    dropped: int = 0  # bytes


class Bridge:
    def __init__(
        self,
        hub: Hub | Client,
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
        self._results: list[tuple[Hashable, Result]] = []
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
            self._feed(name, topic, _SILENCE.get(self._encoding, b"\0") * (offset - topic.offset))
        elif offset is not None and offset < topic.offset and audio:
            log("repeat dropped", "warning", topic=_text(name), offset=offset)
            audio = audio[topic.offset - offset :]
        self._feed(name, topic, audio)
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

    def results(self, timeout: float = 0) -> Iterator[tuple[Hashable, Result]]:
        self._collect(0 if self._results else timeout)
        results, self._results = self._results, []
        return iter(results)

    def _collect(self, timeout: float | None) -> None:
        for id, result in self._hub.poll(timeout).items():
            if result.events or result.error or result.final:
                self._results.append((id, result))
            if result.error and id not in self._failed:
                self._failed.add(id)
                self._lose("stream failed", str(id).encode(), cause=result.error)
            if result.final:
                self._ending.remove(id)
                self._failed.discard(id)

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

    def _feed(self, name: bytes, topic: _Topic, audio: bytes) -> None:
        topic.offset += len(audio)
        while topic.stream:
            try:
                topic.stream.feed(audio, timeout=0)
                return
            except StreamError as error:
                if error.code != "overflow":
                    raise
                self._collect(0.1)
        topic.dropped += len(audio)

    def _end(self, name: bytes, topic: _Topic) -> None:
        if topic.stream:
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
