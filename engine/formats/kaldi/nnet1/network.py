"""Reading an nnet1 network, and joining its components."""

from collections.abc import Iterator, Sequence

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.custom import is_registered
from voxloom.engine.formats.kaldi import fallback
from voxloom.engine.formats.kaldi.nnet1.components import FRAMEWISE, TIMED, Site
from voxloom.engine.formats.kaldi.reader import KaldiError, Number, TokenReader, shown
from voxloom.engine.formats.kaldi.record import MAX_COMPONENTS, Record
from voxloom.engine.formats.options import Options, check_names
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.graph.timing import EVERY_STEP, Clock, Timeline

MAX_NESTING = 8
_END = "<!EndOfComponent>"
_PARALLEL = "parallelcomponent"
_KNOWN = {*FRAMEWISE, *TIMED, _PARALLEL}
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


def read(reader: TokenReader, first: str, options: Options) -> Graph:
    """The network whose first tag has been read."""
    parser = _Parser(reader)
    records = parser.network(first, 0)
    if parser.unknown:
        raise fallback.unsupported(list(parser.unknown))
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
    outputs, clock = _aligned(time, {name: results[name] for name in wanted})
    return time.finish(outputs, clock)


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
                x, clock = _parallel(Site(time, name, clock), record, x)
            elif record.kind in TIMED:
                x, clock = TIMED[record.kind](Site(time, name, clock), record, x)
            elif record.kind in FRAMEWISE:
                x = FRAMEWISE[record.kind](record, x)
            else:
                x = fallback.call(record, name, x, given)
            if given != x.size:
                raise ModelError(f"it claims to give {given} values, but gives {x.size}")
        x = x.reshape(-1)
        results[name] = x, clock
    return results


def _parallel(site: Site, record: Record, x: Tensor) -> tuple[Tensor, Clock]:
    """Networks side by side, each on its own stretch of the input."""
    sizes = [records[0].size("input size") for records in record.parts]
    if sum(sizes) != x.size:
        raise ModelError(f"its networks take {sum(sizes)} values, but it is given {x.size}")
    ends = {}
    for number, (records, size) in enumerate(zip(record.parts, sizes, strict=True), 1):
        name = f"{site.name}/{number}"
        *_, ends[name] = _chain(site.time, records, f"{name}/", x[:size], site.clock).values()
        x = x[size:]
    parts, clock = _aligned(site.time, ends)
    return x.builder.concat(list(parts.values())), clock


def _aligned(
    time: Timeline, values: dict[str, tuple[Tensor, Clock]]
) -> tuple[dict[str, Tensor], Clock]:
    latest = max(clock for _, clock in values.values())
    return {name: time.delay(name, *value, latest) for name, value in values.items()}, latest
