"""`voxloom send`: stream recordings to a server."""

import sys
import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

import click

from voxloom.stream.audio.sources import Samples
from voxloom.stream.corpus.job import Input, JobSettings, stream_ids
from voxloom.stream.corpus.listing import Watermark
from voxloom.stream.corpus.reading import OpenInput
from voxloom.stream.errors import AudioError, StreamError, warn
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.blocking import Client, RemoteStream
from voxloom.stream.net.protocol import Offer
from voxloom.stream.outputs import discard
from voxloom.stream.recordings import GATED_CHANNELS, Recording
from voxloom.stream.results import PROVISIONAL, Result
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.options import remote
from voxloom.tools.options.audio import Reading, audio_options
from voxloom.tools.options.far_end import FarEndOptions, far_end_options
from voxloom.tools.options.headings import READING, SAVING, SERVER, GroupedCommand
from voxloom.tools.options.overwrite import overwrite_option
from voxloom.tools.options.settings import set_option
from voxloom.tools.options.speakers import dialogue_style, speakers_option, split
from voxloom.tools.output import recordings
from voxloom.tools.output.archives import Archive, SpooledMatrix, Target, open_archive
from voxloom.tools.output.events import Printer
from voxloom.tools.output.formats import format_option, printer_for
from voxloom.tools.output.ordering import EventOrder
from voxloom.tools.scoring.outputs import Outputs

_AHEAD = 10  # seconds of a stream that are read before their results have come
_PACKET = 0.02  # seconds, in real time


@click.command(cls=GroupedCommand, headings=[SERVER, SAVING, READING])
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
@speakers_option
@recordings.saving_options
@overwrite_option
@remote.model_option
@set_option
@remote.server_options
@remote.timeout_option
@audio_options
@far_end_options
def command(
    arguments: tuple[str, ...],
    realtime: bool,
    jobs: int,
    style: str | None,
    speakers: tuple[str, ...],
    scores: Target | None,
    audio: str | None,
    keep_video: bool,
    bits: str | None,
    mono: bool,
    model: str | None,
    settings: dict[str, object],
    server: Address,
    keys: str | None,
    insecure: bool,
    timeout: float,
    reading: Reading,
    played: FarEndOptions,
) -> None:
    """Stream audio to a server, and print what it finds.

    Inputs and outputs are those of `voxloom score`, in the order in which results come.

    \b
    Examples:
      voxloom send call.wav
      voxloom send calls/ --realtime --format jsonl
      voxloom send noisy.wav --model dtln --audio clean.wav
      voxloom send call.wav --set hotwords=@names.txt
    """
    if (style := dialogue_style(style, speakers)) == "dialogue":
        reading = split(reading)
    piped_scores = scores is not None and scores.path is None
    if piped_scores and style:
        raise click.UsageError("--format and --scores ark:- cannot share standard output")
    if (bits or mono) and audio is None:
        raise click.UsageError("--bits and --mono need --audio")
    where = Outputs(scores=scores, audio=audio, bits=bits, mono=mono, keep_video=keep_video)
    inputs = reading.inputs(arguments, where.without_own)
    reading = replace(reading, channel=played.attach(inputs, reading.channel))
    where.plan(inputs)
    Inputs().protect([], [*where.sounds.values()])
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
        offer = remote.as_set(client.describe(), settings)
        played.check(offer.far_end)
        where.check_model(offer.name, offer.subject, offer.audio, bool(offer.stages))
        archive = stack.enter_context(open_archive(scores)) if scores else None
        kind = printer_for(style or "table", len(inputs.found), "send one")
        several = len(inputs.found) > 1 or reading.channel == "split"
        kind = Printer if piped_scores else kind
        printer = kind(offer.subject, several, stages=offer.subjects, speakers=speakers)
        job = JobSettings(reading.raw, reading.channel)
        sender = _Sender(client, offer, settings, inputs, job, where, printer, archive, realtime)
        stack.enter_context(closing(sender)).run(jobs)
    if inputs.failures:
        sys.exit(1)


@dataclass(eq=False)
class _Upload:
    """An input on its way."""

    source: OpenInput
    resources: ExitStack  # Its outputs are kept if this closes without an error.
    order: EventOrder
    calls: dict[str, RemoteStream]
    scored: list[str]  # the calls whose events and scores are the input's
    denoised: list[str]  # the calls whose audio is written; they may be the same
    matrices: list[SpooledMatrix]
    recording: Recording | None
    feeding: Iterator[bool] = field(init=False)
    watermark: Watermark | None = None  # of a live input's channels, which cannot wait for its end
    frames: int = 0
    late: bool = False  # whether that has been reported
    failure: str | None = None  # of a call


@dataclass
class _Sender:
    """Sends several inputs at a time, and prints and saves what comes back."""

    client: Client
    offer: Offer
    own: dict[str, object]  # the settings of each stream
    inputs: Inputs
    settings: JobSettings
    where: Outputs
    printer: Printer
    archive: Archive | None
    realtime: bool
    active: list[_Upload] = field(default_factory=list)
    by_id: dict[Hashable, _Upload] = field(default_factory=dict)  # of the calls that are open
    unknown: set[str | None] = field(default_factory=set)  # the words that have been reported

    def run(self, jobs: int) -> None:
        waiting, full = deque(self.inputs.found), False
        while waiting or self.active:
            while waiting and len(self.active) < jobs and not full:
                each = waiting.popleft()
                try:
                    self._start(each)
                except AudioError as error:
                    self.inputs.fail(error)
                except StreamError as error:
                    if error.code in ("id", "rate"):
                        self.inputs.fail(f"{each.name}: {error}")
                    elif full := error.code == "full" and bool(self.active):
                        waiting.appendleft(each)  # until one of our own has ended
                    else:
                        raise
            eager = [next(upload.feeding, False) for upload in self.active]
            for id, result in self.client.poll(0 if any(eager) else _PACKET / 4).items():
                self._deliver(str(id), result)
                full &= not result.final
            for upload in self.active:
                if upload.watermark:
                    done = min(upload.calls[id].polled_seconds() for id in upload.scored)
                    upload.order.release(upload.watermark.at(done))

    def close(self) -> None:
        """Leave no output of an input that was not run to its end."""
        for upload in self.active:
            discard(upload.resources)

    def _start(self, each: Input) -> None:
        path, live = self.where.sounds.get(each.id), each.live
        item = each.item(
            live=live, audio=path and str(path), bits=self.where.bits, mono=self.where.mono
        )
        with ExitStack() as stack:
            source = stack.enter_context(closing(OpenInput(item, self.settings)))
            _warn(source)
            if source.error:
                raise AudioError(source.error)
            ids = stream_ids(each.id, source.streams, self.settings.channel)
            denoised, recording = [], None
            if path:  # Speech and words are found once, in the mix, and audio keeps its channels.
                denoised = [f"{each.id} (channel {n})" for n in range(source.channels)] or ids
                if len(denoised) > 1 and self.offer.gated_audio:
                    raise AudioError(f"{each.name}: {GATED_CHANNELS}")
                recording = stack.enter_context(
                    item.record(source.rate, len(denoised), source.depth)
                )
            matrices = self.archive.matrices(ids, stack) if self.archive else []
            calls = self._open(source, ids, denoised)
            wait = self.printer.one_at_a_time and len(self.inputs.found) > 1
            order = EventOrder(self.printer, each.name, ids, wait)
            files = stack.pop_all()
        upload = _Upload(source, files, order, calls, ids, denoised, matrices, recording)
        if len(ids) > 1 and (live or self.realtime) and not wait and self.offer.lag:
            upload.watermark = Watermark(self.offer.lag)
        upload.feeding = self._feed(upload)
        self.active.append(upload)
        self.by_id |= dict.fromkeys(calls, upload)

    def _open(
        self, source: OpenInput, scored: list[str], denoised: list[str]
    ) -> dict[str, RemoteStream]:
        """Open all of an input's calls, or none. One that wants no audio is not warned about it."""
        live = self.realtime or (None if source.item.live else False)  # A pipe may be either.
        calls = {}
        with ExitStack() as undo:
            for id in dict.fromkeys(scored + denoised):
                want = ["events", *["scores"] * (id in scored), *["audio"] * (id in denoised)]
                calls[id] = self.client.open(
                    id,
                    source.rate,
                    "f32le",
                    settings=self.own or None,
                    want=want,
                    live=live,
                    far_end="interleaved" if source.item.far_end else False,
                )
                undo.callback(calls[id].finish)
            undo.pop_all()
        return calls

    def _feed(self, upload: _Upload) -> Iterator[bool]:
        """Yields between packets, saying whether the next could go at once."""
        source, calls, started = upload.source, upload.calls.values(), time.monotonic()
        while not upload.failure:
            chunk = source.take(round(source.rate * _PACKET) if self.realtime else source.rate)
            _warn(source)
            upload.frames += len(chunk.samples[0])
            while self.realtime and time.monotonic() < started + upload.frames / source.rate:
                yield False
            for call, samples in zip(calls, [*chunk.samples, *chunk.channels], strict=True):
                while not _taken(call, samples):
                    yield False
            yield True
            if chunk.last:
                break
        for call in calls:
            call.finish(wait=False)

    def _deliver(self, id: str, result: Result) -> None:
        upload = self.by_id[id]
        stream, name = list(upload.calls).index(id), upload.source.item.name
        for event in result.events:
            if event.type == "unknown_word":  # Every call has the same phrases.
                if event.label not in self.unknown:
                    upload.order.take(stream, event)
                self.unknown.add(event.label)
            elif event.type == "warning" or (id in upload.scored and event.type not in PROVISIONAL):
                upload.order.take(stream, event)
        if upload.watermark:
            upload.watermark.take(stream, result.events)
        if stream < len(upload.matrices):
            upload.matrices[stream].append(result.scores)
        if upload.recording and id in upload.denoised and result.audio is not None:
            upload.recording.append(upload.denoised.index(id), result.audio)
        if result.behind and not upload.late:
            upload.late = True
            report("warning", printable(f"{name}: the server is {result.behind:.1f} s behind"))
        if result.error and not upload.failure:
            upload.failure = f"{name}: {result.error}"
        if result.final:
            del self.by_id[id]
            if not any(self.by_id.get(call) is upload for call in upload.calls):
                self._end(upload)

    def _end(self, upload: _Upload) -> None:
        self.active.remove(upload)
        failure = upload.failure or upload.source.error  # A call's came earlier in the audio.
        upload.order.end(upload.frames / upload.source.rate, whole=not failure)
        try:
            with upload.resources:
                if failure:
                    raise AudioError(failure)
        except AudioError as error:
            self.inputs.fail(error)


def _warn(source: OpenInput) -> None:
    while source.notices:
        warn(source.notices.pop(0))


def _taken(call: RemoteStream, samples: Samples) -> bool:
    try:
        call.feed(samples, timeout=0)
    except StreamError as error:
        if error.code != "overflow":
            raise
        return False
    return True
