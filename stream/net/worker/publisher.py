"""A worker's publications, made only for topics that somebody has subscribed to."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from voxloom.stream import ragged
from voxloom.stream.net import protocol
from voxloom.stream.net.protocol import End, Found, Open, Scores, Subscribed
from voxloom.stream.runtime.output import StepOutput

_KINDS = "events", "scores"
_UNSUBSCRIBE, _SUBSCRIBE = b"\0", b"\1"


@dataclass(slots=True)
class _Published:
    id: str
    opening: str
    events: int
    stage_events: Counter[str] | None  # if utterance stages answer in their own time

    def count(self, stage: str) -> tuple[int, int | None]:
        """Give the next event's number among all, and among those of its stage."""
        self.events += 1
        if self.stage_events is None:
            return self.events - 1, None
        self.stage_events[stage] += 1
        return self.events - 1, self.stage_events[stage] - 1


class Publisher:
    def __init__(self, slots: int, worker: str) -> None:
        self.outbox: list[bytes] = []
        self._worker = worker
        self._topics: set[bytes] = set()
        self._streams: dict[int, _Published] = {}
        self._slots: dict[str, set[int]] = {}  # by id
        self._frames = np.zeros(slots, np.int64)
        self._wanted = {kind: np.zeros(slots, np.bool_) for kind in _KINDS}

    def subscribe(self, messages: Iterable[bytes]) -> None:
        """Take what an XPUB socket received: each message is an action and then a topic."""
        ids: set[str | None] = set()  # whose topics have changed; None stands for any
        for message in messages:
            action, topic = message[:1], message[1:]
            kind, _, rest = topic.partition(b"/")
            id, terminated = rest[:-1], rest.endswith(b"\0")
            if action == _SUBSCRIBE and kind == b"ready" and terminated and b"\0" not in id:
                self.outbox.append(topic + protocol.encode(Subscribed(self._worker)))
            elif action in (_UNSUBSCRIBE, _SUBSCRIBE) and kind != b"ready":
                (self._topics.add if action == _SUBSCRIBE else self._topics.discard)(topic)
                ids.add(id.decode(errors="replace") if terminated else None)
        for changed in self._slots.keys() if None in ids else self._slots.keys() & ids:
            for slot in self._slots[changed]:
                self._match(slot)

    def open(self, slot: int, request: Open, by_stage: bool) -> None:
        if request.opening is not None:
            counts = Counter(request.stage_events) if by_stage else None
            self._streams[slot] = _Published(request.id, request.opening, request.events, counts)
            self._slots.setdefault(request.id, set()).add(slot)
            self._frames[slot] = request.frames
            self._match(slot)

    def publish(self, output: StepOutput, base: int) -> None:
        """Publish a turn's events and scores. Its slots plus `base` are the worker's."""
        for slot, events in output.events.items():
            if stream := self._streams.get(base + slot):
                for event in events:
                    number, ordinal = stream.count(event.stage or "")
                    if self._wanted["events"][base + slot]:
                        found = number, replace(event, audio=None), ordinal
                        self._send("events", Found(stream.id, stream.opening, *found))
        slots, width = output.slots + base, output.scores.shape[1]
        if len(wanted := np.flatnonzero(self._wanted["scores"][slots] & (output.frames > 0))):
            columns = slots, self._frames[slots], ragged.starts(output.frames), output.frames
            for slot, first, at, count in zip(*(x[wanted].tolist() for x in columns), strict=True):
                stream = self._streams[slot]
                head = Scores(stream.id, stream.opening, first, count, width)
                self._send("scores", head, output.scores[at : at + count].tobytes())
        self._frames[slots] += output.frames

    def close(self, slot: int, reason: str | None) -> None:
        """Publish a stream's end, unless it has no reason because it goes on elsewhere."""
        if (stream := self._streams.pop(slot, None)) is None:
            return
        for kind, count in zip(_KINDS, (stream.events, int(self._frames[slot])), strict=True):
            if reason and self._wanted[kind][slot]:
                self._send(kind, End(stream.id, stream.opening, count, reason))
            self._wanted[kind][slot] = False
        self._slots[stream.id].remove(slot)
        if not self._slots[stream.id]:
            del self._slots[stream.id]

    def _match(self, slot: int) -> None:
        for kind, wanted in self._wanted.items():
            topic = protocol.topic(kind, self._streams[slot].id)
            prefixes = (topic[:size] for size in range(len(topic) + 1))
            wanted[slot] = bool(self._topics) and not self._topics.isdisjoint(prefixes)

    def _send(self, kind: str, message: protocol.Publication, body: bytes = b"") -> None:
        self.outbox.append(protocol.topic(kind, message.id) + protocol.encode(message, body))
