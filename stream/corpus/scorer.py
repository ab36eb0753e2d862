"""Scoring many files at once, each in slots of a chain."""

import functools
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from voxloom.stream.audio.sources import Samples
from voxloom.stream.corpus.entries import Begin, End, Entry, Notice, Update
from voxloom.stream.corpus.job import Item, JobSettings, Model
from voxloom.stream.corpus.listing import WarningFilter, Watermark, lag_of
from voxloom.stream.corpus.reading import SLOTS, Chunk, OpenInput, ahead, rounds
from voxloom.stream.errors import AudioError, StreamError, collecting
from voxloom.stream.outputs import discard
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.recordings import GATED_CHANNELS, Recording, Spool
from voxloom.stream.results import PROVISIONAL, Result, joined
from voxloom.stream.runtime import offline
from voxloom.stream.runtime.chain import Chain
from voxloom.stream.stages.stage import linked

RoundEntries = list[tuple[Item, Entry]]
_Results = dict[Chain, dict[int, list[Result]]]  # of a round, by chain and slot


class _Stream(NamedTuple):
    chain: Chain
    slot: int
    number: int  # among the file's scored streams, or among its channels
    scored: bool  # If not, it is a channel of the mix that is only denoised.


@dataclass
class _File:
    streams: list[_Stream] = field(default_factory=list)  # the scored ones first
    outputs: ExitStack = field(default_factory=ExitStack)
    recordings: list[Recording] = field(default_factory=list)
    watermark: Watermark | None = None
    warnings: WarningFilter = field(default_factory=WarningFilter)
    frames: int = 0
    rows: int = 0  # of its first stream's scores


class Scorer:
    """Keeps slots full of files. What a file gives does not depend on the others."""

    def __init__(self, model: Model, settings: JobSettings, cores: int = 1) -> None:
        """Only an utterance stage can use several `cores`."""
        self._model, self._settings, self._cores = model, settings, cores
        self._chains: dict[tuple[Pipeline, int], Chain] = {}
        self._files: dict[OpenInput, _File] = {}
        self.spools: dict[Item, Spool] = {}  # Whoever asks for one takes it when its input ends.

    def run(self, items: Sequence[Item]) -> Generator[RoundEntries]:
        """Yield each round's entries. A live input is best given alone: others wait for it."""
        coming = rounds(items, self._settings)
        # A thread that waits on a pipe could not be stopped.
        coming = coming if any(item.live for item in items) else ahead(coming)
        try:
            with closing(coming):
                for chunks in coming:
                    yield list(self._round(chunks))
        finally:
            while self._files:
                self._drop(next(iter(self._files)))

    def under_way(self) -> tuple[float, float]:
        """Return the weight and the seconds that are done, of the files that have not ended."""
        weight = seconds = 0.0
        for source, file in self._files.items():
            seconds += file.frames / source.rate
            if source.length:
                weight += source.item.weight * min(file.frames / source.length, 1)
        return weight, seconds

    def _round(self, chunks: list[Chunk]) -> Iterator[tuple[Item, Entry]]:
        blocks = defaultdict[Chain, dict[int, Samples]](dict)
        ending = defaultdict[Chain, list[int]](list)
        for chunk in chunks:
            source = chunk.source
            if source not in self._files and not source.abandoned:
                yield source.item, self._begin(source)
            if file := self._files.get(source):
                file.frames += len(chunk.samples[0])
                for chain, slot, number, scored in file.streams:
                    blocks[chain][slot] = (chunk.samples if scored else chunk.channels)[number]
                    if chunk.last:
                        ending[chain].append(slot)
        results = {chain: offline.run(chain, own, ending[chain]) for chain, own in blocks.items()}
        for chunk in chunks:
            if chunk.source in self._files:
                yield from ((chunk.source.item, entry) for entry in self._entries(chunk, results))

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
        if item.denoised:
            count = source.channels or source.streams
            if count > 1 and [x for x in pipeline.stage_list if x.makes_audio][-1].gated:
                raise AudioError(GATED_CHANNELS)
            form = source.rate, count, source.depth
            if item.audio:
                with collecting(source.notices):
                    file.recordings.append(file.outputs.enter_context(item.record(*form)))
            if item.spooled:
                self.spools[item] = Spool(Path(item.shortened or item.clips or ""), *form)
                file.recordings.append(self.spools[item].recording)
        if not source.channels or self._denoisers is not pipeline or self._settings.scores:
            file.streams += self._streams(pipeline, source, scored=True)
        if source.channels:
            file.streams += self._streams(self._denoisers, source, scored=False)
        if item.live and source.streams > 1:
            file.watermark = Watermark(lag_of(pipeline))

    def _pipeline(self, source: OpenInput) -> Pipeline:
        model = self._model
        return model if isinstance(model, Pipeline) else model.pipeline(source.rate)

    @functools.cached_property
    def _denoisers(self) -> Pipeline:
        """The stages that make the audio, without those that only listen to it."""
        whole = self._model
        assert isinstance(whole, Pipeline)
        stages = [stage for stage in whole.stage_list if stage.makes_audio]
        same = len(stages) == len(whole.stage_list)
        return whole if same else Pipeline(whole.name, linked(stages, whole.name))

    def _streams(self, pipeline: Pipeline, source: OpenInput, scored: bool) -> Iterator[_Stream]:
        count = source.streams if scored else source.channels
        # The last file to be opened may bring many channels, and their mix.
        slots = 2 * SLOTS if count <= SLOTS else SLOTS + count
        if not (chain := self._chains.get((pipeline, slots))):
            chain = Chain(pipeline.stage_list, slots, live=False, cores=self._cores)
            self._chains[pipeline, slots] = chain
        # A stream that wants no audio is not warned of what its audio lacks.
        unheard = scored and pipeline.makes_audio and (source.channels or not source.item.denoised)
        want = ["scores", "events"] if unheard else None
        is_file, far_end = not source.item.live, bool(source.item.far_end)
        for number in range(count):
            slot = chain.open(source.rate, want=want, file=is_file, far_end=far_end)
            yield _Stream(chain, slot, number, scored)

    def _entries(self, chunk: Chunk, results: _Results) -> Iterator[Entry]:
        source, file = chunk.source, self._files[chunk.source]
        failure = None
        for stream in file.streams:
            if found := results[stream.chain].get(stream.slot):
                failure = failure or next((each.error for each in found if each.error), None)
                yield from self._take(source, stream, joined(found))

        seconds = file.frames / source.rate
        if failure:  # How far the file was read depends on the chunks, so that goes unsaid.
            scored = self._pipeline(source).stage_at(source.rate).layout.seconds(file.rows)
            self._drop(source)
            yield End(scored, f"{source.item.name}: {failure}")
            return
        if file.watermark:
            yield Update(0, [], None, watermark=file.watermark.at(seconds))
        if chunk.last:
            if not source.error:
                try:
                    with collecting(source.notices):
                        file.outputs.close()
                except AudioError as error:
                    source.error = f"{source.item.name}: {error}"
            self._drop(source)
        if chunk.last or source.item.live:
            yield from map(Notice, source.notices)
            source.notices.clear()
        if chunk.last:
            yield End(seconds, source.error, source.checksum)

    def _take(self, source: OpenInput, stream: _Stream, result: Result) -> Iterator[Entry]:
        file = self._files[source]
        for event in result.events:
            if event.type == "warning" and file.warnings.is_new(event):
                yield Notice(f"{source.item.name}: {event.text}")
        if result.audio is not None and not (stream.scored and source.channels):
            for recording in file.recordings:
                recording.append(stream.number, result.audio)
        if stream is file.streams[0]:
            file.rows += len(result.scores)
        if not stream.scored:
            return
        if file.watermark:
            file.watermark.take(stream.number, result.events)
        events = [event for event in result.events if event.type not in (*PROVISIONAL, "warning")]
        if self._settings.scores:
            others = {name: x for name, x in (result.others or {}).items() if x.ndim > 1}
            yield Update(stream.number, events, result.scores, others)
        elif events:
            yield Update(stream.number, events, None)

    def _drop(self, source: OpenInput) -> None:
        """Free a file's slots, and discard any audio that has not been stored."""
        file = self._files.pop(source)
        source.abandoned = True
        for stream in file.streams:
            if stream.chain.first.is_open(stream.slot):
                stream.chain.close(stream.slot)
        discard(file.outputs)
