"""`voxloom send`: stream recordings to a server."""

import sys
import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import click

from voxloom.stream.audio.files import AudioFile
from voxloom.stream.audio.reader import Reader
from voxloom.stream.audio.recordings import Recording, open_recording
from voxloom.stream.audio.sources import Samples
from voxloom.stream.corpus.job import Input, stream_ids
from voxloom.stream.errors import AudioError, StreamError, collecting
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.blocking import Client, RemoteStream
from voxloom.stream.results import PROVISIONAL, Event, Result
from voxloom.tools.common import report
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.options import remote
from voxloom.tools.options.audio import Reading, audio_options
from voxloom.tools.output import recordings
from voxloom.tools.output.archives import Archive, Matrix, Target, open_archive
from voxloom.tools.output.events import Printer, format_option, printer_for

_PACKET = 0.02  # seconds, in real time
_AHEAD = 10  # seconds of a stream that are read before their results have come


@click.command()
@click.argument("arguments", metavar="INPUT...", nargs=-1, required=True)
@click.option("--realtime", is_flag=True, help="Send at the speed of speech, in 20 ms packets.")
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    default=32,
    show_default=True,
    metavar="N",
    help="The inputs that are sent at a time.",
)
@format_option(default="table")
@recordings.saving_options
@remote.model_option
@remote.server_options
@remote.timeout_option
@audio_options
def command(
    arguments: tuple[str, ...],
    realtime: bool,
    jobs: int,
    style: str | None,
    scores: Target | None,
    audio: str | None,
    model: str | None,
    server: Address,
    keys: str | None,
    insecure: bool,
    timeout: float,
    reading: Reading,
) -> None:
    """Stream audio to a server, and print what it finds.

    Inputs and outputs are those of `voxloom score`, in the order in which results come.

    \b
    Examples:
      voxloom send call.wav
      voxloom send calls/ --realtime --format jsonl
      voxloom send noisy.wav --model dtln --audio clean.wav
    """
    piped_scores = scores is not None and scores.path is None
    if piped_scores and style:
        raise click.UsageError("--format and --scores ark:- cannot share standard output")
    inputs = reading.inputs(arguments)
    sounds = {} if audio is None else recordings.plan(audio, inputs)
    inputs.protect([*sounds.values(), *(scores.paths if scores else [])])
    with remote.wrong_calls(), ExitStack() as stack:
        client = Client(
            str(server),
            model,
            keys=keys,
            insecure=insecure,
            buffer_seconds=_AHEAD,
            connect_timeout=timeout,
        )
        stack.enter_context(client)
        offer = client.describe()
        if audio is not None and not offer.audio:
            raise click.UsageError(f"{offer.name} makes no audio: --audio needs a model like dtln")
        archive = stack.enter_context(open_archive(scores)) if scores else None
        kind = (
            Printer
            if piped_scores
            else printer_for(style or "table", len(inputs.found), "send one")
        )
        printer = kind(offer.subject, several=len(inputs.found) > 1 or reading.channel == "split")
        sender = _Sender(client, inputs, reading, realtime, printer, archive, sounds)
        stack.callback(sender.abort)
        sender.run(jobs)
    if inputs.failures:
        sys.exit(1)


@dataclass(eq=False)
class _Source:
    """An input on its way. Its outputs are kept if `resources` closes without an error."""

    audio: AudioFile
    resources: ExitStack
    calls: dict[str, RemoteStream] = field(default_factory=dict)
    feeding: Iterator[bool] = field(default_factory=lambda: iter(()))
    matrices: dict[str, Matrix] = field(default_factory=dict)
    recording: Recording | None = None
    held: list[tuple[str, Event]] | None = None  # events, while the table is another input's
    frames: int = 0
    ended: int = 0  # of its streams
    late: bool = False  # whether that has been reported
    failure: AudioError | None = None


@dataclass
class _Sender:
    client: Client
    inputs: Inputs
    reading: Reading
    realtime: bool
    printer: Printer
    archive: Archive | None
    sounds: dict[str, Path]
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
                        self.inputs.fail(f"{item.source}: {error}")
                    elif full := error.code == "full" and bool(self.active):
                        waiting.appendleft(item)  # until one of our own has ended
                    else:
                        raise
            eager = [next(source.feeding, False) for source in self.active]
            for id, result in self.client.poll(0 if any(eager) else _PACKET / 4).items():
                self._deliver(str(id), result)
                full &= not result.final

    def abort(self) -> None:
        """Leave no output of an input that was not run to its end."""
        for source in self.active:
            source.resources.__exit__(AudioError, AudioError("interrupted"), None)

    def _start(self, item: Input) -> None:
        with ExitStack() as stack:
            audio = stack.enter_context(item.open(self.reading.raw))
            ids = stream_ids(item.id, audio.channels, self.reading.channel)
            source = _Source(audio, stack)
            live = self.realtime or (None if item.live else False)  # a pipe may be either
            with ExitStack() as undo:
                for id in ids:
                    source.calls[id] = self.client.open(id, audio.rate, "f32le", live=live)
                    undo.callback(source.calls[id].finish)
                undo.pop_all()
            if self.archive:  # they are stored as the stack unwinds, the last first
                source.matrices = {
                    id: stack.enter_context(self.archive.matrix(id)) for id in ids[::-1]
                }
            if path := self.sounds.get(item.id):
                opened = open_recording(path, audio.rate, len(ids))
                source.recording = stack.enter_context(opened)
            source.resources = stack.pop_all()
        source.feeding = self._feed(source, Reader(audio, self.reading.channel, item.live))
        if self.printer.in_turn and len(self.inputs.found) > 1:
            source.held = []
        else:
            self.printer.begin(audio.name, ids)
        self.active.append(source)
        self.by_id |= dict.fromkeys(ids, source)

    def _feed(self, source: _Source, reader: Reader) -> Iterator[bool]:
        """Yields between packets, saying whether the next could go at once."""
        rate, started = source.audio.rate, time.monotonic()
        try:
            for turn in reader.turns(round(rate * _PACKET) if self.realtime else rate):
                source.frames += turn.shape[1]
                while self.realtime and time.monotonic() < started + source.frames / rate:
                    yield False
                for call, samples in zip(source.calls.values(), turn, strict=True):
                    while not _taken(call, samples):
                        yield False
                yield True
                if source.failure:
                    break
        except AudioError as error:
            source.failure = error
        for call in source.calls.values():
            call.finish(wait=False)

    def _deliver(self, id: str, result: Result) -> None:
        source = self.by_id[id]
        for event in result.events:
            if event.type in PROVISIONAL:
                continue
            if source.held is None:
                self.printer.event(id, event)
            else:
                source.held.append((id, event))
        if source.matrices:
            source.matrices[id].append(result.scores)
        if source.recording and result.audio is not None:
            source.recording.append(list(source.calls).index(id), result.audio)
        if result.behind and not source.late:
            source.late = True
            report("warning", f"{source.audio.name}: the server is {result.behind:.1f} s behind")
        if result.error and not source.failure:
            source.failure = AudioError(f"{source.audio.name}: {result.error}")
        if result.final:
            del self.by_id[id]
            source.ended += 1
            if source.ended == len(source.calls):
                self._end(source)

    def _end(self, source: _Source) -> None:
        self.active.remove(source)
        if source.held is not None:
            self.printer.begin(source.audio.name, list(source.calls))
            for id, event in source.held:
                self.printer.event(id, event)
        self.printer.end(source.frames / source.audio.rate, whole=source.failure is None)
        try:
            with source.resources:
                if source.failure:
                    raise source.failure
        except AudioError as error:
            self.inputs.fail(error)


def _taken(call: RemoteStream, samples: Samples) -> bool:
    try:
        with collecting([]):  # the reader has warned of their scale, by the file's name
            call.feed(samples, timeout=0)
    except StreamError as error:
        if error.code != "overflow":
            raise
        return False
    return True
