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
    network: Model | None = None  # for a decoder that runs it, on the features that it is given
    threads: int = 1  # with which to run that,
    backend: str = "native"  # and on what
    shared: dict[str, Any] = field(default_factory=dict)  # what all decoders of a stage load once

    def seconds(self, row: int) -> float:
        return row * self.step / self.rate

    def rows(self, milliseconds: float) -> int:
        return round(milliseconds * self.rate / (1000 * self.step))


@dataclass
class Rows:
    """The new scores of some streams, and what decoding them has found.

    `streams` has a row for each: its slot, its count of new rows and of earlier ones, its samples
    so far, and where its rows begin in `scores`. They are all of `scores`, in order, unless the
    decoder has a `calm`.
    """

    streams: Array
    scores: Array
    events: dict[int, list[Event]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    moments: dict[int, list[int | None]] = field(default_factory=dict)  # each event's row

    @classmethod
    def of(cls, slot: int, first: int, heard: int, scores: Array) -> "Rows":
        return cls(np.array([[slot, len(scores), first, heard, 0]]), scores)

    @property
    def slots(self) -> Array:
        return self.streams[:, 0]

    @property
    def counts(self) -> Array:
        return self.streams[:, 1]

    def owners(self) -> Array:
        """Each row's slot."""
        return self.slots.repeat(self.counts)

    def numbers(self) -> Array:
        """Each row's number in its stream."""
        return ragged.ramps(self.streams[:, 2], self.counts)

    def emit(self, slot: int, *events: Event, row: int | None = None) -> None:
        """The `row` that showed them puts them in order among other stages' events."""
        if events:
            self.moments.setdefault(slot, []).extend([row] * len(events))
            self.events.setdefault(slot, []).extend(events)


class Decoder:
    """Decodes every slot of a hub. This one finds nothing, which leaves the raw scores."""

    # For each slot, `low, high, until`: nothing happens on a row numbered below `until` whose score
    # in `column` has `low <= score < high`. The turn tests that, and leaves out calm streams.
    # A column of -1 stands for all of them.
    calm: Array | None = None
    column = 0

    def arrays(self) -> dict[str, Array]:
        """State with a row for each slot. A row is zeroed for a new stream, and is in snapshots."""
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

    def reach(self, slot: int, count: int) -> float:
        """After `count` rows: the earliest time at which speech still to be announced can start."""
        return 0.0

    def settle(self, slot: int, count: int) -> None:
        """Keep new settings from starting speech before `reach`, where the audio may be gone."""


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A manifest's `[decoder]` table."""

    subject: ClassVar[str | None] = "events"  # what it finds, as in "no speech"
    wakes: ClassVar[bool] = False  # whether it gives "keyword" events
    fixed: ClassVar[tuple[str, ...]] = ()  # keys that a single stream cannot change
    runs_network: ClassVar[bool] = False  # whether it is given the network, and the features
    slow: ClassVar[bool] = False  # whether it takes so long that live streams need shorter turns

    def check(self, layout: Layout) -> None:
        """Raise ValueError if the settings do not fit the scores."""
        self.create(layout, 1)

    def create(self, layout: Layout, slots: int) -> Decoder:
        return Decoder()

    def keywords(self, layout: Layout) -> list[str]:
        """The labels that its "keyword" events can have, as far as they are known."""
        return []

    def held(self) -> int:
        """The most rows that it waits for, before it looks at one."""
        return 0

    def network_inputs(self, layout: Layout, features: Array) -> dict[str, Array]:
        """If it runs the network: what it gives that for a recording, to calibrate and verify."""
        raise NotImplementedError

    def memories(self) -> dict[str, float]:
        """The settings that live in a stream's state: memories of the graph, and their values."""
        return {}

    def changed(self, keys: Mapping[str, object], layout: Layout) -> Self:
        """With a stream's own values, which may come from the network. Raises ValueError."""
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
    """No events: only the scores."""

    subject = None


class Audio(Settings, frozen=True):
    """No events: overlap-add, which is part of the graph."""

    subject = None
    fixed = "window", "delay"

    window: bool = True  # whether to apply the front end's synthesis window
    delay: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)] = 0  # samples that the network lags by
    attenuation_limit_db: Annotated[float, msgspec.Meta(ge=0)] | None = None

    def memories(self) -> dict[str, float]:
        limit = self.attenuation_limit_db
        return {} if limit is None else {DRY: 10 ** (-limit / 20)}


def read_labels(labels: list[str] | str | None, layout: Layout) -> list[str]:
    """A name for each column: those listed, a file's lines, or by default their numbers."""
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
