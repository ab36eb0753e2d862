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


class Sifted(NamedTuple):
    """Which chunks are new audio, and what they come to for each of their streams."""

    kept: Array | None  # for each chunk; None if all are
    slots: Array  # of distinct streams, rising
    advances: Array  # of their offsets
    flags: Array
    faults: dict[int, StreamError]  # of the streams that broke a rule, and are not among `slots`


def sift(slots: Array, chunks: Array, floats: bool, pool: Slots, credit: Array) -> Sifted:
    """Drop repeats, and refuse gaps. Chunk i is for the open stream in `slots[i]`.

    `credit` has the offset that each slot's client may send up to.
    """
    order = slots.argsort(kind="stable")
    slots, chunks = slots[order], chunks.take(order)
    sizes, flags = chunks["size"].astype(np.int64), chunks["flags"]
    offsets = np.minimum(chunks["offset"], _MAX_OFFSET).astype(np.int64)
    first, received = _firsts(slots), pool.sources.fed[slots]
    covered, split = sizes, np.zeros(len(slots), np.bool_)
    if floats:
        formats = pool.sources.formats.of(slots)
        covered, inside = formats.advance(sizes, True), formats.spare(offsets) > 0
        split = (sizes % formats.float_width > 0) | (inside & (sizes > 0))
    ends, ending = offsets + covered, pool.ending[slots]
    overdrawn = ends > credit[slots]

    # Nearly always, each chunk is plain audio that begins where the one before it ended.
    expected = received.copy()
    np.copyto(expected[1:], ends[:-1], where=~first[1:])
    if not (flags.any() or ((offsets != expected) | overdrawn | ending | split).any()):
        lasts = np.append(first[1:], True).nonzero()[0]
        return Sifted(None, slots[lasts], (ends - received)[lasts], flags[lasts], {})

    # These count from each stream's offset. A chunk is fresh unless it lies within earlier ones.
    begins = np.clip(offsets - received, -_FAR, _FAR)
    ends = begins + covered
    reached = _earlier_maximum(np.maximum(ends, 0), first)
    fresh = (begins >= reached) | (ends > reached)
    ended = ending | (_earlier_maximum((flags & END).astype(np.int64) * fresh, first) > 0)
    unknown, late = flags > _KNOWN_FLAGS, fresh & ended & (sizes > 0)
    gap = fresh & (begins != reached)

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

    kept = np.empty_like(keep)
    kept[order] = keep
    firsts = _firsts(slots := slots[keep]).nonzero()[0]
    sums = np.add.reduceat(covered[keep], firsts), np.bitwise_or.reduceat(flags[keep], firsts)
    return Sifted(None if keep.all() else kept, slots[firsts], *sums, faults)


def only(chosen: Array, chunks: Array, data: Array) -> tuple[Array, Array]:
    """Give the chosen chunks and their audio."""
    sizes = chunks["size"].astype(np.int64)
    return chunks.compress(chosen), ragged.take(data, ragged.starts(sizes)[chosen], sizes[chosen])


def _firsts(slots: Array) -> Array:
    """Mark where each run of equal slots begins."""
    first = np.ones(len(slots), np.bool_)
    first[1:] = slots[1:] != slots[:-1]
    return first


def _earlier_maximum(values: Array, first: Array) -> Array:
    """The largest of the values before each in its run, or 0. Runs start where `first` is set."""
    lift = first.cumsum() * (4 * _FAR)  # puts each run above all those before it
    earlier = np.zeros_like(values)
    earlier[1:] = np.maximum.accumulate(values + lift)[:-1] - lift[1:]
    return np.maximum(earlier, 0)
