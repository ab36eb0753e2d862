"""The streams that run at one native rate: resample, cut into frames, run, decode."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from voxloom.engine import Engine
from voxloom.engine.graph.cells import Array
from voxloom.stream.build.assembly import FILLED, OUTPUT, SAMPLES
from voxloom.stream.build.stages import Stage
from voxloom.stream.decoders.base import Rows
from voxloom.stream.results import Event, Result
from voxloom.stream.runtime import ragged, snapshots
from voxloom.stream.runtime.framing import Framer
from voxloom.stream.runtime.rates import Converter

_BAD_VALUE = "its audio or the model's state held NaN, infinity or a value above 1e30"
_ENGINE = "engine."  # what the names of the engine's memories start with in a snapshot
_LONGEST = 1 << 43  # samples: 5 years at 48 kHz, and no overflow when multiplied by any rate


@dataclass(frozen=True)
class Batch:
    """What one turn gave some streams. Their rows and samples follow one another, as `slots` do."""

    slots: Array
    counts: Array
    scores: Array
    audio_counts: Array
    audio: Array | None
    events: dict[int, list[Event]]  # by slot
    errors: dict[int, str]  # of the streams that failed in this turn, or that end having failed
    final: Array  # bool for each slot
    saturations: dict[int, int]  # of the streams that end, in a quantised pipeline

    def results(self) -> Iterator[tuple[int, Result]]:
        """Each slot that has news, and a copy of it."""
        news = (self.counts > 0) | (self.audio_counts > 0) | self.final
        if self.events or self.errors:
            news |= np.isin(self.slots, [*self.events, *self.errors])
        rows, samples = self.counts.cumsum(), self.audio_counts.cumsum()
        columns = self.slots, rows - self.counts, rows, samples - self.audio_counts, samples
        for slot, a, b, c, d, final in zip(
            *(column[news].tolist() for column in (*columns, self.final)), strict=True
        ):
            audio = None if self.audio is None else self.audio[c:d].copy()
            events, error = self.events.get(slot, []), self.errors.get(slot)
            scores, saturations = self.scores[a:b].copy(), self.saturations.get(slot, 0)
            yield slot, Result(scores, events, audio, error, final, saturations)


class Group:
    def __init__(self, stage: Stage, slots: int, threads: int, backend: str, live: bool) -> None:
        self.stage = stage
        self._engine = Engine(stage.model, slots, threads, backend)
        self._inward = Converter(stage.rate, slots, backend)
        self._outward = (
            None if stage.skip is None else Converter(stage.rate, slots, backend, back=True)
        )
        self._framer = Framer(stage.framing, slots)
        self._decoder = stage.decoder.create(stage.layout, slots)
        self.rates = np.zeros(slots, np.int64)
        self.taken = np.zeros(slots, np.int64)  # samples, at the stream's own rate
        self._given = np.zeros(slots, np.int64)  # likewise, of audio made
        self._rows = np.zeros(slots, np.int64)
        self._errors: dict[int, str] = {}

    def open(self, slot: int, rate: int, snapshot: snapshots.Snapshot | None) -> None:
        self.rates[slot] = rate
        for converter in filter(None, (self._inward, self._outward)):
            converter.open(slot, rate)
        try:
            self._engine.reset(slot)
            for array in self._arrays(slot).values():
                array[slot] = 0
            if snapshot is None:
                self._decoder.open(slot, None)
            else:
                self._restore(slot, snapshot)
        except BaseException:
            self.close(slot)
            raise

    def close(self, slot: int) -> None:
        for converter in filter(None, (self._inward, self._outward)):
            converter.close(slot)
        self._errors.pop(slot, None)
        self._engine.reset(slot)

    def error(self, slot: int) -> str | None:
        return self._errors.get(slot)

    def save(self, slot: int) -> tuple[dict[str, bytes], bytes]:
        """A stream's rows of all arrays, and the rest of its decoder's state."""
        rows = {name: row.tobytes() for name, row in self._state(slot).items()}
        return rows, self._decoder.save(slot)

    def push(self, slots: Array, samples: Array, counts: Array, last: Array) -> Batch:
        """Run new samples. The streams marked `last` are flushed, and must then be closed."""
        dead = np.isin(slots, list(self._errors)) if self._errors else np.zeros_like(last)
        flush = last & ~dead
        if dead.any():
            samples, counts = samples[(~dead).repeat(counts)], counts * ~dead
        self.taken[slots] += counts
        samples, counts = self._inward.push(slots, samples, counts, flush)
        frames, filled, counts = self._framer.push(slots, samples, counts, flush)
        output, counts = self._run(slots, frames, filled, counts, flush)

        scores = output[:, : self.stage.layout.width]
        rows = Rows(slots, counts, self._rows[slots], self._framer.history.seen[slots], scores)
        self._rows[slots] += counts
        if len(scores):
            self._decoder.decode(rows)
        for slot in self._engine.failed - self._errors.keys() - rows.errors.keys():
            time = self.stage.layout.seconds(int(self._rows[slot]))
            rows.errors[slot] = f"the stream failed at {time:.3f} s: {_BAD_VALUE}"
        for slot in {*rows.errors, *slots[flush].tolist()}:
            self._finish(rows, slot)
        self._errors |= rows.errors
        errors = rows.errors | {slot: self._errors[slot] for slot in slots[last & dead].tolist()}
        audio, lengths = self._audio(rows, output, flush)
        ended = slots[last].tolist() if self.stage.precision != "float32" else []
        saturations = {slot: sum(self._engine.saturations(slot).values()) for slot in ended}
        return Batch(slots, counts, scores, lengths, audio, rows.events, errors, last, saturations)

    def _run(
        self, slots: Array, frames: Array, filled: Array, counts: Array, flush: Array
    ) -> tuple[Array, Array]:
        busy, made = counts > 0, np.zeros_like(counts)
        inputs = {SAMPLES: frames, FILLED: filled}
        outputs, made[busy] = self._engine.run_many(inputs, slots[busy], counts[busy])
        if not self.stage.model.graph.tail or not flush.any():
            return outputs[OUTPUT], made
        ending = np.flatnonzero(flush)
        parts = np.split(outputs[OUTPUT], made.cumsum()[ending])
        for part, i in enumerate(ending):
            tail = self._engine.flush(int(slots[i]))[OUTPUT]
            tail = tail[~np.isnan(tail).any(axis=1)]  # the rows from a failure on
            parts[part] = np.concatenate([parts[part], tail])
            made[i] += len(tail)
        return np.concatenate(parts), made

    def _finish(self, rows: Rows, slot: int) -> None:
        """Let the decoder close what is open: at the end, or where the stream failed."""
        count, length = int(self._rows[slot]), int(self._framer.history.seen[slot])
        if slot in rows.errors:
            length = min(length, count * self.stage.layout.step)
        earlier = len(rows.events.get(slot, []))
        self._decoder.finish(rows, slot, count, length)
        # Resampling rounds the length up, and a last frame may reach past the end.
        duration = int(self.taken[slot]) / int(self.rates[slot])
        for i, event in enumerate(rows.events.get(slot, [])[earlier:], earlier):
            if event.end is not None and event.start <= duration < event.end:
                rows.events[slot][i] = replace(event, end=duration)

    def _audio(self, rows: Rows, hops: Array, flush: Array) -> tuple[Array | None, Array]:
        """Drop what lies outside each stream, and go back to the stream's own rate."""
        slots, hop, skip = rows.slots, self.stage.framing.hop, self.stage.skip
        if self._outward is None or skip is None:
            return None, np.zeros_like(rows.counts)
        begins = rows.firsts * hop - skip
        early = np.clip(-begins, 0, rows.counts * hop)
        counts = np.clip(rows.heard - begins - early, 0, rows.counts * hop - early)
        audio = ragged.take(hops.ravel(), ragged.starts(rows.counts) * hop + early, counts)
        if rows.errors:
            flush = flush & ~np.isin(slots, list(rows.errors))
        audio, made = self._outward.push(slots, audio, counts, flush)
        counts = np.minimum(made, self.taken[slots] - self._given[slots])
        self._given[slots] += counts
        return ragged.take(audio, ragged.starts(made), counts), counts

    def _arrays(self, slot: int) -> dict[str, Array]:
        return {
            "taken": self.taken,
            "given": self._given,
            "rows": self._rows,
            **self._inward.arrays(slot),
            **self._framer.history.arrays("framer"),
            **{f"decoder.{name}": array for name, array in self._decoder.arrays().items()},
            **(self._outward.arrays(slot) if self._outward else {}),
        }

    def _state(self, slot: int) -> dict[str, Array]:
        state = {name: array[slot] for name, array in self._arrays(slot).items()}
        return state | {_ENGINE + name: x for name, x in self._engine.query_state(slot).items()}

    def _restore(self, slot: int, snapshot: snapshots.Snapshot) -> None:
        blank = self._state(slot)
        sizes = {name: len(row) for name, row in snapshot.arrays.items()}
        if sizes != {name: row.nbytes for name, row in blank.items()}:
            raise snapshots.refusal("its state is laid out by another version of Voxloom")
        state = {
            name: np.frombuffer(snapshot.arrays[name], row.dtype).reshape(row.shape)
            for name, row in blank.items()
        }
        for name, array in self._arrays(slot).items():
            array[slot] = row = state.pop(name)
            if row.dtype == np.int64 and not 0 <= row < _LONGEST:
                raise snapshots.refusal("its clocks are out of range")
        if self._given[slot] > self.taken[slot]:
            raise snapshots.refusal("its clocks disagree")
        self._engine.set_state(slot, {k.removeprefix(_ENGINE): x for k, x in state.items()})
        if slot in self._engine.failed:
            raise snapshots.refusal("its state holds NaN or infinity")
        self._decoder.open(slot, snapshot.decoder)
