"""Scoring utterances of features with a network alone, each in a slot of its own."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from voxloom.engine import Engine
from voxloom.engine.graph.cells import Array, Shape
from voxloom.stream.corpus.entries import Begin, End, Entry, Notice, Update
from voxloom.stream.corpus.job import BareNetwork, Item
from voxloom.stream.corpus.matrices import Matrix, MatrixError, read
from voxloom.stream.corpus.scorer import RoundEntries

FRAME_RATE = 100  # A job counts in seconds, so frames are taken to have the usual length.
_SLOTS = 64
_BATCH_VALUES = 1 << 25  # A batch closes early when its features hold so many.
_CALL_VALUES = 1 << 22  # of the scores of one call: longer utterances take several


@dataclass
class _Utterance:
    item: Item
    inputs: dict[str, Array] = field(default_factory=dict)
    frames: int = 0
    error: str | None = None  # why it could not be read


class FeatureScorer:
    """Scores utterances in batches. It takes items as it needs them, and ends them in order."""

    def __init__(self, network: BareNetwork, scores: bool) -> None:
        self._network, self._wanted = network, scores
        self._engine = Engine(network.model, slots=_SLOTS)

    def run(self, items: Iterable[Item]) -> Generator[RoundEntries]:
        batch, held = list[_Utterance](), 0
        for item in items:
            try:
                inputs = inputs_of(self._network, item.name, item.matrices)
                batch.append(_Utterance(item, inputs, len(inputs[self._network.inputs[0]])))
                held += sum(x.size for x in inputs.values())
            except MatrixError as error:
                batch.append(_Utterance(item, error=str(error)))
            if len(batch) == _SLOTS or held > _BATCH_VALUES:
                yield from self._rounds(batch)
                batch, held = [], 0
        if batch:
            yield from self._rounds(batch)

    def under_way(self) -> tuple[float, float]:
        return 0, 0  # A batch is short, and counts when it ends.

    def _rounds(self, batch: list[_Utterance]) -> Iterator[RoundEntries]:
        engine = self._engine
        engine.reset()
        yield [(x.item, Begin(x.item.name, FRAME_RATE, 1)) for x in batch if not x.error]
        step = max(_CALL_VALUES // (len(batch) * self._network.width), 1)
        for start in range(0, max(x.frames for x in batch), step):
            live = {slot: x for slot, x in enumerate(batch) if x.frames > start}
            joined = {
                name: np.concatenate([x.inputs[name][start:][:step] for x in live.values()])
                for name in engine.model.inputs
            }
            counts = [min(x.frames - start, step) for x in live.values()]
            outputs, made = engine.run_many(joined, list(live), counts)
            shares = np.split(_side_by_side(outputs), np.cumsum(made)[:-1])
            pairs = zip(live.values(), shares, strict=True) if self._wanted else ()
            yield [(x.item, Update(0, [], rows)) for x, rows in pairs]
        yield [(x.item, entry) for slot, x in enumerate(batch) for entry in self._last(slot, x)]

    def _last(self, slot: int, utterance: _Utterance) -> Iterator[Entry]:
        key, error = utterance.item.name, utterance.error
        if not error:
            rows = _side_by_side(self._engine.flush(slot))
            yield Update(0, [], rows if self._wanted else None)
            if count := sum(self._engine.saturations(slot).values()):
                yield Notice(f"{key}: {count:,} values saturated: calibrate on features like these")
            if slot in self._engine.failed:
                error = f"{key}: NaN, infinity or overflow in its features or scores"
        yield End(utterance.frames / FRAME_RATE, error)


def inputs_of(network: BareNetwork, key: str, matrices: Sequence[Matrix]) -> dict[str, Array]:
    """Read an utterance's frames for each input. Raises MatrixError if they do not fit."""
    shapes = network.model.inputs
    (main, first), *others = (
        (name, _fitted(key, name, read(matrix), shapes[name]))
        for name, matrix in zip(network.inputs, matrices, strict=True)
    )
    rest = {name: _per_frame(key, name, rows, len(first), network.period) for name, rows in others}
    return {main: first, **rest}


def _fitted(key: str, name: str, rows: Array, shape: Shape) -> Array:
    size = math.prod(shape)
    if len(rows) and rows.shape[1] != size:
        raise MatrixError(f"{key}: a row has {rows.shape[1]} values, but {name!r} takes {size}")
    with np.errstate(all="ignore"):
        return rows.astype(np.float32, copy=False).reshape(len(rows), *shape)


def _per_frame(key: str, name: str, rows: Array, frames: int, period: int) -> Array:
    """Repeat rows to have one for each frame. A single row, such as an i-vector, serves all."""
    needed = -(-frames // period)
    slack = period > 1  # As in Kaldi, the last period may have no row, or there may be one more.
    if len(rows) != 1 and (abs(len(rows) - needed) > slack or (frames and not len(rows))):
        raise MatrixError(
            f"{key}: {name!r} has {len(rows)} rows for {frames} frames, where 1 or {needed} "
            "are needed; if a row stands for several frames, give --input-period"
        )
    return np.asarray(rows[np.minimum(np.arange(frames) // period, len(rows) - 1)])


def _side_by_side(outputs: Mapping[str, Array]) -> Array:
    flat = [x.reshape(len(x), math.prod(x.shape[1:])) for x in outputs.values()]
    return flat[0] if len(flat) == 1 else np.hstack(flat)
