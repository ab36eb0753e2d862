"""nnet1: a list of components, each feeding the next. This reads the list and builds its graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.custom import is_registered, unsupported
from voxloom.engine.formats.kaldi import fallback
from voxloom.engine.formats.kaldi.reader import KaldiError, Number, TokenReader, shown
from voxloom.engine.formats.kaldi.record import MAX_COMPONENTS, Record, split
from voxloom.engine.formats.options import Options, check_names
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.graph.timing import EVERY_STEP, Clock, Timeline
from voxloom.engine.layers.activations import clip, sigmoid, tanh
from voxloom.engine.layers.convolution import SlidingWindow
from voxloom.engine.layers.norms import softmax

MAX_NESTING = 8
_END = "<!EndOfComponent>"
_PARALLEL = "parallelcomponent"
_WHOLE_UTTERANCE = {
    "blstmprojected": "is bidirectional",
    "blstmprojectedstreams": "is bidirectional",
    "sentenceaveragingcomponent": "averages over time",
    "simplesentenceaveragingcomponent": "averages over time",
}
_LISTS = {"splice", "copy", "blocksoftmax"}  # which hold a list of integers, with no tag
# Older files do not mark a component's end, so any other tag starts the next one.
_FIELDS = {
    *("<LearnRateCoef>", "<BiasLearnRateCoef>", "<AlphaLearnRateCoef>", "<BetaLearnRateCoef>"),
    *("<MaxNorm>", "<DropoutRate>", "<DropoutRetention>", "<Filters>", "<Bias>", "<CellDim>"),
    *("<CellClip>", "<DiffClip>", "<CellDiffClip>", "<GradClip>", "<ClipGradient>"),
    *("<PatchDim>", "<PatchStep>", "<PatchStride>", "<PoolSize>", "<PoolStep>", "<PoolStride>"),
}


class _Place(NamedTuple):
    """What a component needs to keep memories: the timeline, its name and its input's clock."""

    time: Timeline
    name: str
    clock: Clock

    def recall(self, part: str, size: int) -> Tensor:
        return self.time.builder.memory(f"{self.name}/{part}", np.zeros(size))

    def keep(self, part: str, new: Tensor, old: Tensor) -> None:
        self.time.builder.write(f"{self.name}/{part}", self.time.when(self.clock, new, old))


def read(reader: TokenReader, first: str, options: Options) -> Graph:
    """Read the network whose first tag has been read already."""
    parser = _Parser(reader)
    records = parser.network(first, 0)
    if parser.unknown:
        raise unsupported("component", parser.unknown)
    if reader.next_byte():
        raise ModelError("there is more after </Nnet>: join networks with nnet-concat")
    check_names("constants", options.constants, "input that can be fixed", ())
    names = list(_names(records, ""))
    wanted = options.outputs or ("output",)
    check_names("outputs", wanted, "output or layer", ["output", *names])
    if "output" not in wanted:
        records = records[: max(map(names.index, wanted)) + 1]

    time = Timeline(Builder())
    with blame(names[0]):
        x = time.builder.input("input", [records[0].size("input size")])
    results = _chain(time, records, "", x, EVERY_STEP)
    results["output"] = results[names[len(records) - 1]]
    return time.finish(*_aligned(time, {name: results[name] for name in wanted}))


class _Parser:
    def __init__(self, reader: TokenReader) -> None:
        self.reader = reader
        self.unknown: dict[str, None] = {}
        self.count = 0

    def network(self, tag: str, depth: int) -> list[Record]:
        reader, records = self.reader, list[Record]()
        if depth > MAX_NESTING:
            raise KaldiError(f"networks are nested more than {MAX_NESTING} deep")
        wrapped = tag == "<Nnet>"
        tag = self._tag() if wrapped else tag
        while tag not in ("</Nnet>", ""):
            self.count += 1
            if self.count > MAX_COMPONENTS:
                raise KaldiError(f"it has more than {MAX_COMPONENTS:,} components")
            if not (tag[0] == "<" and tag[-1] == ">" and tag[1:-1].isalnum()):
                raise KaldiError(f"expected a component, but found {shown(tag)}")
            record = Record(tag[1:-1].lower())
            if reason := _WHOLE_UTTERANCE.get(record.kind):
                raise ModelError(
                    f"{tag} {reason}: it needs the whole utterance, and cannot run frame by frame"
                )
            if record.kind not in _KNOWN and not is_registered(record.kind):
                self.unknown[tag[1:-1]] = None
                tag = self._tag() if reader.skip_past(_END) else ""
                continue
            with blame(f"{record.kind}{len(records) + 1}"):
                tag = self._body(record, depth)
            records.append(record)
        if not self.unknown and wrapped and not tag:
            raise KaldiError("it is cut short: </Nnet> is missing")
        if not self.unknown and not records:
            raise KaldiError("the network has no components")
        return records

    def _body(self, record: Record, depth: int) -> str:
        """Fill the record, and return the tag that follows it."""
        reader = self.reader
        for name in "output size", "input size":
            record.fields[name] = [Number(reader.count(), 0.0)]
        if record.kind == _PARALLEL:
            reader.expect("<NestedNnetCount>")
            for _ in range(reader.count()):
                reader.expect("<NestedNnet>")
                reader.count()
                record.parts.append(self.network(reader.word(), depth + 1))
            reader.expect("</ParallelComponent>")
        record.read_field(reader, "list", {"list": 1} if record.kind in _LISTS else {})
        foreign = record.kind not in _KNOWN
        while (tag := self._tag()) in _FIELDS or (foreign and tag not in (_END, "")):
            record.read_field(reader, tag, {})
        return self._tag() if tag == _END else tag

    def _tag(self) -> str:
        return self.reader.word() if self.reader.next_byte() else ""


def _names(records: Sequence[Record], prefix: str) -> Iterator[str]:
    """Components have no names of their own. They are numbered as `nnet-info` lists them."""
    return (f"{prefix}{record.kind}{number}" for number, record in enumerate(records, 1))


def _chain(
    time: Timeline, records: Sequence[Record], prefix: str, x: Tensor, clock: Clock
) -> dict[str, tuple[Tensor, Clock]]:
    """The result of each component, in order."""
    results = {}
    for name, record in zip(_names(records, prefix), records, strict=True):
        with blame(name), time.builder.layer(name):
            taken, given = record.size("input size"), record.size("output size")
            if taken != x.size:
                raise ModelError(f"it takes {taken} values, but is given {x.size}")
            if record.kind == _PARALLEL:
                x, clock = _parallel(_Place(time, name, clock), record, x)
            elif record.kind in _TIMED:
                x, clock = _TIMED[record.kind](_Place(time, name, clock), record, x)
            elif record.kind in _FRAMEWISE:
                x = _FRAMEWISE[record.kind](record, x)
            else:
                x = fallback.call(record, name, x, given)
            if given != x.size:
                raise ModelError(f"it claims to give {given} values, but gives {x.size}")
        x = x.reshape(-1)
        results[name] = x, clock
    return results


def _parallel(place: _Place, record: Record, x: Tensor) -> tuple[Tensor, Clock]:
    """Networks side by side, each on its own stretch of the input."""
    sizes = [records[0].size("input size") for records in record.parts]
    if sum(sizes) != x.size:
        raise ModelError(f"its networks take {sum(sizes)} values, but it is given {x.size}")
    ends = {}
    for number, (records, size) in enumerate(zip(record.parts, sizes, strict=True), 1):
        name = f"{place.name}/{number}"
        *_, ends[name] = _chain(place.time, records, f"{name}/", x[:size], place.clock).values()
        x = x[size:]
    parts, clock = _aligned(place.time, ends)
    return x.builder.concat(list(parts.values())), clock


def _aligned(
    time: Timeline, values: dict[str, tuple[Tensor, Clock]]
) -> tuple[dict[str, Tensor], Clock]:
    """The values, all delayed to the latest of their clocks."""
    latest = max(clock for _, clock in values.values())
    return {name: time.delay(name, *value, latest) for name, value in values.items()}, latest


def _affine(record: Record, x: Tensor) -> Tensor:
    weights = record.matrix(0, columns=x.size)
    return x.builder.affine(x, weights, record.vector(1, len(weights)))


def _slide(rows: Tensor, size: int, step: int) -> Tensor:
    """Cut `(rows, n)` into overlapping patches, `(rows, positions, size)`."""
    window = SlidingWindow((size,), (step,), (1,), (0,), (0,))
    return rows[None].move(window.patches)[0]


def _convolution(record: Record, x: Tensor) -> Tensor:
    """Convolve along frequency, with the spliced frames as the channels."""
    frames = x.reshape(split(x.size, record.size("<PatchStride>")), -1)
    patches = _slide(frames, record.size("<PatchDim>"), record.size("<PatchStep>"))
    patches = patches.transpose(1, 0, 2).reshape(patches.shape[1], -1)
    filters = record.matrix("<Filters>", columns=patches.shape[1])
    return x.builder.affine(patches, filters, record.vector("<Bias>", len(filters)))


def _pool(op: str, record: Record, x: Tensor) -> Tensor:
    filters = x.reshape(split(x.size, record.size("<PoolStride>")), -1).transpose()
    pools = _slide(filters, record.size("<PoolSize>"), record.size("<PoolStep>"))
    return x.builder.reduce(op, pools.transpose(1, 0, 2))


def _block_softmax(record: Record, x: Tensor) -> Tensor:
    sizes = record.integers("list")
    if sizes.min() < 1 or sizes.sum() != x.size:
        raise ModelError(f"its blocks do not add up to its {x.size} values")
    ends = np.cumsum(sizes)
    return x.builder.concat([softmax(x[a:b]) for a, b in zip(ends - sizes, ends, strict=True)])


def _copy(record: Record, x: Tensor) -> Tensor:
    columns = record.integers("list") - 1
    if columns.min() < 0 or columns.max() >= x.size:
        raise ModelError(f"it copies a column outside 1 to {x.size}")
    return x[columns]


def _parametric_relu(record: Record, x: Tensor) -> Tensor:
    return x * x.builder.where(x < 0, record.vector(1, x.size), record.vector(0, x.size))


def _splice(place: _Place, record: Record, x: Tensor) -> tuple[Tensor, Clock]:
    offsets = record.offsets("list")
    left, right = max(-int(offsets.min()), 0), max(int(offsets.max()), 0)
    limits.check_size((offsets.size, x.size))
    frames, clock = place.time.window(place.name, x, place.clock, left, right, "repeat")
    return frames[offsets + left], clock


def _lstm(place: _Place, record: Record, x: Tensor) -> tuple[Tensor, Clock]:
    b, cells = x.builder, record.size("<CellDim>")
    forward, recurrent = record.matrix(0, 4 * cells, x.size), record.matrix(1, 4 * cells)
    peep_i, peep_f, peep_o = (record.vector(position, cells) for position in (3, 4, 5))
    projection = record.matrix(6, recurrent.shape[1], cells)
    old_c, old_r = place.recall("c", cells), place.recall("r", len(projection))

    # Two affines, since the one that is no part of the recurrence can take many frames at once.
    gates = b.affine(x, forward, record.vector(2, 4 * cells)) + b.affine(old_r, recurrent)
    gates = gates.reshape(4, cells)
    g, i, f, o = (gates[row] for row in range(4))
    c = tanh(g) * sigmoid(i + old_c * peep_i) + old_c * sigmoid(f + old_c * peep_f)
    if (bound := record.real("<CellClip>", 50)) > 0:
        c = clip(c, -bound, bound)
    r = b.affine(tanh(c) * sigmoid(o + c * peep_o), projection)
    place.keep("c", c, old_c)
    place.keep("r", r, old_r)
    return r, place.clock


def _recurrent(place: _Place, record: Record, x: Tensor) -> tuple[Tensor, Clock]:
    b, size = x.builder, record.size("output size")
    weights = np.hstack([record.matrix(0, size, x.size), record.matrix(1, size, size)])
    old = place.recall("h", size)
    h = tanh(b.affine(b.concat([x, old]), weights, record.vector(2, size)))
    place.keep("h", h, old)
    return h, place.clock


# Kaldi reads these names in any case.
_FRAMEWISE: dict[str, Callable[[Record, Tensor], Tensor]] = {
    "affinetransform": _affine,
    "lineartransform": lambda record, x: x.builder.affine(x, record.matrix(0, columns=x.size)),
    "addshift": lambda record, x: x + record.vector(0, x.size),
    "rescale": lambda record, x: x * record.vector(0, x.size),
    "convolutionalcomponent": _convolution,
    "maxpoolingcomponent": lambda record, x: _pool("max", record, x),
    "averagepoolingcomponent": lambda r, x: _pool("add", r, x) / r.size("<PoolSize>"),
    "sigmoid": lambda _, x: sigmoid(x),
    "tanh": lambda _, x: tanh(x),
    "parametricrelu": _parametric_relu,
    "softmax": lambda _, x: softmax(x),
    "hiddensoftmax": lambda _, x: softmax(x),
    "blocksoftmax": _block_softmax,
    "lengthnormcomponent": lambda _, x: x / x.builder.map("sqrt", x.builder.reduce("add", x * x)),
    "copy": _copy,
    "dropout": lambda _, x: x,
}
_TIMED: dict[str, Callable[[_Place, Record, Tensor], tuple[Tensor, Clock]]] = {
    "splice": _splice,
    "lstmprojected": _lstm,
    "lstmprojectedstreams": _lstm,
    "recurrentcomponent": _recurrent,
}
_KNOWN = {*_FRAMEWISE, *_TIMED, _PARALLEL}
