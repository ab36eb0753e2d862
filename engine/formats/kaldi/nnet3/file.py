"""An nnet3 file: lines that describe the nodes, and then the components."""

import re
from typing import NamedTuple

from voxloom.engine.errors import blame
from voxloom.engine.formats.kaldi.nnet3.components import COMPOSITE, is_known
from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader, shown
from voxloom.engine.formats.kaldi.record import MAX_COMPONENTS, Record

_KEYS = {
    "input-node": {"dim"},
    "component-node": {"component", "input"},
    "dim-range-node": {"input-node", "dim-offset", "dim"},
    "output-node": {"input"},
}
_KEY = re.compile(r"\s([\w-]+)=")
_LISTS = {"<TimeOffsets>": 1, "<RequiredTimeOffsets>": 1, "<ColumnMap>": 1, "<Sizes>": 1}


class ConfigLine(NamedTuple):
    kind: str
    values: dict[str, str]


class File(NamedTuple):
    lines: dict[str, ConfigLine]  # by the node's name
    records: dict[str, Record]  # by the component's name; empty for a kind that is unknown


def parse(reader: TokenReader) -> File:
    """Read from after `<Nnet3>`."""
    file = File({}, {})
    while reader.next_byte() != b"<":
        kind, *pairs = _KEY.split(reader.line().partition("#")[0])
        if not (kind := kind.strip()):
            continue
        values = {key: value.strip() for key, value in zip(pairs[::2], pairs[1::2], strict=True)}
        if kind not in _KEYS:
            raise KaldiError(f"expected a node, but found {shown(kind)}")
        if missing := {"name", *_KEYS[kind]} - values.keys():
            raise KaldiError(f"{kind} {shown(values.get('name', ''))} has no {min(missing)}=")
        _check_new(values["name"], file.lines, "node")
        file.lines[values["name"]] = ConfigLine(kind, values)

    reader.expect("<NumComponents>")
    for _ in range(reader.count()):
        reader.expect("<ComponentName>")
        _check_new(name := reader.word(), file.records, "component")
        with blame(f"component {shown(name)}"):
            file.records[name] = _record(reader, reader.word(), nested=False)
    reader.expect("</Nnet3>")
    return file


def _check_new(name: str, known: dict[str, ConfigLine] | dict[str, Record], what: str) -> None:
    if name in known:
        raise KaldiError(f"there are two {what}s named {shown(name)}")
    if len(known) >= MAX_COMPONENTS:
        raise KaldiError(f"it has more than {MAX_COMPONENTS:,} {what}s")


def _record(reader: TokenReader, tag: str, nested: bool) -> Record:
    if not re.fullmatch(r"<\w+>", tag, re.ASCII):
        raise KaldiError(f"expected its type, but found {shown(tag)}")
    record, end = Record(tag[1:-1]), f"</{tag[1:]}"
    composite = record.kind == COMPOSITE
    if composite and nested:
        raise KaldiError(f"{tag} lies inside another")
    if not is_known(record.kind):
        if not reader.skip_past(end):
            raise KaldiError(f"{end} is missing")
        return record
    # Elsewhere, <Offsets> are real numbers.
    lists = _LISTS | {"<Offsets>": 2} if "Convolution" in record.kind else _LISTS
    ends = [end] if composite else [end, tag]  # early releases left the slash out of some
    while (tag := reader.word()) not in ends:
        if composite and tag.endswith("Component>") and len(record.parts) < MAX_COMPONENTS:
            record.parts.append([_record(reader, tag, nested=True)])
        elif tag in ("<ComponentName>", "</Nnet3>") or not (tag[0] == "<" and tag[-1] == ">"):
            raise KaldiError(f"expected a tag or {end}, but found {shown(tag)}")
        else:
            record.read_field(reader, tag, lists)
    return record
