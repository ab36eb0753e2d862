"""OpenFst's binary files, of the types vector, const, olabel_lookahead and ngram.

No size in a file is believed before the bytes that it promises have been found.
"""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.formats.kaldi.reader import shown
from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
from voxloom.stream.recognition import ngrams
from voxloom.stream.recognition.compiling import kernel

MAX_COUNT = (1 << 31) - 2  # of states, and of arcs
ARC = np.dtype([("label", "<i4"), ("word", "<i4"), ("weight", "<f4"), ("next", "<i4")])

_STATE = np.dtype([("final", "<f4"), ("first", "<u4"), ("count", "<u4"), ("epsilons", "<u4", 2)])
_FST, _SYMBOLS, _ADD_ON = 0x7EB2FDD6, 0x7EB2FB74, 0x1A9FD15A  # magic numbers
_INPUT_SYMBOLS, _OUTPUT_SYMBOLS, _ALIGNED = 1, 2, 4
_DAMAGED = "it is cut short, or damaged"

Symbols = dict[int, bytes]


class Reach(NamedTuple):
    """For each state, the words that can come next: ranges `[begin, end)`, in rising order."""

    counts: Array  # of each state's ranges
    ranges: Array
    final: int  # the word that stands for a final state


class Fst(NamedTuple):
    start: int
    finals: Array  # each state's cost of ending there, or infinity
    counts: Array  # of each state's arcs
    arcs: Array
    symbols: Symbols | None = None  # of its words
    reach: Reach | None = None


def read(path: Path) -> Fst:
    """Read and check an FST, so that every arc leads to a state. Raises ModelError."""
    if not path.stat().st_size:
        raise ModelError("the file is empty")
    fst = _fst(_Bytes(np.asarray(np.memmap(path, np.uint8, "r"))), outermost=True)
    states, arcs = len(fst.finals), fst.arcs
    if not 0 <= fst.start < states:
        raise ModelError("it has no start state")
    if not 0 <= arcs["next"].min(initial=0) <= arcs["next"].max(initial=0) < states:
        raise ModelError("an arc leads to a state that does not exist")
    if min(arcs["label"].min(initial=0), arcs["word"].min(initial=0)) < 0:
        raise ModelError("an arc has a negative label")
    with np.errstate(invalid="ignore"):
        if not ((arcs["weight"] > -1e10).all() and (fst.finals > -1e10).all()):
            raise ModelError("a weight is NaN, or below -1e10")
    return fst


class _Bytes:
    def __init__(self, data: Array) -> None:
        self.data, self.at = data, 0

    def array(self, dtype: np.dtype | str, count: int) -> Array:
        end = self.at + count * np.dtype(dtype).itemsize
        if not self.at <= end <= len(self.data):
            raise ModelError(_DAMAGED)
        taken, self.at = self.data[self.at : end], end
        return taken.view(dtype)

    def numbers(self, form: str) -> tuple[int, ...]:
        return struct.unpack(f"<{form}", self.array("u1", struct.calcsize(f"<{form}")).data)

    def text(self) -> str:
        return self.array("u1", *self.numbers("i"))[:4096].tobytes().decode(errors="replace")

    def lists(self, count: int, before: int, width: int, item: int, after: int) -> Array:
        """Give the lengths of the lists in so many records, which are left unread.

        A record has `before` bytes, a length of `width` bytes, the items, and `after` bytes.
        """
        if not 0 <= count * (before + width + after) <= len(self.data) - self.at:
            raise ModelError(_DAMAGED)
        lengths = np.empty(count, np.int64)
        if not _measure(self.data, self.at, before, width, item, after, lengths):
            raise ModelError(_DAMAGED)
        return lengths

    def records(self, count: int, before: int, item: int, after: int) -> tuple[Array, Array, Array]:
        """Read records of 4-byte fields and 8-byte lengths: their first fields, lengths, items."""
        lengths = self.lists(count, 4 * before, 8, 4 * item, 4 * after)
        sizes = before + 2 + lengths * item + after
        fields, starts = self.array("<i4", int(sizes.sum())), ragged.starts(sizes)
        listed = np.ones(len(fields), np.bool_)
        for offset in range(-after, before + 2):  # Negative ones wrap round to the last record.
            listed[starts + offset] = False
        return fields[starts], lengths, fields[listed]


@kernel
def _measure(
    data: Array, at: int, before: int, width: int, item: int, after: int, lengths: Array
) -> bool:
    for i in range(len(lengths)):
        at += before + width
        if at > len(data):
            return False
        length = 0
        for byte in range(1, width + 1):
            length = length * 256 + int(data[at - byte])
            if length > MAX_COUNT:
                return False
        lengths[i] = length
        at += length * item + after
    return at <= len(data)


def _fst(data: _Bytes, outermost: bool) -> Fst:
    if len(data.data) < 4 or data.numbers("i") != (_FST,):
        raise ModelError("not a graph in OpenFst's binary form")
    kind, weights = data.text(), data.text()
    version, flags, _, start, states, arcs = data.numbers("iiQqqq")
    if weights != "standard":
        raise ModelError(f"its arcs are of type {shown(weights)}, and only 'standard' ones can run")
    if max(states, arcs) > MAX_COUNT:
        raise ModelError(f"it claims more than {MAX_COUNT:,} states or arcs")
    if flags & _INPUT_SYMBOLS:
        _symbols(data, wanted=False)
    symbols = _symbols(data, wanted=True) if flags & _OUTPUT_SYMBOLS else None
    if kind == "const":
        fst = _const(data, start, states, arcs, aligned=version == 1 or bool(flags & _ALIGNED))
    elif kind == "vector":
        finals, counts, fields = data.records(states, 1, 4, 0)
        fst = Fst(start, finals.view("<f4"), counts, fields.view(ARC))
    elif kind == "ngram":
        fst = _ngram(data)
    elif kind == "olabel_lookahead" and outermost:
        fst = _lookahead(data)
    else:
        raise ModelError(
            f"it is an FST of type {shown(kind)}: change it with `fstconvert --fst_type=const`"
        )
    if len(fst.arcs) > MAX_COUNT:
        raise ModelError(f"it has more than {MAX_COUNT:,} arcs")
    return fst._replace(symbols=symbols or fst.symbols)


def _symbols(data: _Bytes, wanted: bool) -> Symbols:
    if data.numbers("i") != (_SYMBOLS,):
        raise ModelError("its table of symbols is damaged")
    data.text()
    sizes = data.lists(data.numbers("qq")[1], 0, 4, 1, 8) + 12
    raw, ends = data.array("u1", int(sizes.sum())).tobytes(), sizes.cumsum()
    spans = zip((ends - sizes + 4).tolist(), (ends - 8).tolist(), strict=True) if wanted else ()
    return {int.from_bytes(raw[end : end + 8], "little"): raw[begin:end] for begin, end in spans}


def _const(data: _Bytes, start: int, states: int, arcs: int, aligned: bool) -> Fst:
    data.at += -data.at % 16 * aligned
    table = data.array(_STATE, states)
    data.at += -data.at % 16 * aligned
    listed, counts = data.array(ARC, arcs), table["count"].astype(np.int64)
    if counts.sum() != arcs or (table["first"] != ragged.starts(counts)).any():
        raise ModelError("its states do not share out its arcs")
    return Fst(start, table["final"], counts, listed)


def _lookahead(data: _Bytes) -> Fst:
    if data.numbers("i") != (_ADD_ON,):
        raise ModelError("its look-ahead header is damaged")
    fst = _fst(data, outermost=False)
    # There is an add-on, with nothing for input labels, and a table for output labels.
    *parts, relabelled = data.numbers("5?")
    if parts != [True, False, True, False]:
        raise ModelError("it has no look-ahead table for its words")
    if relabelled:
        data.array("<i8", *data.numbers("q"))
    final, states = data.numbers("iq")
    if states != len(fst.finals):
        raise ModelError("its look-ahead table is for another graph")
    _, counts, ranges = data.records(states, 0, 2, 1)
    return fst._replace(reach=Reach(counts, ranges.reshape(-1, 2), final))


def _ngram(data: _Bytes) -> Fst:
    states, futures, ends = data.numbers("QQQ")

    def bits(count: int) -> Array:
        packed = data.array("u1", -(-count // 64) * 8)
        return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)

    if not 2 <= states <= MAX_COUNT - futures:
        raise ModelError("its count of states or of n-grams is out of range")
    tree, groups, is_final = bits(2 * states + 1), bits(futures + states + 1), bits(states)
    oldest, words = data.array("<i4", states + 1)[:-1], data.array("<i4", futures)
    backoffs, final_weights = data.array("<f4", states + 1)[:-1], data.array("<f4", ends)
    weights = data.array("<f4", futures + 1)[:-1]
    cuts = np.flatnonzero(~groups)  # each state has a one for each word, between two zeros
    if len(cuts) != states + 1 or groups[0] or groups[-1] or is_final.sum() != ends:
        raise ModelError("its n-grams do not add up")
    finals, counts = np.full(states, np.inf, np.float32), np.diff(cuts) - 1
    finals[is_final] = final_weights
    histories = ngrams.Histories(tree, oldest)

    # Every state but the root has its back-off arc first.
    arcs, is_word = np.zeros(futures + states - 1, ARC), groups[1:-1]
    arcs["label"][is_word] = arcs["word"][is_word] = words
    arcs["weight"][is_word], arcs["weight"][~is_word] = weights, backoffs[1:]
    arcs["next"][is_word] = histories.after(np.arange(states).repeat(counts), words)
    arcs["next"][~is_word] = histories.parents[1:]
    counts[1:] += 1
    return Fst(1, finals, counts, arcs)
