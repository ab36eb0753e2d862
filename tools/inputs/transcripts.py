"""What a file says was said, in the forms that corpora and our own formats have."""

import csv
import html
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from voxloom.stream.corpus.job import Input
from voxloom.tools.inputs import annotations, nemo
from voxloom.tools.inputs.annotations import AnnotationError, Interval
from voxloom.tools.inputs.ids import as_text, token
from voxloom.tools.inputs.lists import seconds

SUFFIXES = {".txt", ".lab", ".trn", ".ctm", ".srt", ".vtt", ".textgrid", ".csv", ".tsv"}
SUFFIXES.update(nemo.SUFFIXES)
NAMES = "text", "transcription"  # as Kaldi and Sphinx call theirs

_ID_COLUMNS = "id", "file_name", "path", "audio_filepath", "wav_filename", "file", "audio"
_TEXT_COLUMNS = "text", "sentence", "transcription", "transcript", "label"
_SPHINX = re.compile(r"(?:<s>)?(.*?)(?:</s>)? ?\((\S+)\)")
_AUDACITY = re.compile(r"[0-9]+[.,][0-9]+\t[0-9]+[.,][0-9]+(\t|$)")
_MARKUP = re.compile(r"</?(?:[biucv]|font|lang|[0-9:.]+)(?:[ .][^<>]*)?>|\{\\[^{}]*\}")

Part = tuple[str | None, float, str]  # a recording's id if the file has ids, a start, a text


class TranscriptReader:
    """It knows the inputs, since only their ids tell a list of transcripts from a single one."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._places = {_place(each): token(each.id) for each in inputs}
        names = [(x.id, x.id.rpartition("/")[2], as_text(Path(x.source).name)) for x in inputs]
        self._keys = {token(name) for own in names for name in own}

    def __call__(self, path: Path) -> dict[str | None, list[Interval]]:
        """As `annotations.read`, but an interval's label is its words."""
        found = defaultdict[str | None, list[Interval]](list)
        try:
            text = annotations.text_of(path, "strict")
            first = text.lstrip()[:99]
            if (
                path.suffix.lower() == ".textgrid"
                or "ooTextFile" in first
                or _AUDACITY.match(first)
            ):
                return annotations.read(path)
            for id, start, words in self._parts(path, re.sub(r"\r\n?", "\n", text)):
                found[id and token(id)].append(Interval(start, start, words))
        except AnnotationError:
            raise
        except UnicodeDecodeError:
            raise AnnotationError(f"{path}: it is not UTF-8 text: save it as UTF-8") from None
        except (ValueError, csv.Error) as error:
            raise AnnotationError(f"{path}: {error}") from None
        return dict(found) or {None: []}

    def _parts(self, path: Path, text: str) -> Iterator[Part]:
        suffix, lines = path.suffix.lower(), text.split("\n")
        if suffix == ".rttm":
            raise ValueError("an RTTM has no words, and this model gives words")
        if suffix in (".srt", ".vtt"):
            return _subtitles(text, escaped=suffix == ".vtt")
        if suffix in (".csv", ".tsv") and (table := self._table(text, suffix)) is not None:
            return iter(table)
        if suffix in nemo.SUFFIXES:
            return _each_line(lines, lambda line: self._record(line, path))
        if suffix == ".ctm":
            return _each_line(lines, _ctm)
        filled = [" ".join(line.split()) for line in lines if line.strip()]
        sphinx = [match[2] for line in filled if (match := _SPHINX.fullmatch(line))]
        if suffix == ".trn" or not self._keys.isdisjoint(sphinx):
            return _each_line(lines, _sphinx, once=True)
        if self._has_ids(path, [line.split()[0] for line in filled]):
            return _each_line(lines, _kaldi, once=True)
        return ((None, 0, line) for line in filled)

    def _has_ids(self, path: Path, firsts: list[str]) -> bool:
        """In `yes.txt`, beside `yes.wav`, "yes" is a word. In `7-1.txt`, "7-1" is an id."""
        if path.name == "text" or path.name.endswith(".trans.txt"):
            return True
        known = self._keys.intersection(firsts)
        if token(as_text(path.stem)) in self._keys:
            return any(not (first.isalpha() or first.isdecimal()) for first in known)
        numbered = len(firsts) > 1 and all(re.search("[0-9]", first) for first in firsts)
        return bool(known) or numbered

    def _record(self, line: str, path: Path) -> Part | None:
        """A line of a NeMo manifest, or an event of ours."""
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise ValueError("expected one JSON object on each line")
        if "audio_filepath" not in fields and fields.get("type", "transcript") != "transcript":
            return (str(fields["id"]), 0, "") if "id" in fields else None
        if not isinstance(text := fields.get("text"), str):
            raise ValueError('expected the words in "text"')
        if "audio_filepath" not in fields:
            return str(fields["id"]) if "id" in fields else None, 0, text
        each = nemo.input_of(fields, path)
        (file, start), places = _place(each), self._places
        # An input that is a whole file has the words of all its spans.
        id = places.get((file, start or 0.0)) or places.get((file, None))
        named = nemo.span_id(each.id, each.span) if each.span and start else each.id
        return id or named, start or 0, text

    def _table(self, text: str, suffix: str) -> list[Part] | None:
        """None if it has no heading, which for tabs leaves an id and its words on each line."""
        heading = text.lstrip().partition("\n")[0]
        delimiter = "\t" if suffix == ".tsv" else max(",;\t", key=heading.count)
        # Common Voice leaves the quotes in its sentences as they are.
        quote = None if suffix == ".tsv" else '"'
        reader = csv.reader(io.StringIO(text.lstrip()), delimiter=delimiter, quotechar=quote)
        names = [name.strip().lower() for name in next(reader, [])]
        ids = [names.index(name) for name in _ID_COLUMNS if name in names]
        texts = [names.index(name) for name in _TEXT_COLUMNS if name in names]
        if not (ids and texts):
            if suffix == ".tsv":
                return None
            raise ValueError("its first line must name the columns, such as file_name,text")
        parts: list[Part] = []
        for row in filter(lambda row: "".join(row).strip(), reader):
            if len(row) <= max(ids[0], texts[0]) or "".join(row[len(names) :]).strip():
                raise ValueError(f"line {reader.line_num}: expected {len(names)} columns")
            ours = "type" in names and names[texts[0]] == "label"
            cells = [cell.strip().removeprefix("'" * ours) for cell in row]
            spoken = not ours or cells[names.index("type")] == "transcript"
            parts.append((self._id_of(cells[ids[0]]), 0, cells[texts[0]] * spoken))
        return parts

    def _id_of(self, cell: str) -> str:
        """A cell may hold an id or a path."""
        stem = os.path.splitext(cell)[0]  # noqa: PTH122
        spellings = cell, stem, stem.rpartition("/")[2]
        return next((each for each in spellings if token(each) in self._keys), cell)


def _place(each: Input) -> tuple[str, float | None]:
    return os.path.realpath(each.source), each.span.start if each.span else None


def _each_line(
    lines: list[str], parse: Callable[[str], Part | None], once: bool = False
) -> Iterator[Part]:
    seen = set()
    for number, line in enumerate(map(str.strip, lines), 1):
        try:
            if line and not line.startswith((";;", "#")) and (part := parse(line)):
                if once and part[0] in seen:
                    raise ValueError(f"the id {part[0]!r} is given again")
                seen.add(part[0])
                yield part
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None


def _kaldi(line: str) -> Part:
    id, *words = line.split()
    return id, 0, " ".join(words)


def _sphinx(line: str) -> Part:
    if not (match := _SPHINX.fullmatch(" ".join(line.split()))):
        raise ValueError("expected the words, and then an id in parentheses")
    return match[2], 0, match[1]


def _ctm(line: str) -> Part:
    if len(fields := line.split()) < 5:
        raise ValueError("expected an id, a channel, a start, a length and a word")
    return fields[0], seconds(fields[2].replace(",", "."), "start"), fields[4]


def _subtitles(text: str, escaped: bool) -> Iterator[Part]:
    cues = re.findall(r"^[ \t]*[0-9:.,]+[ \t]*-->.*((?:\n.*\S.*)*)", text, re.M)
    if not cues and text.strip().removeprefix("WEBVTT"):
        raise ValueError("it has no cue with a line of times")
    for cue in cues:
        words = _MARKUP.sub("", cue).replace("\u2060", "")
        yield None, 0, html.unescape(words) if escaped else words
