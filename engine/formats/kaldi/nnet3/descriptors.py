"""Descriptors: the expressions that say what a node reads, such as `Append(Offset(a, -1), b)`.

As Kaldi does, we move Append outwards and Offset and Scale inwards. What remains is a list of
parts, each a small tree of sums and failovers.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.kaldi.reader import shown
from voxloom.engine.formats.kaldi.record import MAX_OFFSET, MAX_SIZE

MAX_DEPTH = 32
MAX_TOKENS = 10_000
_TOKEN = re.compile(r"[(),]|[^\s(),]+")


@dataclass(frozen=True)
class Read:
    """`scale` times columns `start` to `start + size` of a node, `offset` frames from now."""

    node: str
    size: int
    start: int = 0
    offset: int = 0
    scale: float = 1
    pinned: str = ""  # the function that replaces its time, if any


@dataclass(frozen=True)
class Const:
    value: float
    size: int


@dataclass(frozen=True)
class Pair:
    first: "Descriptor"
    second: "Descriptor"

    def __post_init__(self) -> None:
        if self.first.size != self.second.size:
            raise ModelError(f"it combines {self.first.size} values with {self.second.size}")

    @property
    def size(self) -> int:
        return self.second.size


class Sum(Pair):
    pass


class Failover(Pair):
    """The first where Kaldi can compute it, and otherwise the second."""


Descriptor = Read | Const | Pair


def if_defined(part: Descriptor) -> Descriptor:
    return Failover(part, Const(0, part.size))


def shifted(part: Descriptor, frames: int) -> Descriptor:
    return _change(part, lambda x: x if x.pinned else replace(x, offset=x.offset + frames))


def walk(part: Descriptor) -> Iterator[Descriptor]:
    yield part
    if isinstance(part, Pair):
        yield from walk(part.first)
        yield from walk(part.second)


def tokens(text: str) -> list[str]:
    found = _TOKEN.findall(text)
    if len(found) > MAX_TOKENS:
        raise ModelError(f"its input has more than {MAX_TOKENS:,} terms")
    return found


def parse(text: str, read_of: Callable[[str], Read]) -> list[Descriptor]:
    """The parts of a descriptor. `read_of` gives the read of a whole node, from its name."""
    parser = _Parser(tokens(text)[::-1], read_of)
    parts = parser.parts(0)
    if parser.rest:
        raise ModelError(f"its input has a stray {shown(parser.rest[-1])}")
    return parts


@dataclass
class _Parser:
    rest: list[str]  # last first
    read_of: Callable[[str], Read]

    def parts(self, depth: int) -> list[Descriptor]:
        if depth > MAX_DEPTH:
            raise ModelError(f"its input is nested more than {MAX_DEPTH} deep")
        name = self._next()
        if self.rest[-1:] != ["("]:
            return [self.read_of(name)]
        self._expect("(")
        parts = self._call(name, depth + 1)
        self._expect(")")
        return parts

    def _call(self, function: str, depth: int) -> list[Descriptor]:
        match function:
            case "Append":
                return [part for parts in self._list(depth) for part in parts]
            case "Sum" | "Failover":
                lists = self._list(depth)
                if len(set(map(len, lists))) > 1 or not 2 <= len(lists) <= MAX_DEPTH:
                    raise ModelError(f"{function} needs 2 to {MAX_DEPTH} inputs of one layout")
                pair = Sum if function == "Sum" else Failover
                return [reduce(pair, parts) for parts in zip(*lists, strict=True)]
            case "IfDefined":
                return [if_defined(part) for part in self.parts(depth)]
            case "Const":
                return [Const(self._real(), self._whole(1, MAX_SIZE))]
            case "Scale":
                scale = self._real()
                self._expect(",")
                return [_scaled(part, scale) for part in self.parts(depth)]
            case "Offset":
                parts, frames = self.parts(depth), self._whole(-MAX_OFFSET, MAX_OFFSET)
                if self.rest[-1:] == [","]:
                    self._whole(0, 0)  # the index x, which speech does not use
                return [shifted(part, frames) for part in parts]
            case "Round":
                parts, period = self.parts(depth), self._whole(1, MAX_SIZE)
                return parts if period == 1 else _pinned(parts, function)
            case "ReplaceIndex":
                parts = self.parts(depth)
                self._expect(",")
                index, _ = self._next(), self._whole(0, 0)
                return parts if index == "x" else _pinned(parts, function)
        raise ModelError(f"unsupported descriptor: {shown(function)}")

    def _list(self, depth: int) -> list[list[Descriptor]]:
        lists = [self.parts(depth)]
        while self.rest[-1:] == [","]:
            self._expect(",")
            lists.append(self.parts(depth))
        return lists

    def _real(self) -> float:
        word = self._next()
        try:
            if abs(value := float(word)) < 1e38:
                return value
        except ValueError:
            pass
        raise ModelError(f"its input has {shown(word)} where a number belongs")

    def _whole(self, least: int, most: int) -> int:
        """Read a comma, and then a whole number."""
        self._expect(",")
        value = self._real()
        if not (value.is_integer() and least <= value <= most):
            raise ModelError(f"its input has {value:g} where {least:,} to {most:,} is supported")
        return int(value)

    def _expect(self, expected: str) -> None:
        if (word := self._next()) != expected:
            raise ModelError(f"its input has {shown(word)} where {expected!r} belongs")

    def _next(self) -> str:
        if not self.rest:
            raise ModelError("its input is cut short")
        return self.rest.pop()


def _change(part: Descriptor, read: Callable[[Read], Read], scale: float = 1) -> Descriptor:
    """The part with each read changed, and each constant times `scale`."""
    if isinstance(part, Pair):
        return type(part)(_change(part.first, read, scale), _change(part.second, read, scale))
    return read(part) if isinstance(part, Read) else Const(part.value * scale, part.size)


def _scaled(part: Descriptor, scale: float) -> Descriptor:
    return _change(part, lambda x: replace(x, scale=x.scale * scale), scale)


def _pinned(parts: list[Descriptor], function: str) -> list[Descriptor]:
    return [_change(part, lambda x: replace(x, offset=0, pinned=function)) for part in parts]
