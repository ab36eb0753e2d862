"""`voxloom listen`: run a pipeline on the microphone."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import click
import numpy as np

from voxloom.stream import AudioError, Client, Hub, Pipeline, Result
from voxloom.stream.audio.microphone import Microphone, devices, find_device
from voxloom.stream.audio.reader import ChannelReader
from voxloom.stream.audio.sources import Samples
from voxloom.stream.corpus.listing import EventFilter
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.protocol import Offer
from voxloom.stream.processes import handling_stops
from voxloom.stream.results import PROVISIONAL
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.options import remote
from voxloom.tools.options.headings import SEGMENTS, SERVER, GroupedCommand
from voxloom.tools.options.pipelines import all_settings, load_pipeline, pipeline_options
from voxloom.tools.output.events import Jsonl, Printer
from voxloom.tools.output.formats import FORMATS, format_option
from voxloom.tools.output.ordering import EventOrder
from voxloom.tools.output.terminal import Bar, StatusLine, Styled, Tail, clock

_UNSET = click.core.ParameterSource.DEFAULT
_FLOOR = -60.0  # dB: the left end of the level meter


@click.command(cls=GroupedCommand, headings=[SEGMENTS, SERVER])
@click.option("-l", "--list-devices", is_flag=True, help="List the microphones, and exit.")
@click.option("-d", "--device", metavar="N|NAME", help="A microphone's number or part of its name.")
@click.option(
    "--channel", type=click.IntRange(0), metavar="N", help="Take this channel alone (from 0)."
)
@click.option(
    "--duration", type=click.FloatRange(0, min_open=True), metavar="S", help="Stop after so long."
)
@format_option(default="table on a terminal, otherwise jsonl")
@pipeline_options
@click.option(
    "-s",
    "--server",
    metavar="ADDRESS",
    callback=remote.parse_address,
    help="Run the model on this server.",
)
@remote.security_options
def command(
    list_devices: bool,
    device: str | None,
    channel: int | None,
    duration: float | None,
    style: str | None,
    model: str,
    settings: dict[str, object],
    server: Address | None,
    keys: str | None,
    insecure: bool,
    **decoder: float | None,
) -> None:
    """Run a model on the microphone until Ctrl-C, and print what it finds.

    \b
    Examples:
      voxloom listen
      voxloom listen --list-devices
      voxloom listen --model deepfilternet3+silero-vad+openwakeword:hey_jarvis
      voxloom listen --model sherpa:sherpa-onnx-streaming-zipformer-en-2023-06-26
      voxloom listen --model sherpa:FOLDER --set keywords="hey nova"
      voxloom listen --device USB --threshold 0.6 > events.jsonl
      voxloom listen --server tcp://127.0.0.1:5555
    """
    if list_devices:
        for each in devices():
            count = f"{each.channels} channel{'s' * (each.channels > 1)}"
            details = f"{each.system}, {count}, {each.rate} Hz{', default' * each.default}"
            click.echo(f"{each.number:3}  {printable(each.name)}  ({details})")
        return
    chosen = find_device(device)
    style = style or ("table" if sys.stdout.isatty() else "jsonl")
    # Every channel up to the chosen one has to be recorded; in mono a device may mix them.
    channels = 1 if channel is None else max(channel + 1, min(2, chosen.channels))
    with remote.wrong_calls(), ExitStack() as stack:
        hub: Hub | Client
        own = all_settings(settings, decoder) if server else {}
        if server:
            named = click.get_current_context().get_parameter_source("model") != _UNSET
            hub = Client(str(server), model if named else None, keys=keys, insecure=insecure)
            runs: Pipeline | Offer = remote.as_set(stack.enter_context(hub).describe(), own)
        else:
            runs = load_pipeline(model, settings, decoder)
            hub = stack.enter_context(runs.hub(slots=1))
        microphone = Microphone(chosen, sorted(runs.rates, reverse=True), channels)
        stages = EventFilter.of(runs).stages if isinstance(runs, Pipeline) else runs.subjects
        printer = FORMATS[style](runs.subject, several=False, stages=stages)
        listen(hub, microphone, printer, channel, duration or math.inf, own or None)


def listen(
    hub: Hub | Client,
    microphone: Microphone,
    printer: Printer,
    channel: int | None,
    duration: float,
    settings: Mapping[str, object] | None = None,
) -> None:
    """Feed the microphone to one stream of `hub`, through `open`, `feed`, `poll` and `finish`."""
    id, rate = "microphone", microphone.rate
    call = hub.open(id, rate=rate, encoding="f32le", settings=settings, want=["scores", "events"])
    meter = _LevelMeter(rate, scored=printer.subject != "words")
    failure = None

    def deliver(result: Result) -> None:
        meter.follow(result)
        for event in result.events:
            if event.type not in PROVISIONAL or isinstance(printer, Jsonl):
                order.take(0, event)

    with _stopped_by_signals(microphone), microphone:
        name = printable(microphone.name)
        click.echo(f"Listening to {name} at {rate} Hz. Ctrl-C stops.", err=True)
        order = EventOrder(printer, id, [id])
        try:
            reader = ChannelReader(microphone.audio(), channel, live=True)
            for (samples,) in reader.chunks(rate):
                if meter.frames + len(samples) >= duration * rate:
                    samples = samples[: round(duration * rate) - meter.frames]
                    microphone.stop()
                call.feed(samples)
                meter.hear(samples)
                while result := hub.poll(timeout=0).get(id):
                    deliver(result)
                    if result.error:
                        raise AudioError(f"{microphone.name}: {result.error}")
                meter.draw(microphone.lost)
        except AudioError as error:
            failure = error
        finally:
            meter.line.clear()
        result = call.finish()
        deliver(result)
    if result.error:
        failure = AudioError(f"{microphone.name}: {result.error}")
    order.end(meter.frames / rate, whole=failure is None)
    if microphone.gaps:
        gaps = f"{microphone.gaps} gap{'s' * (microphone.gaps > 1)}"
        report("error", f"{microphone.lost / rate:.3f} s of audio was lost, in {gaps}")
    if meter.frames and not meter.heard_any:
        report("warning", "the microphone gave only zeros: is it muted, or is recording denied?")
    if failure:
        raise failure
    if microphone.gaps:
        sys.exit(1)


@contextmanager
def _stopped_by_signals(microphone: Microphone) -> Iterator[None]:
    """The first signal ends the recording in order. A second has its usual effect."""

    def stop(*_: object) -> None:
        microphone.stop()
        handlers.close()

    with ExitStack() as handlers:
        handlers.enter_context(handling_stops(stop))
        yield


class _LevelMeter:
    """The time, the level and the latest score or the words so far, on one line."""

    def __init__(self, rate: int, scored: bool) -> None:
        self.line = StatusLine()
        self.frames = 0
        self.heard_any = False
        self._rate, self._scored = rate, scored
        self._partial = ""
        self._peak = 0.0
        self._score: float | None = None
        self._speaking = False

    def hear(self, samples: Samples) -> None:
        self.frames += len(samples)
        peak = float(np.abs(samples).max(initial=0))
        self.heard_any |= peak > 0
        self._peak = max(peak, self._peak * 0.001 ** (len(samples) / self._rate))  # 60 dB a second

    def follow(self, result: Result) -> None:
        if self._scored and result.scores.size:
            self._score = float(result.scores[-1].max())
        for event in result.events:
            if event.type in ("speech_start", "speech"):
                self._speaking = event.type == "speech_start"
            elif event.type in ("partial", "transcript"):
                self._partial = (event.type == "partial" and event.text) or ""

    def draw(self, lost: int) -> None:
        if not self.line.due:
            return
        level = 20 * math.log10(max(self._peak, 10 ** (_FLOOR / 20)))
        bar = Bar(1 - level / _FLOOR, "red" if level > -1 else "green")
        parts: list[str | Styled | Bar | Tail] = [f"  {clock(self.frames / self._rate)}"]
        parts += ["level", bar, f"{level:3.0f} dB"]
        if self._score is not None:
            parts += ["score", Bar(self._score), f"{self._score:.2f}"]
        if lost:
            parts.append(Styled(f"lost {lost / self._rate:.1f} s", "red"))
        state = Styled("speech" if self._speaking else " " * 6, "bold")
        self.line.show(*parts, state if self._scored and not self._partial else Tail(self._partial))
