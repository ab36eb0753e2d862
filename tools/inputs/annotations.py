"""Reading a reference, and the formats that have intervals: RTTM, Audacity's labels, TextGrid."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from voxloom.stream.texts import MAX_BYTES, TextError
from voxloom.tools.inputs.ids import token

_RTTM_TYPES = {
    *("SPEAKER", "SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX"),
    *("NON-SPEECH", "FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}
_COMMENT = r";;|#(?![A-Z])"  # #N/A is a spreadsheet's error, and no comment.
# Praat reads only texts, flags and numbers that stand alone. All else is comment.
_PRAAT = re.compile(r'"((?:[^"]|"")*)"|!.*|([-+<0-9]\S*)|\S+')


class Interval(NamedTuple):
    """A line of a reference. One with no label only shows that its recording or tier is known."""

    id: str | None  # of its recording, if the file has ids
    label: str = ""  # a speaker, a kind of sound, or the words that are said
    start: float = 0
    end: float = 0
    channel: str | None = None  # as the file spells it
    tier: str | None = None
    speaker: tuple[str, int] | None = None  # a name, and the channel that a heading gives it


def read_reference(
    path: Path, parse: Callable[[Path, str], Iterable[Interval]], errors: str = "strict"
) -> dict[str | None, list[Interval]]:
    """The intervals of each recording, by its id. Raises TextError."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise TextError(path, f"it is over {MAX_BYTES >> 20} MiB")
    if data.startswith(b"ooBinaryFile"):
        raise TextError(path, "it is binary: in Praat, use Save as text file")
    found: dict[str | None, list[Interval]] = {}
    try:
        text = data.decode(json.detect_encoding(data), errors)  # Praat and Excel save UTF-16.
        text = re.sub(r"\x1b\[[0-9;]*m", "", text)  # A terminal's log keeps its colours.
        for interval in parse(path, re.sub(r"\r\n?", "\n", text)):
            found.setdefault(interval.id and token(interval.id), []).append(interval)
    except UnicodeDecodeError:
        raise TextError(path, "it is not UTF-8 text: save it as UTF-8") from None
    except ValueError as error:
        raise TextError(path, error) from None
    return found or {None: []}


def each_line(
    text: str, parse: Callable[[str], Interval | None], comment: str = ";;|#"
) -> Iterator[Interval]:
    """Parses each line that is no blank or comment. A ValueError is given the line's number."""
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            if line and not re.match(comment, line) and (interval := parse(line)):
                yield interval
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None


def is_textgrid(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".textgrid" or "ooTextFile" in text.lstrip()[:99]


def parse(path: Path, text: str) -> Iterator[Interval]:
    if is_textgrid(path, text):
        return _textgrid(text)
    first = re.search(rf"^[^\S\n]*(?!{_COMMENT})(\S+)", text, re.M)
    is_rttm = path.suffix.lower() == ".rttm" or (first and first[1].upper() in _RTTM_TYPES)
    return each_line(text, _rttm if is_rttm else _label, _COMMENT)


def _rttm(line: str) -> Interval:
    if len(fields := line.split()) < 5 or fields[0].upper() not in _RTTM_TYPES:
        raise ValueError("expected SPEAKER, an id, a channel, a start and a length")
    kind, id, channel, start, length, spelling, _, speaker, *_ = *fields, "", "", ""
    if kind.upper() != "SPEAKER":
        return Interval(id)
    if re.fullmatch(r"[0-9.,]+", spelling):  # Every field has moved along.
        raise ValueError("an id cannot hold a space: write _ for it")
    start_time = _seconds(start)
    return _checked(Interval(id, speaker, start_time, start_time + _seconds(length), channel))


def _label(line: str) -> Interval | None:
    if line.startswith("\\"):  # It gives the frequencies of the label above.
        return None
    if len(fields := line.split(maxsplit=2)) < 2:
        raise ValueError("expected a start, an end and a label, between tabs")
    return _checked(Interval(None, "".join(fields[2:]), _seconds(fields[0]), _seconds(fields[1])))


def _textgrid(text: str) -> Iterator[Interval]:
    """The intervals that have a text, in the long form or the short."""
    words = (match for match in _PRAAT.finditer(text) if match.lastindex)

    def take(quoted: bool) -> str:
        if not (word := next(words, None)):
            raise ValueError("it is cut short, or is no TextGrid")
        if (word.lastindex == 1) != quoted:
            line = text.count("\n", 0, word.start()) + 1
            raise ValueError(f"line {line}: expected a {'text in quotes' if quoted else 'number'}")
        return word[1 if quoted else 2].replace('""', '"').strip()

    def number() -> float:
        return _seconds(take(quoted=False))

    if not take(quoted=True).startswith("ooTextFile") or take(quoted=True) != "TextGrid":
        raise ValueError("it is no TextGrid")
    number(), number()  # These are its start and end, which each tier repeats.
    for _ in range(int(number()) if take(quoted=False) == "<exists>" else 0):
        points, tier = take(quoted=True) != "IntervalTier", take(quoted=True)
        number(), number()
        if not points:
            yield Interval(None, tier=tier)
        for _ in range(int(number())):
            start = number()
            end = start if points else number()
            if (label := take(quoted=True)) and not points:
                yield _checked(Interval(None, label, start, end, tier=tier))
    if next(words, None):
        raise ValueError("it holds more than its sizes say")


def _seconds(word: str) -> float:
    """Some locales write a decimal comma."""
    with suppress(ValueError):
        if math.isfinite(value := float(word.strip('"').replace(",", "."))):
            return value
    raise ValueError(f"expected a number of seconds, but found {word[:40]!r}")


def _checked(interval: Interval) -> Interval:
    if (end := interval.end) < (start := interval.start):
        raise ValueError(f"an interval ends at {end:g}, before its start at {start:g}")
    return interval
