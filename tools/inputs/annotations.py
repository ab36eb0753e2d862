"""Where a file says that there is speech: RTTM, Audacity's labels, or Praat's TextGrid."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 1 << 28

_RTTM_TYPES = {
    *("SPEAKER", "SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX"),
    *("NON-SPEECH", "FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}
# Praat reads only texts, flags and numbers that stand alone. All else is comment.
_PRAAT = re.compile(r'"((?:[^"]|"")*)"|!.*|([-+<0-9]\S*)|\S+')


class AnnotationError(ValueError):
    """The message names the file and the cause."""


class Interval(NamedTuple):
    start: float
    end: float
    label: str
    tier: str | None = None
    channel: str | None = None  # as the file spells it


def text_of(path: Path, errors: str) -> str:
    """Raises ValueError."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
    if data.startswith(b"ooBinaryFile"):
        raise ValueError("it is binary: in Praat, use Save as text file")
    return data.decode(json.detect_encoding(data), errors)  # Praat saves UTF-16


def read(path: Path) -> dict[str | None, list[Interval]]:
    """The intervals of each recording. Only RTTM names them: any other is under None."""
    try:
        text = text_of(path, "backslashreplace")
        if path.suffix.lower() == ".textgrid" or "ooTextFile" in text[:99]:
            return {None: list(_textgrid(text))}
        lines = [
            (number, line)
            for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1)
            if line
            and not re.match(r";;|#(?![A-Z])", line)  # #N/A is a spreadsheet's, and no comment
        ]
        first = lines[0][1].split()[0].upper() if lines else ""
        parse = _rttm if path.suffix.lower() == ".rttm" or first in _RTTM_TYPES else _label
        found: dict[str | None, list[Interval]] = {}
        for number, line in lines:
            try:
                id, intervals = parse(line)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
            found.setdefault(id, []).extend(intervals)
        return found or {None: []}
    except ValueError as error:
        raise AnnotationError(f"{path}: {error}") from None


def _rttm(line: str) -> tuple[str | None, list[Interval]]:
    kind, *fields = line.split()
    if kind.upper() not in _RTTM_TYPES or len(fields) < 4:
        raise ValueError("expected SPEAKER, an id, a channel, a start and a length")
    if kind.upper() != "SPEAKER":
        return fields[0], []
    if re.fullmatch(r"[0-9.,]+", "".join(fields[4:5])):  # so every field has moved along
        raise ValueError("an id cannot hold a space: write _ for it")
    start = _seconds(fields[2])
    interval = _interval(start, start + _seconds(fields[3]), "".join(fields[6:7]))
    return fields[0], [interval._replace(channel=fields[1])]


def _label(line: str) -> tuple[str | None, list[Interval]]:
    if line.startswith("\\"):  # the frequencies of the label above
        return None, []
    if len(fields := line.split(maxsplit=2)) < 2:
        raise ValueError("expected a start, an end and a label, between tabs")
    return None, [_interval(_seconds(fields[0]), _seconds(fields[1]), "".join(fields[2:]))]


def _textgrid(text: str) -> Iterator[Interval]:
    """The intervals that have a text, in the long form or the short."""
    words = (match for match in _PRAAT.finditer(text) if match.lastindex)

    def take(quoted: bool) -> str:
        if not (word := next(words, None)):
            raise ValueError("it is cut short, or is no TextGrid")
        if (word.lastindex == 1) != quoted:
            line = text.count("\n", 0, word.start()) + 1
            raise ValueError(f"line {line}: expected a {'text in quotes' if quoted else 'number'}")
        return word[2 - quoted].replace('""', '"').strip()

    def number() -> float:
        return _seconds(take(quoted=False))

    if not take(quoted=True).startswith("ooTextFile") or take(quoted=True) != "TextGrid":
        raise ValueError("it is no TextGrid")
    number(), number()
    for _ in range(int(number()) if take(quoted=False) == "<exists>" else 0):
        points, tier = take(quoted=True) != "IntervalTier", take(quoted=True)
        number(), number()
        if not points:
            yield Interval(0, 0, "", tier)  # so that a tier with no speech is known too
        for _ in range(int(number())):
            start = number()
            end = start if points else number()
            if (label := take(quoted=True)) and not points:
                yield _interval(start, end, label, tier)
    if next(words, None):
        raise ValueError("it holds more than its sizes say")


def _seconds(word: str) -> float:
    try:
        if math.isfinite(
            value := float(word.strip('"').replace(",", "."))
        ):  # as some locales write it
            return value
    except ValueError:
        pass
    raise ValueError(f"expected a number of seconds, but found {word[:40]!r}")


def _interval(start: float, end: float, label: str, tier: str | None = None) -> Interval:
    if end < start:
        raise ValueError(f"an interval ends at {end:g}, before its start at {start:g}")
    return Interval(start, end, label, tier)
