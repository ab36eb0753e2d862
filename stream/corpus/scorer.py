"""Scoring many files at once, each in slots of a chain."""

import functools
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from voxloom.stream.audio.sources import Samples
from voxloom.stream.corpus.entries import Begin, End, Entry, Notice, Piece
from voxloom.stream.corpus.findings import Warnings
from voxloom.stream.corpus.horizon import Horizon, lag_of
from voxloom.stream.corpus.job import Item, JobSettings, Model
from voxloom.stream.corpus.reading import SLOTS, OpenInput, Turn, ahead, rounds
from voxloom.stream.errors import AudioError, StreamError, collecting
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.recordings import GATED_CHANNELS, OutputDepth, Recording, open_recording
from voxloom.stream.results import PROVISIONAL, Result, joined
from voxloom.stream.runtime import offline
from voxloom.stream.runtime.chain import Chain
from voxloom.stream.stages.stage import linked

StepOutput = list[tuple[Item, Entry]]


@dataclass
class _Streams:
    """Some of a file's streams, and where they run."""

    chain: Chain
    slots: list[int]


@dataclass
class _File:
    scored: _Streams | None = None  # whose events and scores are the file's
    denoised: _Streams | None = None  # whose audio is written; they may be the same
    outputs: ExitStack = field(default_factory=ExitStack)
    recording: Recording | None = None
    horizon: Horizon | None = None
    warnings: Warnings = field(default_factory=Warnings)
    frames: int = 0
    rows: int = 0

    @property
    def streams(self) -> list[_Streams]:
        both = self.scored, None if self.denoised is self.scored else self.denoised
        return [each for each in both if each]


Results = dict[Chain, dict[int, list[Result]]]  # of a round, by chain and slot


class Scorer:
    """Keeps slots full of files. What a file gives does not depend on the others."""

    def __init__(self, model: Model, settings: JobSettings) -> None:
        self._model, self._settings = model, settings
        self._chains: dict[tuple[Pipeline, int], Chain] = {}
        self._files: dict[OpenInput, _File] = {}

    def run(self, items: Sequence[Item]) -> Generator[StepOutput]:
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
        blocks = defaultdict[Chain, dict[int, Samples]](dict)
        ending = defaultdict[Chain, list[int]](list)
        for turn in turns:
            source = turn.source
            if source not in self._files and not source.abandoned:
                yield source.item, self._begin(source)
            if file := self._files.get(source):
                file.frames += len(turn.samples[0])
                for own in file.streams:
                    parts = turn.samples if own is file.scored else turn.channels
                    blocks[own.chain].update(zip(own.slots, parts, strict=True))
                    ending[own.chain] += own.slots if turn.last else ()
        results = {chain: offline.run(chain, own, ending[chain]) for chain, own in blocks.items()}
        for turn in turns:
            if turn.source in self._files:
                yield from ((turn.source.item, entry) for entry in self._entries(turn, results))

    def _begin(self, source: OpenInput) -> Begin | End:
        item = source.item
        try:
            if source.rate:
                self._files[source] = _File()
                self._open(source, self._files[source])
                return Begin(item.name, source.rate, source.streams)
            error = source.error
        except (AudioError, StreamError) as refusal:
            error = f"{item.name}: {refusal}"
            self._drop(source)
        source.abandoned = True
        return End(0.0, error)

    def _open(self, source: OpenInput, file: _File) -> None:
        item, pipeline = source.item, self._pipeline(source)
        if item.audio:
            count = source.channels or source.streams
            if count > 1 and [x for x in pipeline.stage_list if x.makes_audio][-1].gated:
                raise AudioError(GATED_CHANNELS)
            depth = OutputDepth.chosen(item.bits, source.depth)
            opened = open_recording(Path(item.audio), source.rate, count, depth, item.done)
            file.recording = file.outputs.enter_context(opened)
        if source.channels:
            file.denoised = self._streams(self._denoisers, source.rate, source.channels, None)
        if not source.channels or self._denoisers is not pipeline or self._settings.scores:
            # A stream that wants no audio is not warned of what its audio lacks.
            unheard = pipeline.makes_audio and (source.channels or not item.audio)
            want = ["scores", "events"] if unheard else None
            file.scored = self._streams(pipeline, source.rate, source.streams, want)
            file.denoised = file.denoised or file.scored
        if item.live and source.streams > 1:
            file.horizon = Horizon(lag_of(pipeline))

    def _pipeline(self, source: OpenInput) -> Pipeline:
        model = self._model
        return model if isinstance(model, Pipeline) else model.pipeline(source.rate)

    @functools.cached_property
    def _denoisers(self) -> Pipeline:
        """The stages that make the audio, without those that only listen to it."""
        whole = self._model
        assert isinstance(whole, Pipeline)
        parts = [part for part in whole.stage_list if part.makes_audio]
        same = len(parts) == len(whole.stage_list)
        return whole if same else Pipeline(whole.name, linked(parts, whole.name))

    def _streams(
        self, pipeline: Pipeline, rate: int, count: int, want: list[str] | None
    ) -> _Streams:
        # The last file to be opened may bring many channels, and their mix.
        key = pipeline, 2 * SLOTS if count <= SLOTS else SLOTS + count
        if key not in self._chains:
            self._chains[key] = Chain(pipeline.stage_list, key[1], live=False)
        chain = self._chains[key]
        return _Streams(chain, [chain.open(rate, want=want) for _ in range(count)])

    def _entries(self, turn: Turn, results: Results) -> Iterator[Entry]:
        source, file = turn.source, self._files[turn.source]
        failure = None
        for own in file.streams:
            for stream, slot in enumerate(own.slots):
                if found := results[own.chain].get(slot):
                    failure = failure or next((each.error for each in found if each.error), None)
                    yield from self._take(source, own, stream, joined(found))

        seconds = file.frames / source.rate
        if failure:  # How far the file was read depends on the turns, so that goes unsaid.
            scored = self._pipeline(source).stage_at(source.rate).layout.seconds(file.rows)
            self._drop(source)
            yield End(scored, f"{source.item.name}: {failure}")
            return
        if file.horizon:
            yield Piece(0, [], None, horizon=file.horizon.at(seconds))
        if turn.last:
            if not source.error:
                with collecting(source.notices):
                    file.outputs.close()
            self._drop(source)
        if turn.last or source.item.live:
            yield from map(Notice, source.notices)
            source.notices.clear()
        if turn.last:
            yield End(seconds, source.error, source.checksum)

    def _take(
        self, source: OpenInput, own: _Streams, stream: int, result: Result
    ) -> Iterator[Entry]:
        file = self._files[source]
        for event in result.events:
            if event.type == "warning" and file.warnings.is_new(event):
                yield Notice(f"{source.item.name}: {event.text}")
        if file.recording and own is file.denoised and result.audio is not None:
            file.recording.append(stream, result.audio)
        if own is file.streams[0] and not stream:
            file.rows += len(result.scores)
        if own is not file.scored:
            return
        if file.horizon:
            file.horizon.take(stream, result.events)
        events = [event for event in result.events if event.type not in (*PROVISIONAL, "warning")]
        if self._settings.scores:
            others = {name: x for name, x in (result.others or {}).items() if x.ndim > 1}
            yield Piece(stream, events, result.scores, others)
        elif events:
            yield Piece(stream, events, None)

    def _drop(self, source: OpenInput) -> None:
        """Free a file's slots, and discard any audio that has not been stored."""
        file = self._files.pop(source)
        source.abandoned = True
        for own in file.streams:
            for slot in filter(own.chain.first.is_open, own.slots):
                own.chain.close(slot)
        file.outputs.__exit__(AudioError, AudioError(), None)
