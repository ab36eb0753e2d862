"""Between each stream's own sample rate and the native one."""

from collections import Counter

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.resample import Resampler
from voxloom.stream.runtime import ragged


class Converter:
    """A resampler for each foreign rate in use: to the native rate, or `back` from it."""

    def __init__(self, native: int, slots: int, backend: str, back: bool = False) -> None:
        self._native, self._back, self._compiled = native, back, backend == "native"
        self._rates = np.zeros(slots, np.int64)
        self._resamplers: dict[int, Resampler] = {}
        self._users: Counter[int] = Counter()

    def open(self, slot: int, rate: int) -> None:
        self._rates[slot] = rate
        if rate != self._native and rate not in self._resamplers:
            rates = (self._native, rate) if self._back else (rate, self._native)
            self._resamplers[rate] = Resampler(*rates, len(self._rates), self._compiled)
        self._users[rate] += 1

    def close(self, slot: int) -> None:
        rate = int(self._rates[slot])
        self._users[rate] -= 1
        if not self._users[rate]:
            del self._users[rate]
            self._resamplers.pop(rate, None)

    def arrays(self, slot: int) -> dict[str, Array]:
        resampler = self._resamplers.get(int(self._rates[slot]))
        return resampler.history.arrays("back" if self._back else "resampler") if resampler else {}

    def push(self, slots: Array, samples: Array, counts: Array, last: Array) -> tuple[Array, Array]:
        if not self._resamplers:
            return samples, counts
        rates, at = self._rates[slots], ragged.starts(counts)
        made, parts = counts.copy(), []
        for rate in set(rates.tolist()):
            own = rates == rate
            part = samples if own.all() else ragged.take(samples, at[own], counts[own])
            if rate != self._native:
                resampler = self._resamplers[rate]
                part, made[own] = resampler.push(slots[own], part, counts[own], last[own])
            parts.append((own, part))
        output, to = np.empty(made.sum(), np.float32), ragged.starts(made)
        for own, part in parts:
            ragged.copy(output, to[own], part, ragged.starts(made[own]), made[own])
        return output, made
