"""What a stream asks to be given."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from voxloom.stream import ragged, validation
from voxloom.stream.errors import StreamError
from voxloom.stream.runtime.output import StepOutput

WANTS = ("scores", "events", "audio", "utterances")
USUAL = frozenset(WANTS) - {"utterances"}


def wants_of(want: Iterable[str] | None) -> frozenset[str]:
    """Check the `want` of an `open`. Utterances come with their events."""
    if want is None:
        return USUAL
    names = [want] if isinstance(want, str) else list(want)
    for name in names:
        if name not in WANTS:
            fix = validation.suggestion(str(name), WANTS)
            raise StreamError("want", f"want cannot be {name!r}: {fix}")
    return frozenset([*names, "events"] if "utterances" in names else names)


class Wants:
    """What each slot's stream wants, in arrays."""

    def __init__(self, slots: int) -> None:
        self._wanted = {name: np.ones(slots, np.bool_) for name in USUAL}
        self.selective = False  # whether any stream has left something out

    def __setitem__(self, slot: int, wants: frozenset[str]) -> None:
        for name, wanted in self._wanted.items():
            wanted[slot] = name in wants
        self.selective |= not wants >= USUAL

    def filter(self, output: StepOutput) -> StepOutput:
        """Give a copy without what its streams do not want."""
        scores, audio, events = (self._wanted[name] for name in ("scores", "audio", "events"))
        kept = replace(output, streams=output.streams.copy())
        kept.frames[:] *= scores[output.slots]
        kept.samples[:] *= audio[output.slots]
        kept.scores = output.scores[ragged.ramps(ragged.starts(output.frames), kept.frames)]
        if output.audio is not None:
            kept.audio = ragged.take(output.audio, ragged.starts(output.samples), kept.samples)
        kept.events = {slot: own for slot, own in output.events.items() if events[slot]}
        if output.others:
            kept.others = {}
            for slot, made in output.others.items():
                own = {k: x for k, x in made.items() if (scores if x.ndim > 1 else audio)[slot]}
                if own:
                    kept.others[slot] = own
        return kept
