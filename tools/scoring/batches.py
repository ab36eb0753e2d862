"""Running many utterances of features at once, each in a slot of its own."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from voxloom.engine import Engine, Model
from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime.runnable import Runnable
from voxloom.tools.inputs.matrices import MatrixError, Table
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.inputs.utterances import Utterance
from voxloom.tools.output.archives import Archive, Matrix
from voxloom.tools.peers.deviation import Deviation

_SLOTS = 64
_BATCH_VALUES = 1 << 25  # A batch closes early when its features and references hold so many.
_CALL_VALUES = 1 << 22  # of the scores of one call: longer utterances take several


@dataclass
class Job:
    key: str
    inputs: dict[str, Array]
    frames: int
    reference: Array | None = None
    matrix: Matrix | None = None
    rows: int = 0
    failed: bool = False
    deviation: Deviation = field(default_factory=Deviation)

    def take(self, rows: Array) -> None:
        if self.matrix:
            self.matrix.append(rows)
        if self.reference is not None:
            self.deviation.add_rows(rows, self.reference[self.rows : self.rows + len(rows)])
        self.rows += len(rows)


def scored(
    model: Model,
    stream: Iterable[Utterance],
    references: Table | None,
    archive: Archive | None,
    inputs: Inputs,
) -> Iterator[Job]:
    """The utterances in order, stored and compared. Those that fail are reported to `inputs`."""
    engine = Engine(model, slots=_SLOTS)
    for batch in _batches(stream, model, references, inputs):
        _run(engine, batch, archive)
        for job in batch:
            if job.failed:
                inputs.fail(f"{job.key}: NaN, infinity or overflow in its features or scores")
            else:
                yield job


def _batches(
    stream: Iterable[Utterance], model: Model, references: Table | None, inputs: Inputs
) -> Iterator[list[Job]]:
    batch, held = list[Job](), 0
    for key, frames in stream:
        job = Job(key, frames, len(next(iter(frames.values()))))
        if references:
            try:
                job.reference = _reference(references, key, -(-job.frames // model.stride), model)
                held += job.reference.size
            except MatrixError as error:  # it is scored all the same
                inputs.fail(error)
        batch.append(job)
        held += sum(x.size for x in frames.values())
        if len(batch) == _SLOTS or held > _BATCH_VALUES:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _reference(references: Table, key: str, rows: int, model: Model) -> Array:
    matrix, shape = references.take(key), (rows, _width(model))
    if matrix.shape != shape and (rows or len(matrix)):
        raise MatrixError(
            f"{key}: its scores have shape {shape}, but in {references.source} {matrix.shape}"
        )
    return matrix


def _run(engine: Engine, batch: list[Job], archive: Archive | None) -> None:
    """Run each utterance in a slot of its own, and store their scores in order."""
    engine.reset()
    piece = max(_CALL_VALUES // (len(batch) * _width(engine.model)), 1)
    with ExitStack() as stack:
        for job in reversed(batch):  # they are stored as the stack unwinds, the last first
            job.matrix = stack.enter_context(archive.matrix(job.key)) if archive else None
        for start in range(0, max(job.frames for job in batch), piece):
            live = {slot: job for slot, job in enumerate(batch) if job.frames > start}
            joined = {
                name: np.concatenate([job.inputs[name][start:][:piece] for job in live.values()])
                for name in engine.model.inputs
            }
            counts = [min(job.frames - start, piece) for job in live.values()]
            outputs, made = engine.run_many(joined, list(live), counts)
            shares = np.split(_side_by_side(outputs), np.cumsum(made)[:-1])
            for job, rows in zip(live.values(), shares, strict=True):
                job.take(rows)
        for slot, job in enumerate(batch):
            job.take(_side_by_side(engine.flush(slot)))
            job.failed = slot in engine.failed
            if count := sum(engine.saturations(slot).values()):
                advice = "calibrate on features like these"
                warnings.warn(f"{job.key}: {count:,} values saturated: {advice}", stacklevel=2)
            if job.failed and job.matrix:
                job.matrix.discarded = True


def _width(model: Runnable) -> int:
    return sum(map(math.prod, model.outputs.values()))


def _side_by_side(outputs: Mapping[str, Array]) -> Array:
    flat = [x.reshape(len(x), math.prod(x.shape[1:])) for x in outputs.values()]
    return flat[0] if len(flat) == 1 else np.hstack(flat)
