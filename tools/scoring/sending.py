"""Inputs on their way through a server, several at a time."""

import time
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from voxloom.stream.audio.files import AudioFile
from voxloom.stream.audio.reader import Reader
from voxloom.stream.audio.sources import Samples
from voxloom.stream.audio.tap import Tap
from voxloom.stream.corpus.horizon import Horizon
from voxloom.stream.corpus.job import Input, stream_ids
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.net.client.blocking import Client, RemoteStream
from voxloom.stream.net.protocol import Offer
from voxloom.stream.recordings import GATED_CHANNELS, OutputDepth, Recording, open_recording
from voxloom.stream.results import PROVISIONAL, Result
from voxloom.tools.common import printable, report
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.options.audio import Reading
from voxloom.tools.output.archives import Archive, Matrix
from voxloom.tools.output.events import Printer
from voxloom.tools.output.ordering import EventOrder

_PACKET = 0.02  # seconds, in real time


@dataclass(frozen=True)
class Sounds:
    """Where each input's denoised audio goes, and in what form."""

    paths: Mapping[str, Path]
    bits: str | None
    mono: bool


@dataclass(eq=False)
class _Source:
    """An input on its way. Its outputs are kept if `resources` closes without an error."""

    audio: AudioFile
    resources: ExitStack
    order: EventOrder
    scored: dict[str, RemoteStream]  # whose events and scores are the input's
    denoised: dict[str, RemoteStream]  # whose audio is written; they may be the same
    matrices: dict[str, Matrix]
    recording: Recording | None
    feeding: Iterator[bool] = field(default_factory=lambda: iter(()))
    horizon: Horizon | None = None  # of a live input's channels, which cannot wait for its end
    frames: int = 0
    ended: int = 0  # of its streams
    late: bool = False  # whether that has been reported
    failure: AudioError | None = None  # of a stream
    read_error: AudioError | None = None

    @property
    def calls(self) -> dict[str, RemoteStream]:
        return self.scored | self.denoised


@dataclass
class Sender:
    client: Client
    offer: Offer
    inputs: Inputs
    reading: Reading
    realtime: bool
    printer: Printer
    archive: Archive | None
    sounds: Sounds
    active: list[_Source] = field(default_factory=list)
    by_id: dict[Hashable, _Source] = field(default_factory=dict)

    def run(self, jobs: int) -> None:
        waiting, full = deque(self.inputs.found), False
        while waiting or self.active:
            while waiting and len(self.active) < jobs and not full:
                item = waiting.popleft()
                try:
                    self._start(item)
                except AudioError as error:
                    self.inputs.fail(error)
                except StreamError as error:
                    if error.code in ("id", "rate"):
                        self.inputs.fail(f"{item.name}: {error}")
                    elif full := error.code == "full" and bool(self.active):
                        waiting.appendleft(item)  # until one of our own has ended
                    else:
                        raise
            eager = [next(source.feeding, False) for source in self.active]
            for id, result in self.client.poll(0 if any(eager) else _PACKET / 4).items():
                self._deliver(str(id), result)
                full &= not result.final
            for source in self.active:
                if source.horizon:
                    done = min(call.polled_seconds() for call in source.scored.values())
                    source.order.release(source.horizon.at(done))

    def abort(self) -> None:
        """Leave no output of an input that was not run to its end."""
        for source in self.active:
            source.resources.__exit__(AudioError, AudioError("interrupted"), None)

    def _start(self, item: Input) -> None:
        with ExitStack() as stack:
            audio = stack.enter_context(item.open(self.reading.raw))
            ids = stream_ids(item.id, audio.channels, self.reading.channel)
            path = self.sounds.paths.get(item.id)
            # Speech and words are found once, in the mix, and the audio keeps its channels.
            mixed = self.reading.channel == "mix" and audio.channels > 1 and not self.sounds.mono
            tap = Tap(audio) if path and mixed else None
            written = [f"{item.id} (channel {n})" for n in range(audio.channels)] if tap else ids
            recording = stack.enter_context(self._recording(path, audio, written)) if path else None
            matrices = {}
            if self.archive:  # They are stored as the stack unwinds, the last first.
                matrices = {id: stack.enter_context(self.archive.matrix(id)) for id in ids[::-1]}
            calls = self._open(item, audio.rate, ids, written if path else [])
            wait = self.printer.in_turn and len(self.inputs.found) > 1
            source = _Source(
                audio,
                stack.pop_all(),
                EventOrder(self.printer, audio.name, ids, wait),
                {id: calls[id] for id in ids},
                {id: calls[id] for id in written if path},
                matrices,
                recording,
            )
        if len(ids) > 1 and (item.live or self.realtime) and not wait and self.offer.lag:
            source.horizon = Horizon(self.offer.lag)
        reader = Reader(tap.audio if tap else audio, self.reading.channel, item.live)
        source.feeding = self._feed(source, reader, tap)
        self.active.append(source)
        self.by_id |= dict.fromkeys(calls, source)

    def _recording(
        self, path: Path, audio: AudioFile, ids: list[str]
    ) -> AbstractContextManager[Recording]:
        if len(ids) > 1 and self.offer.gated_audio:
            raise AudioError(f"{audio.name}: {GATED_CHANNELS}")
        depth = OutputDepth.chosen(self.sounds.bits, audio.depth)
        return open_recording(path, audio.rate, len(ids), depth)

    def _open(
        self, item: Input, rate: int, scored: list[str], denoised: list[str]
    ) -> dict[str, RemoteStream]:
        """All of an input's streams, or none. One that wants no audio is not warned about it."""
        live = self.realtime or (None if item.live else False)  # a pipe may be either
        calls = {}
        with ExitStack() as undo:
            for id in dict.fromkeys(scored + denoised):
                want = ["events", *["scores"] * (id in scored), *["audio"] * (id in denoised)]
                calls[id] = self.client.open(id, rate, "f32le", want=want, live=live)
                undo.callback(calls[id].finish)
            undo.pop_all()
        return calls

    def _feed(self, source: _Source, reader: Reader, tap: Tap | None) -> Iterator[bool]:
        """Yields between packets, saying whether the next could go at once."""
        rate, started, calls = source.audio.rate, time.monotonic(), source.calls.values()
        while not (reader.ended or source.failure):
            turn = reader.take(round(rate * _PACKET) if self.realtime else rate)
            source.frames += turn.shape[1]
            while self.realtime and time.monotonic() < started + source.frames / rate:
                yield False
            for call, samples in zip(calls, [*turn, *(tap.take() if tap else ())], strict=True):
                while not _taken(call, samples):
                    yield False
            yield True
        source.read_error = reader.error
        for call in calls:
            call.finish(wait=False)

    def _deliver(self, id: str, result: Result) -> None:
        source = self.by_id[id]
        for event in result.events:
            if event.type == "warning":
                source.order.take(0, event)
            elif id in source.scored and event.type not in PROVISIONAL:
                source.order.take(list(source.scored).index(id), event)
        if source.horizon:
            source.horizon.take(list(source.calls).index(id), result.events)
        if id in source.matrices:
            source.matrices[id].append(result.scores)
        if source.recording and id in source.denoised and result.audio is not None:
            source.recording.append(list(source.denoised).index(id), result.audio)
        if result.behind and not source.late:
            source.late = True
            delay = f"{source.audio.name}: the server is {result.behind:.1f} s behind"
            report("warning", printable(delay))
        if result.error and not source.failure:
            source.failure = AudioError(f"{source.audio.name}: {result.error}")
        if result.final:
            del self.by_id[id]
            source.ended += 1
            if source.ended == len(source.calls):
                self._end(source)

    def _end(self, source: _Source) -> None:
        self.active.remove(source)
        failure = source.failure or source.read_error  # The stream's came earlier in the audio.
        source.order.end(source.frames / source.audio.rate, whole=failure is None)
        try:
            with source.resources:
                if failure:
                    raise failure
        except AudioError as error:
            self.inputs.fail(error)


def _taken(call: RemoteStream, samples: Samples) -> bool:
    try:
        call.feed(samples, timeout=0)
    except StreamError as error:
        if error.code != "overflow":
            raise
        return False
    return True
