"""Events on standard output or in a file, in the formats that people and other programs read."""

import csv
import io
import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import BinaryIO

import click

from voxloom.stream import Event, Word
from voxloom.stream.corpus.job import segment_name
from voxloom.stream.corpus.listing import EventFilter
from voxloom.stream.subtitles import Subtitles, cues
from voxloom.stream.texts import printable
from voxloom.tools.inputs.ids import token
from voxloom.tools.output.terminal import echo


class Printer:
    """Prints the events of one source after another. This one prints nothing."""

    single_source = False  # whether a file can hold only one source
    one_at_a_time = False  # whether a source must end before the next begins
    needs_words = False  # whether it has no use for a model that only finds speech
    heading = ""  # a line that comes before the first source

    def __init__(
        self,
        subject: str | None,
        several: bool,
        file: BinaryIO | None = None,
        stages: Mapping[str, str | None] | None = None,
        speakers: Sequence[str] = (),
    ) -> None:
        self._file = file  # None is standard output
        self.subject, self._filter = subject, EventFilter(subject, stages or {})
        self.several = several  # whether there is more than one stream
        self._speakers = speakers  # the names of the channels, if any were given
        self._channels: dict[str, int] = {}  # by id, counted from 0
        self.check(subject)
        if self.heading:
            self._write(self.heading)

    @classmethod
    def check(cls, subject: str | None) -> None:
        if cls.needs_words and subject in (None, "speech"):
            raise click.UsageError("this format is for words: give a --model like sherpa:FOLDER")

    def begin(self, title: str, ids: Sequence[str]) -> None:
        """A source is open, with these streams."""
        if len(ids) > 1:
            self._channels |= {id: channel for channel, id in enumerate(ids)}

    def parts(self, event: Event) -> Iterable[Event]:
        """Split an event into those that each have a line and a start of their own."""
        return [event]

    def event(self, id: str, event: Event) -> None:
        pass

    def end(self, seconds: float, whole: bool) -> None:
        """The source has ended after so long, or has failed."""

    def _words(self, event: Event) -> Sequence[Word]:
        """Where a model recognises words, only they count. Any other model's labels serve."""
        if not self._filter.is_result(event):
            return ()
        return [Word(_label(event), *_span(event))] if event.words is None else event.words

    def _is_shown(self, event: Event) -> bool:
        """Transcripts show where the speech is, so they stand for its segments."""
        return self.subject != "words" or bool(event.words or event.label)

    def _stream(self, id: str) -> str:
        """The fields of RTTM and CTM that name a stream. They count channels from 1."""
        return f"{token(id)} {self._channels.get(id, 0) + 1}"

    def _write(self, line: str) -> None:
        """Print for a program, in UTF-8 whatever the locale."""
        data = line.encode("utf-8", "backslashreplace")
        if self._file:
            self._file.write(data + b"\n")
        else:
            echo(data)

    def _show(self, line: str = "", **style: bool) -> None:
        """Print for a person, in the terminal's own encoding, with escapes for what that lacks."""
        if self._file:
            self._write(line)
        else:
            encoding = sys.stdout.encoding
            echo(line.encode(encoding, "backslashreplace").decode(encoding), False, **style)


def _span(event: Event) -> tuple[float, float]:
    return event.start, event.start if event.end is None else event.end


def _label(event: Event) -> str:
    return event.text or event.label or event.type


def or_null(value: object) -> object:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Jsonl(Printer):
    def event(self, id: str, event: Event) -> None:
        fields = {name: or_null(value) for name, value in event.as_dict().items()}
        readable = bool(event.text) and f"{id}{event.text}".isprintable()  # in any script
        self._write(json.dumps({"id": id, **fields}, ensure_ascii=not readable))


class Csv(Printer):
    heading = "id,type,start,end,label,score"

    def event(self, id: str, event: Event) -> None:
        cells = id, event.type, event.start, event.end, event.text or event.label, event.score
        line = io.StringIO()
        csv.writer(line).writerow(_as_text(c) if isinstance(c, str) else c for c in cells)
        self._write(line.getvalue().removesuffix("\r\n"))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from taking a cell for a formula. Dropping one leading ' undoes it."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@", "'")) else cell


class Rttm(Printer):
    def event(self, id: str, event: Event) -> None:
        start, end = (round(time, 3) for time in _span(event))
        score = "<NA>" if event.score is None else f"{event.score:.3f}"
        times = f"{start:.3f} {end - start:.3f}"
        name = token(event.label or event.type)
        if self._filter.is_turn(event):
            self._write(f"SPEAKER {self._stream(id)} {times} <NA> <NA> {name} {score} <NA>")
        elif event.label and event.end is not None:  # It is no second speaker.
            kind = "lex" if event.type == "keyword" else "other"
            self._write(f"LEXEME {self._stream(id)} {times} {name} {kind} <NA> {score} <NA>")


class Audacity(Printer):
    def event(self, id: str, event: Event) -> None:
        start, end = _span(event)
        label = f"{id}: {_label(event)}" if self.several else _label(event)
        if self._is_shown(event):
            self._write(f"{start:.6f}\t{end:.6f}\t{printable(label)}")


class Segments(Printer):
    def event(self, id: str, event: Event) -> None:
        start, end = _span(event)
        if self._filter.is_result(event):
            self._write(f"{segment_name(token(id), start, end)} {token(id)} {start:.3f} {end:.3f}")


class Ctm(Printer):
    needs_words = True

    def parts(self, event: Event) -> Iterable[Event]:
        return [replace(event, start=x.start, end=x.end, words=(x,)) for x in self._words(event)]

    def event(self, id: str, event: Event) -> None:
        for word in self._words(event):
            start, end = round(word.start, 3), round(word.end, 3)
            # Persian and Indic scripts spell words with these two joiners.
            text = "".join(c if c in "\u200c\u200d" else token(c) for c in word.text)
            sure = "" if word.confidence is None else f" {word.confidence:.3f}"
            self._write(f"{self._stream(id)} {start:.3f} {end - start:.3f} {text}{sure}")


class Text(Printer):
    """Prints a line for each utterance, or for each of several streams, as in Kaldi's `text`."""

    one_at_a_time = needs_words = True

    def begin(self, title: str, ids: Sequence[str]) -> None:
        self._held = {id: [token(id)] for id in ids if self.several}

    def event(self, id: str, event: Event) -> None:
        if self._words(event):
            text = printable(_label(event))
            if self.several:
                self._held[id].append(text)
            else:
                self._write(text)

    def end(self, seconds: float, whole: bool) -> None:
        for parts in self._held.values():
            self._write(" ".join(parts))


class Srt(Printer):
    """Cues must be in order of time, so those of several channels wait for the end."""

    single_source = True
    _is_vtt = False

    def begin(self, title: str, ids: Sequence[str]) -> None:
        self._prefixes = {id: f"channel {n}: " * (len(ids) > 1) for n, id in enumerate(ids)}
        self._held = list[tuple[float, float, list[str]]]()
        self._subtitles = Subtitles(self._is_vtt)
        if self._subtitles.heading:
            self._write(self._subtitles.heading.removesuffix("\n"))

    def event(self, id: str, event: Event) -> None:
        for start, end, (first, *rest) in cues(self._words(event), _label(event)):
            self._held.append((start, end, [self._prefixes[id] + first, *rest]))
            if len(self._prefixes) == 1:
                self._cue(*self._held.pop())

    def end(self, seconds: float, whole: bool) -> None:
        for cue in sorted(self._held):
            self._cue(*cue)

    def _cue(self, start: float, end: float, lines: list[str]) -> None:
        self._write(self._subtitles.cue(start, end, lines).removesuffix("\n"))


class Vtt(Srt):
    _is_vtt = True


class TextGrid(Printer):
    """Praat's long form: a tier for each stream and for its words, and more where they overlap."""

    single_source = True

    def begin(self, title: str, ids: Sequence[str]) -> None:
        self._tiers = {id: [list[tuple[float, float, str]]()] for id in ids}

    def event(self, id: str, event: Event) -> None:
        apart = self.subject == "words" and event.words is None  # from the transcripts
        if event.text != "":
            self._place(f"{id} {event.type}" if apart else id, *_span(event), _label(event))
        for word in event.words or ():
            self._place(f"{id} words", word.start, word.end, word.text)

    def _place(self, name: str, start: float, end: float, text: str) -> None:
        tiers = self._tiers.setdefault(name, [[]])
        if all(tier and tier[-1][1] > start for tier in tiers):
            tiers.append([])
        free = next(tier for tier in tiers if not tier or tier[-1][1] <= start)
        free.append((start, end, text))

    def end(self, seconds: float, whole: bool) -> None:
        named = [
            (id + f" {number}" * (number > 1), tier)
            for id, tiers in self._tiers.items()
            for number, tier in enumerate(tiers, 1)
        ]
        last = max([seconds, *(tier[-1][1] for _, tier in named if tier)])
        self._write('File type = "ooTextFile"\nObject class = "TextGrid"\n')
        self._fields(0, xmin=0, xmax=last)
        self._write(f"tiers? <exists>\nsize = {len(named)}\nitem []:")
        for number, (name, tier) in enumerate(named, 1):
            # A tier has no holes, so an interval with no text goes around each event.
            edges = [0, *(time for *times, _ in tier for time in times), last]
            texts = ["", *(text for *_, label in tier for text in (label, ""))]
            filled = [
                each for each in zip(edges, edges[1:], texts, strict=False) if each[1] > each[0]
            ]
            self._write(f"    item [{number}]:")
            self._fields(2, **{"class": "IntervalTier"}, name=name, xmin=0, xmax=last)
            self._write(f"        intervals: size = {len(filled)}")
            for count, (start, end, text) in enumerate(filled, 1):
                self._write(f"        intervals [{count}]:")
                self._fields(3, xmin=start, xmax=end, text=text)

    def _fields(self, depth: int, **fields: str | float) -> None:
        for name, value in fields.items():
            if isinstance(value, str):
                text = '"{}"'.format(printable(value).replace('"', '""'))
            else:  # some readers take no exponent
                text = f"{value:.9f}".rstrip("0").rstrip(".")
            self._write(f"{'    ' * depth}{name} = {text}")


class Table(Printer):
    """A heading, rows and a summary for each source. Rows are printed as they are found."""

    one_at_a_time, _started = True, False

    def begin(self, title: str, ids: Sequence[str]) -> None:
        if self._started:
            self._show()
        self._started = True
        self._channels = {id: channel for channel, id in enumerate(ids)}
        self._counts = Counter[str]()
        self._spoken = defaultdict[str, float](float)
        self._show(printable(title), bold=True)

    def event(self, id: str, event: Event) -> None:
        if not self._is_shown(event):
            return
        blank = " " * bool(event.stage and self.subject != "speech")  # others may have scores
        score = blank if event.score is None else f"{event.score:.3f}"
        last, score = ("text", "") if self.subject == "words" else ("event", score)
        if not self._counts:
            heading = self._row("channel", "start", "end", "length", score and "score", last)
            self._show(heading, dim=True)
        start, end = _span(event)
        times = (f"{seconds:.3f}" for seconds in (start, end, end - start))
        words = event.words or ()
        label = printable(
            f"({_label(event)})" if self.subject == "words" and not words else _label(event)
        )
        self._show(self._row(str(self._channels[id]), *times, score, label))
        self._counts[id] += len(words) if self.subject == "words" else 1
        self._spoken[id] += end - start

    def _row(self, channel: str, *cells: str) -> str:
        *numbers, label = (channel, *cells) if len(self._channels) > 1 else cells
        return "".join(f" {number:>9}" for number in numbers if number) + "  " + label

    def end(self, seconds: float, whole: bool) -> None:
        for id, channel in self._channels.items():
            prefix = f"channel {channel}: " if len(self._channels) > 1 else ""
            suffix = "" if whole else ", then an error"
            self._show(f"  {prefix}{self._summary(id, seconds)}{suffix}")

    def _summary(self, id: str, seconds: float) -> str:
        count, spoken, length = self._counts[id], self._spoken[id], f"{seconds:.2f} s"
        plural = "s" * (count != 1)
        if self.subject is None:
            return f"{length} processed"
        if not count:
            return f"no {self.subject} in {length}"
        if self.subject != "speech":
            return f"{count:,} {'word' if self.subject == 'words' else 'event'}{plural} in {length}"
        share = spoken / seconds
        return f"{count:,} segment{plural}, {spoken:.2f} s of speech in {length} ({share:.0%})"
