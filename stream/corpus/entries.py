"""What scoring an input gives: `Begin` unless it cannot be opened, what is found, `End`."""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.results import Event

_SIZES = struct.Struct("<IQ")  # of an entry's JSON, and of the scores that follow it


@dataclass(frozen=True)
class Begin:
    name: str
    rate: int
    streams: int


@dataclass(frozen=True)
class Update:
    """A stream's new events and scores."""

    stream: int
    events: list[Event]
    scores: Array | None
    others: dict[str, Array] = field(default_factory=dict)  # earlier stages' scores
    watermark: float | None = None  # of live channels: no later event starts before it


@dataclass(frozen=True)
class Clip:
    """A segment that has been written to a file."""

    stream: int
    path: str
    start: float
    end: float
    label: str | None
    text: str | None = None


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class End:
    seconds: float
    error: str | None = None
    checksum: int | None = None  # of the audio that a command wrote, which has no stamp


Entry = Begin | Update | Clip | Notice | End

_KINDS = {"begin": Begin, "piece": Update, "clip": Clip, "notice": Notice, "end": End}  # as stored
_TAGS = {kind: tag for tag, kind in _KINDS.items()}


def write(file: IO[bytes], entry: Entry) -> None:
    """Append an entry. The standard `json` keeps floats exact, and a file name's stray bytes."""
    fields, scores = vars(entry), b""
    if isinstance(entry, Update):
        fields = {"stream": entry.stream, "events": [event.as_dict() for event in entry.events]}
        if entry.scores is not None:
            fields["shape"] = entry.scores.shape
            scores = entry.scores.astype("<f4", copy=False).tobytes()
        if entry.others:
            fields["others"] = {name: rows.tolist() for name, rows in entry.others.items()}
    text = json.dumps([_TAGS[type(entry)], fields]).encode()
    file.write(_SIZES.pack(len(text), len(scores)) + text + scores)


def read(file: IO[bytes]) -> Iterator[Entry]:
    """Read one input's entries, up to its end."""
    kind = None
    while kind is not End:
        text, size = _SIZES.unpack(file.read(_SIZES.size))
        tag, fields = json.loads(file.read(text))
        if (kind := _KINDS[tag]) is Update:
            values, shape = np.frombuffer(file.read(size), "<f4"), fields.get("shape")
            events = msgspec.convert(fields["events"], list[Event])
            others = {name: np.array(x, np.float32) for name, x in fields.get("others", {}).items()}
            yield Update(fields["stream"], events, values.reshape(shape) if shape else None, others)
        else:
            yield kind(**fields)
