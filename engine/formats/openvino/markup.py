"""XML, read within limits, and its text as numbers."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from voxloom.engine.errors import ModelError

MAX_BYTES = 64 << 20
MAX_ELEMENTS = 1_000_000
MAX_DEPTH = 64

T = TypeVar("T")

_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_REQUIRED: Any = object()


def parse(path: Path) -> Element:
    if path.stat().st_size > MAX_BYTES:
        raise ModelError(f"the file is too large: IR's XML is limited to {MAX_BYTES >> 20} MiB")
    count = depth = 0
    try:
        with path.open("rb") as file:
            for event, element in ElementTree.iterparse(file, ("start", "end"), forbid_dtd=True):
                count += event == "start"
                depth += 1 if event == "start" else -1
                if count > MAX_ELEMENTS or depth > MAX_DEPTH:
                    break
                root: Element = element  # the last to end
    except DefusedXmlException:
        raise ModelError("it declares a DTD or entities, which are refused: IR has none") from None
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # or an unknown encoding
        raise ModelError(f"its XML is cut short or damaged: {error}") from None
    if depth or count > MAX_ELEMENTS:
        raise ModelError(
            f"its XML is past the limit of {MAX_ELEMENTS:,} elements, nested {MAX_DEPTH} deep"
        )
    return root


def integer(text: str) -> int:
    if not _INTEGER.fullmatch(text.strip()):
        raise ValueError
    return int(text)


def number(text: str) -> float:
    if "_" in text or math.isnan(value := float(text)):
        raise ValueError
    return value


def items(text: str) -> list[str]:
    """Split a list into its items. Some writers put a comma after the last."""
    text = text.strip().removesuffix(",")
    return [item.strip() for item in text.split(",")] if text else []


def _flag(text: str) -> bool:
    word = text.strip().lower()
    return word == "true" if word in ("true", "false") else bool(integer(word))


class Attributes(dict[str, str]):
    """An element's attributes. One that is asked for without a default must be there."""

    @classmethod
    def of(cls, element: Element | None) -> "Attributes":
        return cls({} if element is None else element.attrib)

    def text(self, name: str, default: str = _REQUIRED) -> str:
        return self._read(name, default, str, "text")

    def integer(self, name: str, default: int = _REQUIRED) -> int:
        return self._read(name, default, integer, "a whole number")

    def number(self, name: str, default: float = _REQUIRED) -> float:
        return self._read(name, default, number, "a number, with a point before any decimals")

    def flag(self, name: str, default: bool = False) -> bool:
        return self._read(name, default, _flag, "true or false")

    def integers(self, name: str, default: list[int] = _REQUIRED) -> list[int]:
        wanted = "whole numbers with commas between"
        return self._read(name, default, lambda text: [*map(integer, items(text))], wanted)

    def numbers(self, name: str, default: list[float] = _REQUIRED) -> list[float]:
        wanted = "numbers with commas between"
        return self._read(name, default, lambda text: [*map(number, items(text))], wanted)

    def choice(self, name: str, choices: Collection[str], default: str = _REQUIRED) -> str:
        """Read one of these lower-case words, written in any case. Empty stands for the default."""
        word = self.text(name, default).strip().lower() or ("" if default is _REQUIRED else default)
        if word not in choices:
            listed = ", ".join(choices)
            raise ModelError(f"{name}={self[name][:40]!r} is not supported; it may be {listed}")
        return word

    def pick(self, name: str, table: Mapping[str, T], default: str = _REQUIRED) -> T:
        return table[self.choice(name, table, default)]

    def spelling(self, *names: str) -> str:
        """Return the first of an attribute's names that is present, or else the first."""
        return next((name for name in names if name in self), names[0])

    def _read(self, name: str, default: T, convert: Callable[[str], T], wanted: str) -> T:
        if name not in self:
            if default is _REQUIRED:
                raise ModelError(f"its attribute {name!r} is missing")
            return default
        try:
            return convert(self[name])
        except ValueError:
            raise ModelError(f"{name}={self[name][:40]!r} must be {wanted}") from None
