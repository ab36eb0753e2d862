"""What a transducer hears, beside sherpa-onnx: words, confidences, hotwords and keywords."""

import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np
import soundfile

from benchmarks.accuracy import accuracy, are_right, clips
from voxloom.engine.graph.cells import Array
from voxloom.stream import Event, Pipeline
from voxloom.tools.scoring.error_rates import Edits, edits

if TYPE_CHECKING:
    from benchmarks.peers.sherpa import Sherpa

RATE, BEAM = 16000, 4
_COMMANDS = "yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go"
_SLOTS = 32
_LETTERS = 9  # the fewest of a phrase, as in "hey jarvis"

Row = list[str]  # a title, our figure, the peer's, and the target
Texts = Sequence[Sequence[str]]  # the words of each clip


@dataclass
class Hearing:
    """`audio` has the folders librispeech and commands. Each gives `count` clips of a kind."""

    pipeline: Pipeline
    peer: "Sherpa"
    audio: Path
    count: int

    def words(self) -> Iterator[Row]:
        for title, beam in ("greedy", 1), (f"a beam of {BEAM}", BEAM):
            ours, theirs = self._transcripts(beam)
            yield [f"WER, {title}", self._wer(ours), self._wer(theirs), "at most 0.5 more"]

    def confidences(self) -> Iterator[Row]:
        heard = (
            [(x.text.lower(), x.confidence or 0) for event in events for x in event.words or ()]
            for events in self._events(self._speech, [{}] * len(self._speech), "transcript")
        )
        judged = accuracy(zip(self._said, heard, strict=True))
        yield ["AUC of confidences", f"{judged.auc:.3f}", "", "0.75"]
        yield ["their calibration error", f"{judged.miscalibration:.3f}", "", ""]

    def hotwords(self) -> Iterator[Row]:
        lines = (self.audio / "librispeech/hotwords.tsv").read_text("utf-8").splitlines()
        table = {name: [*map(json.loads, x)] for name, *x in (line.split("\t") for line in lines)}
        rare, lists = zip(*(table[path.stem] for path in self._clips), strict=True)

        def missed(texts: Texts) -> int:
            return sum(
                word in own and not is_heard
                for said, heard, own in zip(self._said, texts, rare, strict=True)
                for word, is_heard in zip(said, are_right(heard, said), strict=True)
            )

        plain, favoured = self._transcripts(BEAM), self._transcripts(BEAM, lists)
        before, after = [*map(missed, plain)], [*map(missed, favoured)]
        changes = (
            f"{y} ({y / x - 1 if x else 0:+.0%})" for x, y in zip(before, after, strict=True)
        )
        yield [f"rare words missed, of {missed([[]] * len(rare))}", *map(str, before), ""]
        yield ["the same, with hotwords", *changes, "-30%"]
        yield ["WER without hotwords", *map(self._wer, plain), ""]
        yield ["WER with them", *map(self._wer, favoured), "no higher"]

    def keywords(self) -> Iterator[Row]:
        """Every keyword of a set is listened for in every clip."""
        commands, said = list[Array](), list[list[str]]()
        for word in *_COMMANDS, "unknown", "silence":
            samples = read(self.audio / f"commands/{word}.opus")
            seconds = samples[: len(samples) // RATE * RATE].reshape(-1, RATE)
            commands += list(seconds[np.linspace(0, len(seconds) - 1, self.count, dtype=int)])
            said += [[word]] * self.count
        phrases = sorted({*filter(None, map(_phrase, self._said))})
        yield from self._spotted("commands said alone", _COMMANDS, commands, said)
        yield from self._spotted("those words in read speech", _COMMANDS, self._speech, self._said)
        yield from self._spotted("phrases", phrases, self._speech + commands, self._said + said)

    def _spotted(
        self, title: str, keywords: Sequence[str], audio: Sequence[Array], said: Texts
    ) -> Iterator[Row]:
        """It is a false alarm to find a keyword more often than its clip has it."""
        events = self._events(audio, [{"keywords": list(keywords)}] * len(audio), "keyword")
        ours = [[event.label or "" for event in each] for each in events]
        runs = ([" ".join(run) for size in (1, 2, 3) for run in _runs(x, size)] for x in said)
        truths = [Counter(run for run in each if run in keywords) for each in runs]
        total, recalls, alarms = sum(map(Counter.total, truths)), [], []
        for found in ours, list(self.peer.keywords(audio, keywords)):
            hits = sum((Counter(x) & y).total() for x, y in zip(found, truths, strict=True))
            recalls.append(f"{hits / (total or 1):.1%}")
            alarms.append(str(sum(map(len, found)) - hits))
        yield [f"{title}: recall of {total}", *recalls, "no lower"]
        yield [f"false alarms in {sum(map(len, audio)) / RATE:.0f} s", *alarms, "no more"]

    @cached_property
    def _clips(self) -> dict[Path, list[str]]:
        return dict(list(clips(self.audio / "librispeech").items())[: self.count])

    @cached_property
    def _said(self) -> list[list[str]]:
        return list(self._clips.values())

    @cached_property
    def _speech(self) -> list[Array]:
        return [*map(read, self._clips)]

    def _wer(self, texts: Texts) -> str:
        return f"{sum(map(edits, self._said, texts), Edits()).wer:.2%}"

    def _transcripts(self, beam: int, hotwords: Texts = ()) -> tuple[Texts, Texts]:
        """Give ours and the peer's."""
        settings = [{"beam": beam, "hotwords": x} for x in hotwords or [[]] * len(self._speech)]
        ours = [*map(words_of, self._events(self._speech, settings, "transcript"))]
        return ours, list(self.peer.words(self._speech, beam, hotwords))

    def _events(
        self, audio: Sequence[Array], settings: Sequence[Mapping[str, object]], kind: str
    ) -> list[list[Event]]:
        """Run each clip as a stream of its own."""
        events: dict[object, list[Event]] = {id: [] for id in range(len(audio))}
        with self.pipeline.hub(_SLOTS) as hub:
            for first in range(0, len(audio), _SLOTS):
                for id in range(len(audio))[first : first + _SLOTS]:
                    stream = hub.open(id, RATE, settings=settings[id])
                    stream.feed(audio[id])
                    stream.finish(wait=False)
                while results := hub.poll():
                    for key, result in results.items():
                        if result.error:
                            raise click.ClickException(result.error)
                        events[key] += (x for x in result.events if x.type == kind)
        return list(events.values())


def read(path: Path) -> Array:
    samples, rate = soundfile.read(path, dtype="int16")
    if rate != RATE or samples.ndim > 1:
        raise click.ClickException(f"{path}: it must be one channel at {RATE} Hz")
    return np.asarray(samples)


def words_of(events: Iterable[Event]) -> list[str]:
    texts = (event.text or "" for event in events if event.type == "transcript")
    return " ".join(texts).lower().split()


def _phrase(said: Sequence[str]) -> str | None:
    """Draw two or three words of a clip, always the same ones."""
    runs = [run for size in (2, 3) for run in _runs(said, size) if len("".join(run)) >= _LETTERS]
    return " ".join(random.Random(" ".join(said)).choice(runs)) if runs else None


def _runs(words: Sequence[str], size: int) -> list[Sequence[str]]:
    return [words[at : at + size] for at in range(len(words) - size + 1)]
