"""The channels of a call as one transcript, with each speaker's name and talk time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import click

from voxloom.stream import Event
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.output.events import Printer
from voxloom.tools.output.turns import trimmed, turns

_BRIDGED = 0.5  # seconds between two words that count as talk, where no detector finds the speech


class Dialogue(Printer):
    """Prints a recording when it ends, as a transcript may come long after its speech.

    `tools/inputs/dialogues.py` reads this back.
    """

    one_at_a_time, _started = True, False

    @classmethod
    def check(cls, subject: str | None) -> None:
        if subject not in ("speech", "words"):
            raise click.UsageError("a dialogue needs a --model like whisper:base")

    def begin(self, title: str, ids: Sequence[str]) -> None:
        self._title, self._id = title, ids[0].removesuffix("-ch0")
        self._events: dict[str, list[Event]] = {id: [] for id in ids}

    def event(self, id: str, event: Event) -> None:
        self._events[id].append(event)

    def end(self, seconds: float, whole: bool) -> None:
        counts = self._filter.is_result if self.subject == "words" else self._filter.is_turn
        said = [[*filter(counts, own)] for own in self._events.values()]
        found, names = turns(said), self._names(said)
        if self._started:
            self._show()
        elif self.subject != "words":
            report("note", "for the words of these turns, give a --model like whisper:base")
        self._started = True
        self._show(f"# Recording: {printable(self._id)}", bold=True)
        self._show(f"# Length: {_clock(seconds)}{'' if whole else ', then an error'}")
        taken = Counter(turn.channel for turn in found)
        for channel, (name, events) in enumerate(zip(names, self._events.values(), strict=True)):
            talk = _talk_time(filter(self._filter.is_turn, events))
            share = f"{_clock(talk)} ({talk / (seconds or 1):.0%})"
            count = f"{taken[channel]:,} turn{'s' * (taken[channel] != 1)}"
            self._show(f"# Channel {channel}: {name}, talk time {share} in {count}")
        for turn in found:
            times, text = f"{_clock(turn.start)} - {_clock(turn.end)}", printable(turn.text.strip())
            self._show()
            self._show(f"[{times}] {names[turn.channel]}: {text}".rstrip())

    def _names(self, said: Sequence[Sequence[Event]]) -> list[str]:
        """Names that do not fit the channels are not used, as they might be wrong."""
        count, given, doubt = len(said), self._speakers, None
        if count == 1 and len(given) != 1:
            doubt = "it has one channel to transcribe, so its speakers cannot be told apart"
        elif given and len(given) != count:
            doubt = f"--speakers names {len(given)} and it has {count} channels, which are numbered"
        elif _hear_each_other(said):
            doubt = "its channels have the same speech, so its speakers cannot be told apart"
        if doubt:
            report("warning", printable(f"{self._title}: {doubt}"))
        return [*given] if len(given) == count else [f"Speaker {n + 1}" for n in range(count)]


def _hear_each_other(said: Sequence[Sequence[Event]]) -> bool:
    """Whether most words, or segments, are on several channels, as in mono saved as stereo."""
    heard = Counter[tuple[int, str]]()
    for events in said:
        own = {(round(x.start), x.text) for event in events for x in event.words or ()}
        heard.update(own or {(round(x.start * 10), f"{x.end:.1f}") for x in events})
    return 2 * sum(count for count in heard.values() if count > 1) > heard.total()


def _talk_time(events: Iterable[Event]) -> float:
    """Add up a detector's segments, or else the words and the short gaps between them."""
    total = 0.0
    for event in events:
        if words := [*map(trimmed, event.words or ())]:
            gaps = (after.start - before.end for before, after in pairwise(words))
            total += words[-1].end - words[0].start - sum(x for x in gaps if x > _BRIDGED)
        else:
            total += (event.end or event.start) - event.start
    return total


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours = f"{minutes // 60}:" if minutes >= 60 else ""
    return f"{hours}{minutes % 60:02}:{tenths / 10:04.1f}"
