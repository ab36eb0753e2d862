"""Cutting a turn's output into one message of results for each client."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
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
    """A message for each owner of a stream that is `told`.

    The arrays have an entry for each of the turn's slots, which rise. The snapshots in `saved` are
    keyed by their places in those arrays.
    """
    chosen = np.flatnonzero(told)
    if not len(chosen):
        return
    chosen = chosen[np.argsort(owners[chosen], kind="stable")]
    rows = np.zeros(len(told), ROW)
    rows["epoch"], rows["offset"] = epochs, offsets
    rows["frames"], rows["samples"] = output.frames, output.samples
    rows["saved"][list(saved)] = [len(snapshot) for snapshot in saved.values()]
    rows = rows[chosen]

    width = output.scores.shape[1]
    audio = np.empty(0, np.float32) if output.audio is None else output.audio
    sections = [
        (rows.tobytes(), np.full(len(rows), ROW.itemsize)),
        _reordered(output.scores.ravel(), output.frames * width, chosen),
        _reordered(audio, output.samples, chosen),
        (b"".join(saved[i] for i in chosen[rows["saved"] > 0].tolist()), rows["saved"]),
    ]
    ordered = owners[chosen]
    cuts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(chosen)]
    heads = {ordered.item(a): Results(b - a, width) for a, b in pairwise(cuts)}
    for slot, events in output.events.items():
        i = int(output.slots.searchsorted(slot))
        heads[owners.item(i)].events += [(epochs.item(i), event) for event in events]
    for slot, others in (output.others or {}).items():
        i = int(output.slots.searchsorted(slot))
        heads[owners.item(i)].others += [(epochs.item(i), *each) for each in others.items()]
    for slot, saturations in output.ended.items():
        if slot not in output.errors:
            i = int(output.slots.searchsorted(slot))
            head, epoch = heads[owners.item(i)], epochs.item(i)
            head.ended.append(epoch)
            if saturations:
                head.saturations[epoch] = saturations

    lasts = np.array(cuts[1:]) - 1
    bounds = [(data, [0, *sizes.cumsum()[lasts].tolist()]) for data, sizes in sections]
    for n, (owner, head) in enumerate(heads.items()):
        yield owner, protocol.encode(head, *(data[at[n] : at[n + 1]] for data, at in bounds))


def _reordered(values: Array, counts: Array, chosen: Array) -> tuple[bytes, Array]:
    """The chosen streams' floats as bytes, and how many bytes each has."""
    if len(values):
        values = ragged.take(values, ragged.starts(counts)[chosen], counts[chosen])
    return values.tobytes(), counts[chosen] * values.itemsize
