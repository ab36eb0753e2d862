"""What a file says was said, in the forms that corpora and our own formats have."""

import html
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from voxloom.stream.corpus.job import Input
from voxloom.tools.inputs import annotations, dialogues, nemo, tables
from voxloom.tools.inputs.annotations import Interval, each_line
from voxloom.tools.inputs.ids import as_text, token
from voxloom.tools.inputs.lists import seconds

SUFFIXES = {".txt", ".lab", ".trn", ".ctm", ".srt", ".vtt", ".textgrid", ".csv", ".tsv"}
SUFFIXES.update(nemo.SUFFIXES, [".dialogue"])
NAMES = "text", "transcription"  # as Kaldi and Sphinx call theirs

_SPHINX = re.compile(r"(?:<s>)?(.*?)(?:</s>)? ?\((\S+)\)")
_AUDACITY = re.compile(r"[0-9]+[.,][0-9]+\t[0-9]+[.,][0-9]+(\t|$)")
_MARKUP = re.compile(r"</?(?:[biucv]|font|lang|[0-9:.]+)(?:[ .][^<>]*)?>|\{\\[^{}]*\}")


class TranscriptParser:
    """It knows the inputs, since only their ids tell a list of transcripts from a single one."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._places = {_place(each): token(each.id) for each in inputs}
        names = [(x.id, x.id.rpartition("/")[2], as_text(Path(x.source).name)) for x in inputs]
        self._keys = {token(name) for own in names for name in own}

    def __call__(self, path: Path, text: str) -> Iterator[Interval]:
        suffix = path.suffix.lower()
        if annotations.is_textgrid(path, text) or _AUDACITY.match(text.lstrip()):
            return annotations.parse(path, text)
        if suffix == ".rttm":
            raise ValueError("an RTTM has no words, and this model gives words")
        if suffix in (".srt", ".vtt"):
            return _subtitles(text, escaped=suffix == ".vtt")
        if suffix in nemo.SUFFIXES:
            return each_line(text, lambda line: self._record(line, path))
        if dialogues.is_dialogue(text):
            return dialogues.parse(text)
        if suffix == ".ctm":
            return each_line(text, _ctm)
        # Common Voice leaves the quotes in its sentences as they are.
        if (rows := tables.read(text, quoted=suffix != ".tsv")) is not None:
            return (row._replace(id=self._id_of(row.id or "")) for row in rows)
        if suffix == ".csv":
            raise ValueError("a line above its rows must name the columns, such as file_name,text")
        filled = [" ".join(line.split()) for line in text.split("\n") if line.strip()]
        sphinx = [match[2] for line in filled if (match := _SPHINX.fullmatch(line))]
        if suffix == ".trn" or not self._keys.isdisjoint(sphinx):
            return _each_id(text, _sphinx)
        if self._has_ids(path, [line.split()[0] for line in filled]):
            return _each_id(text, _kaldi)
        return (Interval(None, line) for line in filled)

    def _has_ids(self, path: Path, firsts: list[str]) -> bool:
        """In `yes.txt`, beside `yes.wav`, "yes" is a word. In `7-1.txt`, "7-1" is an id."""
        if path.name == "text" or path.name.endswith(".trans.txt"):
            return True
        known = self._keys.intersection(firsts)
        if token(as_text(path.stem)) in self._keys:
            return any(not (first.isalpha() or first.isdecimal()) for first in known)
        numbered = len(firsts) > 1 and all(re.search("[0-9]", first) for first in firsts)
        numbered &= not re.match(r"[\[(]?[0-9]+:[0-9]{2}", "".join(firsts[:1]))  # a turn's time
        return bool(known) or numbered

    def _record(self, line: str, path: Path) -> Interval | None:
        """A line of a NeMo manifest, or an event of ours."""
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise ValueError("expected one JSON object on each line")
        if "audio_filepath" not in fields and fields.get("type", "transcript") != "transcript":
            return Interval(str(fields["id"])) if "id" in fields else None
        if not isinstance(text := fields.get("text"), str):
            raise ValueError('expected the words in "text"')
        if "audio_filepath" not in fields:
            return Interval(str(fields["id"]) if "id" in fields else None, text)
        each = nemo.input_of(fields, path)
        (file, start), places = _place(each), self._places
        # An input that is a whole file has the words of all its spans.
        id = places.get((file, start or 0.0)) or places.get((file, None))
        named = nemo.span_id(each.id, each.span) if each.span and start else each.id
        return Interval(id or named, text, start or 0)

    def _id_of(self, cell: str) -> str:
        """A cell may hold an id or a path."""
        stem = os.path.splitext(cell.replace("\\", "/"))[0]  # noqa: PTH122
        spellings = cell, stem, stem.rpartition("/")[2]
        return next((each for each in spellings if token(each) in self._keys), cell)


def _place(each: Input) -> tuple[str, float | None]:
    return os.path.realpath(each.source), each.span.start if each.span else None


def _each_id(text: str, parse: Callable[[str], Interval]) -> Iterator[Interval]:
    """Parses a list that has one line for each recording."""
    seen = set()

    def once(line: str) -> Interval:
        if (interval := parse(line)).id in seen:
            raise ValueError(f"the id {interval.id!r} is given again")
        seen.add(interval.id)
        return interval

    return each_line(text, once)


def _kaldi(line: str) -> Interval:
    id, *words = line.split()
    return Interval(id, " ".join(words))


def _sphinx(line: str) -> Interval:
    if not (match := _SPHINX.fullmatch(" ".join(line.split()))):
        raise ValueError("expected the words, and then an id in parentheses")
    return Interval(match[2], match[1])


def _ctm(line: str) -> Interval:
    if len(fields := line.split()) < 5:
        raise ValueError("expected an id, a channel, a start, a length and a word")
    id, channel, start, _, word = fields[:5]
    return Interval(id, word, seconds(start.replace(",", "."), "start"), channel=channel)


def _subtitles(text: str, escaped: bool) -> Iterator[Interval]:
    cues = re.findall(r"^[ \t]*[0-9:.,]+[ \t]*-->.*((?:\n.*\S.*)*)", text, re.M)
    if not cues and text.strip().removeprefix("WEBVTT"):
        raise ValueError("it has no cue with a line of times")
    for cue in cues:
        words = _MARKUP.sub("", cue).replace("\u2060", "")
        yield Interval(None, html.unescape(words) if escaped else words)
