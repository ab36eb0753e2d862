"""What a decoder is: something that turns many streams' scores into events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import msgspec
import numpy as np

from voxloom.engine import Model
from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged, validation
from voxloom.stream.decoders.networks import Networks, Ports
from voxloom.stream.errors import ManifestError
from voxloom.stream.results import Event
from voxloom.stream.texts import read_text

Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=3_600_000)]
Count = Annotated[int, msgspec.Meta(ge=0)]

DRY = "decoder/dry"  # the graph's memory of the input's share in the audio


@dataclass(frozen=True)
class Layout:
    """The scores that a decoder is given. Row j stands for `step` samples from `j * step`."""

    rate: int
    step: int
    width: int
    locate: Callable[[str], Path]  # finds a file that the settings name
    networks: Mapping[str, Model] = field(default_factory=dict)  # the decoder's own, by name
    threads: int = 1
    backend: str = "native"
    shared: dict[str, Any] = field(default_factory=dict)  # what all decoders of a stage load once

    def seconds(self, row: int) -> float:
        return row * self.step / self.rate

    def rows(self, milliseconds: float) -> int:
        return round(milliseconds * self.rate / (1000 * self.step))

    def start_networks(self, slots: int) -> Networks:
        return Networks(self.networks, slots, self.threads, self.backend)


@dataclass
class Rows:
    """The new scores of some streams, and what decoding them has found.

    `streams` has an `ACTIVE` record for each stream. Their rows are all of `scores`, in order,
    unless the decoder sets `idle`: then `scores` also holds the rows of idle streams.
    """

    streams: Array
    scores: Array
    events: dict[int, list[Event]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    event_rows: dict[int, list[int | None]] = field(default_factory=dict)

    @classmethod
    def of(cls, slot: int, first: int, length: int, scores: Array) -> "Rows":
        return cls(np.array([[slot, len(scores), first, length, 0]]), scores)

    @property
    def slots(self) -> Array:
        return self.streams[:, 0]

    @property
    def counts(self) -> Array:
        return self.streams[:, 1]

    def owners(self) -> Array:
        """Give each row's slot."""
        return self.slots.repeat(self.counts)

    def numbers(self) -> Array:
        """Give each row's number in its stream."""
        return ragged.ramps(self.streams[:, 2], self.counts)

    def select(self, chosen: Array | slice = slice(None)) -> "Rows":
        """Leave only the rows of the chosen streams. What is emitted there is emitted here too."""
        streams = self.streams[chosen].copy()
        counts, starts = streams[:, 1], streams[:, 4]
        scores = self.scores[ragged.ramps(starts, counts)]
        starts[:] = ragged.starts(counts)
        return Rows(streams, scores, self.events, self.errors, self.event_rows)

    def emit(self, slot: int, *events: Event, row: int | None = None) -> None:
        """The `row` that showed them puts them in order among other stages' events."""
        if events:
            self.event_rows.setdefault(slot, []).extend([row] * len(events))
            self.events.setdefault(slot, []).extend(events)


class Decoder:
    """Decodes every slot of a hub. This one finds nothing, which leaves the raw scores."""

    # Each slot has `low, high, until` here. Nothing happens on a row numbered below `until` whose
    # score in `column` has `low <= score < high`, so the turn leaves out a stream with only such
    # rows. A column of -1 stands for all of them.
    idle: Array | None = None
    column = 0
    # A slot's state in these is reset for a new stream. `save` must put it in snapshots.
    networks = Networks({}, 0)

    def arrays(self) -> dict[str, Array]:
        """Give state with a row for each slot, which is zeroed for a new stream, and saved."""
        return {}

    def open(self, slot: int, saved: bytes | None) -> None:
        """Set up any other state of a stream: anew, or from what `save` gave."""

    def adopt(self, slot: int, settings: "Settings") -> bool:
        """Take a stream's own settings, if it can. Otherwise that stream gets another decoder."""
        return False

    def close(self, slot: int) -> None:
        """Free what a stream has used."""

    def save(self, slot: int) -> bytes:
        return b""

    def decode(self, rows: Rows) -> None:
        """Emit the events of these rows. They must not depend on how rows are grouped."""

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        """Emit the last events of a stream that ends after `count` rows and `length` samples."""

    def flush(self, rows: Rows, slot: int, length: int) -> None:
        """End the utterance of a stream that goes on after `length` samples."""

    def restart(self, slot: int) -> None:
        """Open a stream again after `finish`, which is how a recogniser is flushed."""
        self.open(slot, None)

    def earliest_start(self, slot: int, count: int) -> float:
        """Give the earliest time at which speech can start that `count` rows have not announced."""
        return 0.0

    def pin_start(self, slot: int, count: int) -> None:
        """Keep new settings from starting speech before `earliest_start`: that audio is gone."""


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A manifest's `[decoder]` table."""

    subject: ClassVar[str | None] = "events"  # what it finds, as in "no speech"
    wakes: ClassVar[bool] = False  # whether it gives "keyword" events
    fixed: ClassVar[tuple[str, ...]] = ()  # keys that a single stream cannot change
    slow: ClassVar[bool] = False  # whether it takes so long that live streams need shorter turns
    # These name the manifest's last networks, which the decoder runs itself. Its rows are then
    # what the others make, or the features, and a stream is given no scores.
    networks: ClassVar[tuple[str, ...]] = ()

    def check(self, layout: Layout) -> None:
        """Raise ValueError if the settings do not fit the scores."""
        self.create(layout, 1)

    def create(self, layout: Layout, slots: int) -> Decoder:
        return Decoder()

    def wake_words(self, layout: Layout) -> list[str]:
        """List the labels that its "keyword" events can have, as far as they are known."""
        return []

    def lookahead(self, layout: Layout) -> int:
        """Give the most rows that it waits for, before it decides on one."""
        return 0

    def network_inputs(self, layout: Layout, name: str, rows: Array) -> Ports:
        """Give what one of its networks takes for a recording's rows, to calibrate and verify."""
        raise ManifestError(f"this decoder cannot calibrate its network {name!r}")

    def memories(self) -> dict[str, float]:
        """Give the settings that live in a stream's state: memories of the graph, and values."""
        return {}

    def changed(self, keys: Mapping[str, object], layout: Layout) -> Self:
        """Lay a stream's own values, which may be a peer's, over these. Raises ValueError."""
        table = msgspec.structs.asdict(self)
        for key, value in keys.items():
            names_file = key == "labels" and isinstance(value, str)
            if key == "type" or key in self.fixed or "." in key or names_file:
                raise ValueError(f"{key!r} is the same for all streams: set it when loading")
        settings = validation.checked(table | dict(keys), type(self))
        if settings.memories().keys() != self.memories().keys():
            raise ValueError(f"a stream can set {', '.join(keys)} only if its pipeline does")
        settings.check(layout)
        return settings


class Scores(Settings, frozen=True):
    """Gives no events, only the scores."""

    subject = None


class Audio(Settings, frozen=True):
    """Gives no events, but audio by overlap-add, which is part of the graph."""

    subject = None
    fixed = "window", "delay"

    window: bool = True  # whether to apply the front end's synthesis window
    delay: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)] = 0  # samples that the network lags by
    attenuation_limit_db: Annotated[float, msgspec.Meta(ge=0)] | None = None

    def memories(self) -> dict[str, float]:
        limit = self.attenuation_limit_db
        return {} if limit is None else {DRY: 10 ** (-limit / 20)}


def read_labels(labels: list[str] | str | None, layout: Layout) -> list[str]:
    """Give a name to each column: those listed, a file's lines, or by default their numbers."""
    if labels is None:
        return [str(column) for column in range(layout.width)]
    if isinstance(labels, str):
        lines = read_text(layout.locate(labels)).split("\n")
        labels = [line.strip() for line in lines if line.strip()]
    if len(labels) != layout.width:
        raise ValueError(
            f"there are {len(labels)} labels, but the network gives {layout.width} scores a frame"
        )
    return labels
