"""What follows scoring an input: its segments are split and joined, and its audio is cut."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.mixing import Mixer
from voxloom.stream.audio.sources import AudioFile
from voxloom.stream.corpus import silences
from voxloom.stream.corpus.entries import Begin, Clip, End, Entry, Notice, Update
from voxloom.stream.corpus.job import Channel, Cutting, Item, JobSettings, segment_name, stream_ids
from voxloom.stream.corpus.listing import EventFilter
from voxloom.stream.corpus.scorer import RoundEntries, Scorer
from voxloom.stream.errors import AudioError, collecting, warn
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.recordings import OutputDepth, Recording, open_recording
from voxloom.stream.results import Event

Segment = tuple[float, float]

_PAUSE = 0.1  # seconds over which scores are averaged, so that a pause beats a single low frame
_SHORTEST = 2.0  # seconds that a split leaves on each side, or a quarter of the limit if less
_EDGE = 0.3  # seconds of speech, before or after a transcript, that its clip may take in


def join(segments: Sequence[Segment], longest: float, gap: float = math.inf) -> list[Segment]:
    """Each segment takes in those after it, for as long as the whole stays within `longest`."""
    joined: list[Segment] = []
    for start, end in segments:
        if joined and end - joined[-1][0] <= longest and start - joined[-1][1] <= gap:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def split(segment: Segment, longest: float, scores: Array, step: float) -> list[Segment]:
    """Cut where speech is least likely until every part fits, and undo the needless cuts."""
    margin, reach = min(longest / 4, _SHORTEST), round(_PAUSE / step / 2)
    waiting, parts = [segment], []
    while waiting:
        start, end = waiting.pop()
        if end - start <= longest:
            parts.append((start, end))
            continue
        first = math.ceil((start + margin) / step)
        rows = scores[first : math.floor((end - margin) / step)]
        cut = (start + end) / 2
        if len(rows) > 2 * reach:
            sums = np.convolve(rows, np.ones(2 * reach + 1), "valid")
            cut = (first + reach + int(sums.argmin()) + 0.5) * step
        cut = round(cut, 3)
        waiting += [(cut, end), (start, cut)]
    return join(parts, longest)


def widened(results: Sequence[Event], speech: Iterable[Event]) -> list[Event]:
    """Let transcripts take in the edges of their speech, which the times of words may leave out.

    They must be in order.
    """
    starts, ends = [x.start for x in results], [x.end or x.start for x in results]
    for segment in speech:
        start, end = segment.start, segment.end or segment.start
        first, last = bisect_right(ends, start), bisect_left(starts, end) - 1
        if first <= last:
            starts[first] = min(starts[first], max(start, starts[first] - _EDGE))
            ends[last] = max(ends[last], min(end, ends[last] + _EDGE))
    return [replace(x, start=a, end=b) for x, a, b in zip(results, starts, ends, strict=True)]


@dataclass
class _Found:
    """What an input has given so far, by stream."""

    begin: Begin
    events: defaultdict[int, list[Event]] = field(default_factory=lambda: defaultdict(list))
    scores: defaultdict[int, list[Array]] = field(default_factory=lambda: defaultdict(list))
    notices: set[str] = field(default_factory=set)


class Cutter:
    """A scorer that also reshapes an input's segments and cuts its audio, when it ends."""

    def __init__(
        self, pipeline: Pipeline, settings: JobSettings, cutting: Cutting, cores: int = 1
    ) -> None:
        self._pipeline, self._settings, self._cutting = pipeline, settings, cutting
        scores = settings.scores or bool(cutting.split)
        self._scorer = Scorer(pipeline, replace(settings, scores=scores), cores)
        self._found: dict[Item, _Found] = {}
        self.under_way = self._scorer.under_way

    def run(self, items: Sequence[Item]) -> Generator[RoundEntries]:
        try:
            with closing(self._scorer.run(items)) as rounds:
                for output in rounds:
                    yield [(item, x) for item, entry in output for x in self._take(item, entry)]
        finally:
            while self._scorer.spools:
                self._scorer.spools.popitem()[1].audio.resources.close()

    def _take(self, item: Item, entry: Entry) -> Iterator[Entry]:
        match entry:
            case Begin():
                self._found[item] = _Found(entry)
            case Update(stream, events, scores):
                own = self._found[item]
                own.events[stream] += events
                if self._cutting.split and scores is not None:
                    column = getattr(self._pipeline.stage_at(own.begin.rate).decoder, "column", 0)
                    own.scores[stream].append(scores[:, column].copy())
                kept = scores if self._settings.scores else None
                entry = Update(stream, [] if self._cutting.reshapes else events, kept, entry.others)
            case Notice(text):
                self._found[item].notices.add(text)
            case End() if item in self._found:
                yield from self._finish(item, self._found.pop(item), entry)
                return
        yield entry

    def _finish(self, item: Item, found: _Found, end: End) -> Iterator[Entry]:
        speech = silences.spoken(chain.from_iterable(found.events.values()))
        if self._cutting.reshapes:
            for stream in sorted(found.events):
                found.events[stream] = self._reshaped(found, stream)
                yield Update(stream, found.events[stream], None)
        spool, notices, clips = self._scorer.spools.pop(item, None), list[str](), []

        def opened() -> AbstractContextManager[AudioFile]:
            return nullcontext(spool.audio) if spool else item.open(self._settings.raw)

        try:
            with collecting(notices), spool.audio if spool else nullcontext():
                if item.shortened and not end.error:
                    with opened() as audio:
                        self._shorten(item, audio, speech, end.seconds)
                if item.clips and not end.error:
                    with opened() as audio:
                        clips = self._cut(item, audio, self._clips(item.clips, found))
        except AudioError as error:
            end = replace(end, error=str(error))
        yield from clips
        yield from (Notice(text) for text in dict.fromkeys(notices) if text not in found.notices)
        yield end

    def _channel(self, item: Item) -> Channel:
        """What to take of the audio that is cut. A spool has only the channel that was picked."""
        channel = self._settings.channel
        return "mix" if item.spooled and channel != "split" else channel

    def _shorten(self, item: Item, audio: AudioFile, speech: list[Segment], seconds: float) -> None:
        """Write the audio without the times in which no stream has speech."""
        path, rate, count = Path(item.shortened or ""), audio.rate, audio.channels
        blocks, channel = audio.blocks(exact=True), self._channel(item)
        if isinstance(channel, int):
            blocks, count = (block[:, [channel]] for block in blocks), 1
        elif item.mono and channel == "mix" and count > 1:
            blocks, count = (x[:, None] for x in Mixer(rate, count).mix_all(audio.blocks())), 1
        # With no speech a pause is left, since an empty FLAC file would be no FLAC file.
        stretches = silences.kept(speech or [(0, 0)], self._cutting.pause or 0, rate)
        depth = OutputDepth.chosen(item.bits, audio.depth)
        try:
            with open_recording(path, rate, count, depth, item.done) as recording:
                for block in silences.spliced(blocks, stretches, rate, round(seconds * rate)):
                    recording.write(block)
        except EOFError:
            raise AudioError(f"{item.name}: it was shorter when it was read again") from None
        if not speech:
            warn(f"{item.name}: no speech was found, so {path.name} holds only a pause")

    def _reshaped(self, found: _Found, stream: int) -> list[Event]:
        cutting = self._cutting
        segments = [(event.start, event.end or event.start) for event in found.events[stream]]
        if cutting.split and segments:
            scores = np.concatenate(found.scores[stream])
            step = self._pipeline.stage_at(found.begin.rate).layout.seconds(1)
            segments = [x for each in segments for x in split(each, cutting.split, scores, step)]
        if cutting.join:
            longest = min(cutting.join, cutting.split or math.inf)
            segments = join(segments, longest, math.inf if cutting.gap is None else cutting.gap)
        return [Event("speech", start, end) for start, end in segments]

    def _clips(self, stem: str, found: _Found) -> list[Clip]:
        """List the clips in order. Of events with the same times, the first gives the label."""
        stems = stream_ids(stem, found.begin.streams, self._settings.channel)
        clips: dict[str, Clip] = {}
        wanted = EventFilter.of(self._pipeline)
        for stream, events in found.events.items():
            results = cuts = [*filter(wanted.is_result, events)]
            if self._pipeline.subject == "words":
                results.sort(key=lambda event: event.start)
                cuts = widened(results, (x for x in events if x.type == "speech"))
            for event, cut in zip(results, cuts, strict=True):
                if event.end and cut.end and event.end > event.start:
                    # It has the name that the format `segments` gives its event.
                    path = segment_name(stems[stream], event.start, event.end) + ".wav"
                    clip = Clip(stream, path, cut.start, cut.end, event.label, event.text)
                    clips.setdefault(path, clip)
        return sorted(clips.values(), key=lambda clip: (clip.start, clip.stream))

    def _cut(self, item: Item, audio: AudioFile, clips: list[Clip]) -> list[Clip]:
        """Write the clips in one pass over the audio. Returns those that it reaches."""
        waiting, at, rate = deque(clips), 0, audio.rate
        begun: dict[Clip, tuple[ExitStack, Recording]] = {}
        channel, depth = self._channel(item), OutputDepth.chosen(item.bits, audio.depth)
        count = audio.channels if channel == "mix" else 1
        with ExitStack() as files:  # A clip that is cut short by an error never appears.
            for block in audio.blocks(exact=True):
                due = list(begun)
                while waiting and round(waiting[0].start * rate) < at + len(block):
                    due.append(waiting.popleft())
                for clip in due:
                    first, last = (round(time * rate) - at for time in (clip.start, clip.end))
                    own = clip.stream if channel == "split" else channel
                    part = block[max(first, 0) : last, slice(None) if own == "mix" else [own]]
                    if clip not in begun:
                        file = files.enter_context(ExitStack())
                        opened = open_recording(Path(clip.path), rate, count, depth, item.done)
                        begun[clip] = file, file.enter_context(opened)
                    begun[clip][1].write(part)
                    if last <= len(block):
                        begun.pop(clip)[0].close()
                at += len(block)
                if not waiting and not begun:
                    break
        return clips[: len(clips) - len(waiting)]
