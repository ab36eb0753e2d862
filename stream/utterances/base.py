"""What an utterance stage is: a function of one finished stretch of speech, with no state."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from voxloom.engine.graph.cells import Array
from voxloom.stream.decoders.base import Layout, Settings
from voxloom.stream.results import Event

MAX_SECONDS = 30.0  # of the audio that a model is given at once
MAX_PAD = 1.0  # seconds
_LONGEST = MAX_SECONDS - 2 * MAX_PAD

Locate = Callable[[str], Path]  # finds a file that the settings name


@dataclass(frozen=True, slots=True)
class Utterance:
    """Speech, with a margin round it. Its times count from its first sample."""

    audio: Array  # float32
    rate: int
    joins: tuple[float, ...] = ()  # the seconds at which silence has been left out
    language: str | None = None  # of its stream's last transcript, unless windows are gathered

    @property
    def duration(self) -> float:
        return len(self.audio) / self.rate


# It is given a stream's own settings too. Several threads may call it at once.
UtteranceModel = Callable[[Utterance, Any], Iterable[Event]]


class UtteranceSettings(Settings, frozen=True, kw_only=True):
    """The `[decoder]` table of a manifest that has no front end and no network."""

    pause_ms: Annotated[float, Meta(ge=0, le=10_000)] = 500  # of silence, that ends an utterance
    pad_ms: Annotated[float, Meta(ge=0, le=1000 * MAX_PAD)] = (
        200  # heard on each side of the speech
    )
    max_utterance_s: Annotated[float, Meta(ge=1, le=_LONGEST)] = _LONGEST
    window_s: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] | None = 0  # None: the most for a file

    def files(self, locate: Locate) -> list[Path]:
        """List the files that decide its results. A stage's fingerprint holds their digests."""
        return []

    def languages(self, locate: Locate) -> tuple[str, ...]:
        """List the codes that its setting `language` takes, if it has one."""
        return ()

    def load(self, locate: Locate, threads: int) -> UtteranceModel:
        raise NotImplementedError

    def check(self, layout: Layout) -> None:
        """Raise ValueError if the settings do not fit the model. Only `layout.locate` is of use."""


class TurnSettings(UtteranceSettings, frozen=True, kw_only=True):
    """Its model hears the end of a turn at each pause, and gives one event with a `score`."""

    subject = "turns"
    context_s: ClassVar[float] = 8  # the most that it hears

    pause_ms: Annotated[float, Meta(ge=0, le=10_000)] = 200
    pad_ms: Annotated[float, Meta(ge=0, le=1000 * MAX_PAD)] = 500
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5  # a higher score ends the turn
    max_silence_ms: Annotated[float, Meta(ge=0, le=60_000)] = 3000  # ends it whatever the score
