"""Cutting a transcript into subtitles that can be read in time, and writing them."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from voxloom.stream.results import Event, Word
from voxloom.stream.texts import printable

COLUMNS, SECONDS = 42, 7.0  # of a line and of a cue, as broadcasters commonly have them
_PAUSE = 1.0  # seconds of silence that a cue never spans
_STOP = re.compile(r"[.?!,;:…。、\uff1f\uff01\uff0c\u060c\u061f\u0964]\W*\Z")
_TITLE = re.compile(r" ?(?:[A-Z]|Mrs?|Ms|Dr|St|Prof|Sra?)\.")
_UNEVEN = 8  # columns by which the longer line may grow, so that the first ends at a stop


class Subtitles:
    """Gives the text of an SRT or a WebVTT file, piece by piece."""

    def __init__(self, vtt: bool) -> None:
        self._vtt, self._count = vtt, 0
        self.heading = "WEBVTT\n\n" if vtt else ""

    def cue(self, start: float, end: float, lines: Sequence[str]) -> str:
        self._count += 1
        text = "\n".join(map(printable, lines))
        if self._vtt:
            text = html.escape(text, quote=False)
        else:  # SRT has no escapes. An invisible word joiner keeps a player from seeing a tag.
            text = text.replace("<", "<\u2060").replace("{", "{\u2060").replace("-->", "--\u2060>")
        return f"{self._count}\n{cue_times(start, end, '.' if self._vtt else ',')}\n{text}\n\n"

    def of(self, transcript: Event) -> str:
        """Give all the cues of a transcript."""
        return "".join(self.cue(*x) for x in cues(transcript.words or (), transcript.text or ""))


def cue_times(start: float, end: float, point: str = ",") -> str:
    """Format a subtitle's line of times. SRT has a comma for the point."""

    def time(seconds: float) -> str:
        whole, part = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{part:03}"

    return f"{time(start)} --> {time(end)}"


def cues(words: Sequence[Word], text: str) -> Iterator[tuple[float, float, list[str]]]:
    """Yield each cue's start, its end, and its one or two lines, spaced as in `text`."""
    words, start = list(spaced(words, text)), 0
    for at in range(1, len(words) + 1):
        if at == len(words) or _gap(words, at) >= _PAUSE:
            yield from _fitted(words[start:at])
            start = at


def spaced(words: Sequence[Word], text: str) -> Iterator[Word]:
    """Put before each word the space that it has in the text. In Chinese there is none."""
    for word in words:
        yield word if text.startswith(word.text) else replace(word, text=f" {word.text}")
        text = text.lstrip().removeprefix(word.text)


def _fitted(words: Sequence[Word]) -> Iterator[tuple[float, float, list[str]]]:
    start, end, count = words[0].start, words[-1].end, len(words)
    if (count == 1 or end - start <= SECONDS) and (lines := _lines([x.text for x in words])):
        yield start, end, lines
        return

    def score(at: int) -> float:
        """A pause or a stop is the best place to cut. Without any, the middle is."""
        return _gap(words, at) + _stops(words[at - 1].text) - abs(at / count - 0.5) / 2

    at = max(range(max(count // 4, 1), count - count // 4), key=score)
    yield from _fitted(words[:at])
    yield from _fitted(words[at:])


def _stops(text: str) -> bool:
    return bool(_STOP.search(text)) and not is_title(text)


def is_title(text: str) -> bool:
    """Whether a word is a title or an initial, whose full stop ends nothing."""
    return bool(_TITLE.fullmatch(text))


def _gap(words: Sequence[Word], at: int) -> float:
    return words[at].start - words[at - 1].end


def _lines(texts: list[str]) -> list[str] | None:
    """Lay words out in one line, or in two of like width. Gives None if they do not fit."""
    from rich.cells import cell_len  # late, as most runs write no subtitles

    def width(lines: list[str]) -> int:
        return max(map(cell_len, lines))

    def line(texts: list[str]) -> str:
        return "".join(texts).lstrip()

    if len(texts) == 1 or width([line(texts)]) <= COLUMNS:
        return [line(texts)]
    if len(texts) > 2 * COLUMNS:
        return None
    pairs = {at: [line(texts[:at]), line(texts[at:])] for at in range(1, len(texts))}
    costs = {
        at: width(pair) - _UNEVEN * _stops(texts[at - 1])
        for at, pair in pairs.items()
        if width(pair) <= COLUMNS
    }
    return pairs[min(costs, key=costs.__getitem__)] if costs else None
