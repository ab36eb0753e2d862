"""Cutting a turn's output into one message of results for each client."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.net import protocol
from voxloom.stream.net.protocol import ROW, Results
from voxloom.stream.runtime.output import StepOutput


def empty(slots: Array) -> StepOutput:
    """An output with no results for these streams, whose rows can carry snapshots."""
    streams = np.pad(slots[:, None], ((0, 0), (0, 3)))
    return StepOutput(streams, np.empty((0, 0), np.float32), None, {})


def pack(
    output: StepOutput,
    told: Array,
    owners: Array,
    epochs: Array,
    offsets: Array,
    saved: dict[int, bytes],
) -> Iterator[tuple[int, bytes]]:
    """A message for each owner of a stream that is `told`, as all that have output must be.

    `told` and the keys of `saved` are places among the turn's slots, which rise, and `offsets` has
    an entry for each place. `owners` and `epochs` are indexed by slot.
    """
    if not len(told):
        return
    scores, width = output.scores.ravel(), output.scores.shape[1]
    audio = np.empty(0, np.float32) if output.audio is None else output.audio
    ordered = owners[output.slots[told]]
    if (ordered[1:] < ordered[:-1]).any():
        order = ordered.argsort(kind="stable")
        told, ordered = told[order], ordered[order]
        scores = _reordered(scores, output.frames * width, told)
        audio = _reordered(audio, output.samples, told)
    slots, frames, samples, _ = output.streams.take(told, axis=0).T
    rows = np.zeros(len(told), ROW)
    rows["epoch"], rows["offset"] = epochs[slots], offsets[told]
    rows["frames"], rows["samples"] = frames, samples
    snapshots = []
    if saved:
        sizes = np.zeros(len(offsets), np.int64)
        sizes[list(saved)] = [*map(len, saved.values())]
        rows["saved"] = sizes = sizes[told]
        snapshots = [saved[i] for i in told[sizes > 0].tolist()]

    cuts = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(told)]
    heads = {ordered.item(a): Results(b - a, width) for a, b in pairwise(cuts)}
    for slot, events in output.events.items():
        found, epoch = heads[owners.item(slot)].events, epochs.item(slot)
        for event in events:
            found.append((epoch, event))
    for slot, others in (output.others or {}).items():
        heads[owners.item(slot)].others += [(epochs.item(slot), *each) for each in others.items()]
    for slot, saturations in output.ended.items():
        if slot not in output.errors:
            head, epoch = heads[owners.item(slot)], epochs.item(slot)
            head.ended.append(epoch)
            if saturations:
                head.saturations[epoch] = saturations

    counts = (np.add.reduceat(x, cuts[:-1]).tolist() for x in (frames, samples, rows["saved"] > 0))
    row = score = sample = snapshot = 0
    for (owner, head), made, given, taken in zip(heads.items(), *counts, strict=True):
        body: tuple[Bytes, ...] = (
            rows[row : (row := row + head.count)].tobytes(),
            scores[score : (score := score + made * width)].data,
            audio[sample : (sample := sample + given)].data,
            *snapshots[snapshot : (snapshot := snapshot + taken)],
        )
        yield owner, protocol.encode(head, *body)


def _reordered(values: Array, counts: Array, chosen: Array) -> Array:
    if not len(values):
        return values
    return ragged.take(values, ragged.starts(counts)[chosen], counts[chosen])
