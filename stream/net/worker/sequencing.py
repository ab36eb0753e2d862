"""Checking many chunks of audio at once against where their streams have got to."""

from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
from voxloom.stream.errors import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.protocol import ANSWER, END, SNAPSHOT
from voxloom.stream.runtime.slots import Slots

_FAR = 1 << 32  # bytes: beyond any credit, and any chunk's size
_MAX_OFFSET = 1 << 62  # so that no sum of offsets overflows
_KNOWN_FLAGS = END | SNAPSHOT | ANSWER


class Accepted(NamedTuple):
    """The new audio of distinct streams, in the order of their slots."""

    slots: Array
    data: Array
    sizes: Array  # of each stream's part of `data`
    flags: Array
    faults: dict[int, StreamError]  # of the streams that broke a rule, and are not among `slots`


def sift(
    chunks: Array, at: Array, data: Array, floats: bool, pool: Slots, credit: Array
) -> Accepted:
    """Drop repeats, and refuse gaps. Chunk i, of an open stream, has its audio at `data[at[i]]`.

    `credit` has the offset that each slot's client may send up to.
    """
    order = np.argsort(chunks["slot"], kind="stable")
    slots, sizes, flags = (chunks[key][order].astype(np.int64) for key in ("slot", "size", "flags"))
    offsets = np.minimum(chunks["offset"][order], _MAX_OFFSET).astype(np.int64)
    first = np.ones(len(slots), np.bool_)
    first[1:] = slots[1:] != slots[:-1]
    formats, received = pool.sources.formats.of(slots), pool.sources.fed[slots]
    covered = formats.advance(sizes, floats)

    # These count from each stream's offset. A chunk is fresh unless it lies within earlier ones.
    begins = np.clip(offsets - received, -_FAR, _FAR)
    ends = begins + covered
    reached = _earlier_maximum(np.maximum(ends, 0), first)
    fresh = (begins >= reached) | (ends > reached)
    ended = pool.ending[slots] | (_earlier_maximum((flags & END) * fresh, first) > 0)
    unknown, late = flags > _KNOWN_FLAGS, fresh & ended & (sizes > 0)
    split = floats and (
        (sizes % formats.float_width > 0) | ((formats.spare(offsets) > 0) & (sizes > 0))
    )
    gap, overdrawn = fresh & (begins != reached), offsets + covered > credit[slots]

    faults: dict[int, StreamError] = {}
    keep = fresh & ~ended
    if (broken := unknown | late | split | gap | overdrawn).any():
        faulty, firsts = np.unique(slots[broken], return_index=True)
        for slot, i in zip(faulty.tolist(), np.flatnonzero(broken)[firsts].tolist(), strict=True):
            if gap[i]:
                cause = f"a chunk is at offset {offsets[i]}, not {received[i] + reached[i]}"
                faults[slot] = StreamError("gap", cause)
            elif overdrawn[i]:
                faults[slot] = StreamError("credit", "a chunk reaches beyond the stream's credit")
            elif late[i]:
                faults[slot] = protocol.malformed("audio follows the end of its stream")
            else:
                cause = "has unknown flags" if unknown[i] else "of floats splits a sample"
                faults[slot] = protocol.malformed(f"a chunk {cause}")
        keep &= ~np.isin(slots, faulty)

    slots, firsts = np.unique(slots[keep], return_index=True)
    return Accepted(
        slots,
        ragged.take(data, at[order][keep], sizes[keep]),
        np.add.reduceat(sizes[keep], firsts),
        np.bitwise_or.reduceat(flags[keep], firsts),
        faults,
    )


def _earlier_maximum(values: Array, first: Array) -> Array:
    """The largest of the values before each in its run, or 0. Runs start where `first` is set."""
    lift = first.cumsum() * (4 * _FAR)  # puts each run above all those before it
    earlier = np.zeros_like(values)
    earlier[1:] = np.maximum.accumulate(values + lift)[:-1] - lift[1:]
    return np.maximum(earlier, 0)
