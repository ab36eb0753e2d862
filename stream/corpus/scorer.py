"""Scoring files on the array layer."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from voxloom.stream.audio.recordings import Recording, open_recording
from voxloom.stream.corpus.entries import Begin, End, Entry, Notice, Piece
from voxloom.stream.corpus.job import Item, Model, Settings
from voxloom.stream.corpus.reading import SLOTS, OpenInput, Turn, ahead, rounds
from voxloom.stream.errors import AudioError, StreamError, collecting
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.results import PROVISIONAL, Result, joined
from voxloom.stream.runtime.chain import Chain

News = list[tuple[Item, Entry]]

_WHOLE_TURN = 1 << 18  # The reader has sized the turns, so a step may take all of one.


@dataclass
class _File:
    pool: Chain
    slots: list[int]
    outputs: ExitStack = field(default_factory=ExitStack)
    recording: Recording | None = None
    frames: int = 0
    rows: int = 0
    saturations: int = 0


class Scorer:
    """Keeps slots full of files. What a file gives does not depend on the others."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._pools: dict[tuple[Pipeline, int], Chain] = {}
        self._files: dict[OpenInput, _File] = {}

    def run(self, items: Sequence[Item]) -> Generator[News]:
        """The entries of each round. A live input is best given alone: the others wait for it."""
        coming = rounds(items, self._settings)
        # A thread that waits on a pipe could not be stopped.
        coming = coming if any(item.live for item in items) else ahead(coming)
        try:
            with closing(coming):
                for turns in coming:
                    yield list(self._round(turns))
        finally:
            while self._files:
                self._drop(next(iter(self._files)))

    def under_way(self) -> tuple[float, float]:
        """The weight and the seconds that are done, of the files that have not ended."""
        weight = seconds = 0.0
        for source, file in self._files.items():
            seconds += file.frames / source.rate
            if source.length:
                weight += source.item.weight * min(file.frames / source.length, 1)
        return weight, seconds

    def _round(self, turns: list[Turn]) -> Iterator[tuple[Item, Entry]]:
        by_pool = defaultdict[Chain, list[Turn]](list)
        for turn in turns:
            source = turn.source
            if source not in self._files and not source.abandoned:
                yield source.item, self._begin(source)
            if file := self._files.get(source):
                file.frames += len(turn.samples[0])
                by_pool[file.pool].append(turn)
        for pool, own in by_pool.items():
            results = self._step(pool, own)
            for turn in own:
                yield from ((turn.source.item, entry) for entry in self._entries(turn, results))

    def _begin(self, source: OpenInput) -> Begin | End:
        item = source.item
        try:
            if source.rate:
                pool = self._pool(source)
                file = _File(pool, [pool.open(source.rate) for _ in range(source.streams)])
                self._files[source] = file
                if item.audio:
                    opened = open_recording(Path(item.audio), source.rate, source.streams)
                    file.recording = file.outputs.enter_context(opened)
                return Begin(item.name, source.rate, source.streams)
            error = source.error
        except (AudioError, StreamError) as refusal:
            error = f"{item.name}: {refusal}"
        source.abandoned = True
        return End(0.0, error)

    def _pipeline(self, source: OpenInput) -> Pipeline:
        model = self._model
        return model if isinstance(model, Pipeline) else model.pipeline(source.rate)

    def _pool(self, source: OpenInput) -> Chain:
        pipeline = self._pipeline(source)
        # The last file to be opened may bring many channels.
        key = pipeline, 2 * SLOTS if source.streams <= SLOTS else source.streams
        if key not in self._pools:
            self._pools[key] = Chain(pipeline.parts, key[1], live=False)
        return self._pools[key]

    def _step(self, pool: Chain, turns: list[Turn]) -> dict[int, list[Result]]:
        slots = [slot for turn in turns for slot in self._files[turn.source].slots]
        parts = [samples for turn in turns for samples in turn.samples]
        samples = np.concatenate(parts, dtype=np.float32)
        pool.feed(slots, samples.data, [4 * len(part) for part in parts], floats=True)
        pool.end([slot for turn in turns if turn.last for slot in self._files[turn.source].slots])
        results = defaultdict[int, list[Result]](list)
        while pool.busy:
            for news in pool.step(_WHOLE_TURN):
                for slot, result in news.results(range(pool.slots)).items():
                    results[slot].append(result)
        return results

    def _entries(self, turn: Turn, results: dict[int, list[Result]]) -> Iterator[Entry]:
        source, file = turn.source, self._files[turn.source]
        failure = None
        for stream, slot in enumerate(file.slots):
            if not results[slot]:
                continue
            result = joined(results[slot])
            failure = failure or next((each.error for each in results[slot] if each.error), None)
            file.saturations += result.saturations
            file.rows += 0 if stream else len(result.scores)
            if file.recording and result.audio is not None:
                file.recording.append(stream, result.audio)
            events = [event for event in result.events if event.type not in PROVISIONAL]
            if self._settings.scores:
                others = {name: x for name, x in (result.others or {}).items() if x.ndim > 1}
                yield Piece(stream, events, result.scores, others)
            elif events:
                yield Piece(stream, events, None)

        seconds = file.frames / source.rate
        if failure:  # How far the file was read depends on the turns, so that goes unsaid.
            scored = self._pipeline(source).stage_at(source.rate).layout.seconds(file.rows)
            self._drop(source)
            yield End(scored, f"{source.item.name}: {failure}")
            return
        if turn.last:
            self._finish(source, file)
        if turn.last or source.item.live:
            yield from map(Notice, source.notices)
            source.notices.clear()
        if turn.last:
            yield End(seconds, source.error)

    def _finish(self, source: OpenInput, file: _File) -> None:
        if file.saturations:
            source.notices.append(
                f"{source.item.name}: {file.saturations:,} values did not fit fixed point, "
                "so its results may be wrong: calibrate on louder audio"
            )
        if not source.error:
            with collecting(source.notices):
                file.outputs.close()
        self._drop(source)

    def _drop(self, source: OpenInput) -> None:
        """Free a file's slots, and discard any audio that has not been stored."""
        file = self._files.pop(source)
        source.abandoned = True
        for slot in file.slots:
            if file.pool.is_open(slot):
                file.pool.close(slot)
        file.outputs.__exit__(AudioError, AudioError(), None)
