"""`python -m benchmarks recognition`: a Vosk model's speed, accuracy and costs, beside Vosk's."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np
import soundfile

from benchmarks.accuracy import Heard, accuracy, clips
from benchmarks.figures import OURS, Figure, show
from benchmarks.large import proportional
from benchmarks.signals import packets_of
from benchmarks.timing import race
from voxloom.engine.graph.cells import Array
from voxloom.stream import Client, Event, Pipeline, Word, extras
from voxloom.stream.net.worker.service import Limits
from voxloom.stream.server.supervisor import Supervisor
from voxloom.tools.bench.load import encoded
from voxloom.tools.bench.trials import one_core, serve
from voxloom.tools.output.table import print_table
from voxloom.tools.scoring.error_rates import edits

_PEER = "Vosk"
_TARGETS = {1: 3, 16: 4}  # by the number of streams
_PACKET, _TURN = 0.2, 10  # seconds, in which Vosk cuts whatever it is given; and packets
_DIFFERENCE = 0.15  # of the characters. Vosk differs from itself by 6% when its packets change.
_WORKERS, _PEERS, _CALL = 4, 2, 10  # the last is seconds
_RUNS = 3
_TIMED = 60  # seconds of a folder's clips

# It takes a model, a rate and a WAV file, and then stays until its input ends.
_PROGRAM = """
import sys, vosk
vosk.SetLogLevel(-1)
recognizer = vosk.KaldiRecognizer(vosk.Model(sys.argv[1]), int(sys.argv[2]))
recognizer.AcceptWaveform(open(sys.argv[3], "rb").read()[44:])
print(len(recognizer.FinalResult()), flush=True)
sys.stdin.read()
"""


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("speech", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--only",
    type=click.Choice(["speed", "accuracy", "start", "memory"]),
    multiple=True,
    help="Measure just this. May be repeated.",
)
def command(folder: Path, speech: Path, only: tuple[str, ...]) -> None:
    """Measure a Vosk model's FOLDER beside the vosk package, both at the model's own settings.

    SPEECH is a recording in the model's language, of a minute or so. For accuracy too, it is a
    folder of clips, whose file `text` has each one's name and words; their first minute is timed.
    Every stream goes through all of that, each from another place. Vosk has no batches, so it is
    timed on one stream, which is its best case. Memory is the proportional set size, on Linux.

    \b
    Example:
      python -m benchmarks recognition vosk-model-small-en-us-0.15 talk.wav
    """
    if not (speech / "text").is_file() and (speech.is_dir() or "accuracy" in only):
        raise click.UsageError(f"{speech} is not a folder of clips with a file `text`")
    with extras.needing("peers"):
        import vosk
    vosk.SetLogLevel(-1)
    pipeline = Pipeline.load(f"vosk:{folder}")
    rate = pipeline.rates[0]
    said = clips(speech) if speech.is_dir() else {}
    audio = [encoded(path, rate, "s16le") for path in said or [speech]]
    samples = np.concatenate(audio)[: _TIMED * rate if said else None]
    rows = [["", OURS, _PEER, "target"]]
    with one_core():
        if not only or "speed" in only:
            _speed(pipeline, vosk.KaldiRecognizer(vosk.Model(str(folder)), rate), samples)
        if said and (not only or "accuracy" in only):
            rows += _accuracy(pipeline, vosk, folder, audio, [*said.values()])
        if not only or "start" in only:
            rows += [_start(folder, rate), _opening(pipeline, vosk, folder)]
    if not only or "memory" in only:
        rows.append(_memory(folder, rate, samples[: _CALL * rate]))
    if rows[1:]:
        print_table(rows, "<>")


def _speed(pipeline: Pipeline, peer: Any, samples: Array) -> None:
    rate = pipeline.rates[0]
    packets = packets_of(samples, round(_PACKET * rate))
    ours = {count: _Streams(pipeline, count, packets) for count in _TARGETS}
    answers, times = list[str](), dict.fromkeys([*ours, 0], 0.0)

    def theirs(number: int) -> None:
        if peer.AcceptWaveform(packets[number]):
            answers.append(peer.Result())
        if number == len(packets) - 1:
            answers.append(peer.FinalResult())

    contenders = {count: streams.take for count, streams in ours.items()} | {0: theirs}
    for first, key in itertools.product(range(0, len(packets), _TURN), contenders):
        start = time.process_time()
        for number in range(len(packets))[first : first + _TURN]:
            contenders[key](number)
        times[key] += (time.process_time() - start) / (len(packets) * _PACKET * 1000)

    expected = " ".join(json.loads(answer)["text"] for answer in answers).split()
    difference = max(edits(expected, streams.words).cer for streams in ours.values())
    if not expected:
        raise click.ClickException(f"{_PEER} heard no word: give speech in the model's language")
    if difference > _DIFFERENCE:
        raise click.ClickException(f"{_PEER}: {difference:.0%} of the characters differ")
    figures = [
        Figure(f"{n} stream{'s' * (n > 1)}", {OURS: times[n] / n, _PEER: times[0]}, target=target)
        for n, target in _TARGETS.items()
    ]
    show(figures, unit="CPU ms a second of speech")
    click.echo(f"{difference:.1%} of the characters differ from {_PEER}'s.\n")


class _Streams:
    """They go through the packets together. `words` are those of the one that starts first."""

    def __init__(self, pipeline: Pipeline, count: int, packets: Sequence[bytes]) -> None:
        self._hub, self._packets, self.words = pipeline.hub(count), packets, list[str]()
        self._streams = [self._hub.open(id, pipeline.rates[0]) for id in range(count)]

    def take(self, number: int) -> None:
        count = len(self._packets)
        for id, stream in enumerate(self._streams):
            stream.feed(self._packets[(number + id * count // len(self._streams)) % count])
        results = [result for id, result in self._hub.poll().items() if id == 0]
        if number == count - 1:
            results.append([stream.finish() for stream in self._streams[::-1]][-1])
            self._hub.close()
        self.words += (word.text for result in results for word in _words(result.events))


def _words(events: Iterable[Event]) -> list[Word]:
    return [word for x in events if x.type == "transcript" for word in x.words or ()]


def _accuracy(
    pipeline: Pipeline, vosk: Any, folder: Path, audio: list[Array], said: list[list[str]]
) -> Iterator[list[str]]:
    """Each clip is a stream of its own."""
    rate, model = pipeline.rates[0], vosk.Model(str(folder))

    def ours(clip: Array) -> Heard:
        return [(x.text, x.confidence or 0) for x in _words(pipeline.score(clip, rate).events)]

    def theirs(clip: Array) -> Heard:
        peer, packets = vosk.KaldiRecognizer(model, rate), packets_of(clip, round(_PACKET * rate))
        peer.SetWords(True)
        answers = [*(peer.Result() for x in packets if peer.AcceptWaveform(x)), peer.FinalResult()]
        return [(x["word"], x["conf"]) for y in answers for x in json.loads(y).get("result", [])]

    both = [accuracy(zip(said, map(hear, audio), strict=True)) for hear in (ours, theirs)]
    yield [f"WER of {len(audio)} clips", *(f"{x.wer:.1%}" for x in both), ""]
    yield ["AUC of confidences", *(f"{x.auc:.3f}" for x in both), f"{_PEER}'s less 0.03"]
    yield ["their calibration error", *(f"{x.miscalibration:.3f}" for x in both), ""]


def _start(folder: Path, rate: int) -> list[str]:
    """Of a whole process, for half a second of silence."""
    with tempfile.NamedTemporaryFile(suffix=".wav") as clip:
        soundfile.write(clip.name, np.zeros(rate // 2, np.int16), rate)
        ours = [sys.executable, "-m", "voxloom.tools", "score", f"-mvosk:{folder}", clip.name]

        def run(command: list[str]) -> Any:
            return lambda: subprocess.run(command, input=b"", capture_output=True, check=True)

        times = race({OURS: run(ours), _PEER: run(_peer(folder, rate, clip.name))}, 0, _RUNS)
    return ["a second start, s", *(f"{x:.2f}" for x in times.values()), "under 1.5"]


def _opening(pipeline: Pipeline, vosk: Any, folder: Path) -> list[str]:
    rate, model, opened = pipeline.rates[0], vosk.Model(str(folder)), list[object]()
    with pipeline.hub(_RUNS) as hub:
        contenders = {
            OURS: lambda: opened.append(hub.open(len(opened), rate)),
            _PEER: lambda: opened.append(vosk.KaldiRecognizer(model, rate)),
        }
        times = race(contenders, 0, _RUNS)
    return ["opening a stream, ms", *(f"{x * 1000:.2f}" for x in times.values()), "under 5"]


def _memory(folder: Path, rate: int, samples: Array) -> list[str]:
    """When every process has recognised a call."""
    with Supervisor() as supervisor:
        with Client(str(serve(supervisor, [f"vosk:{folder}"], Limits(), _WORKERS))) as client:
            streams = [client.open(id, rate) for id in range(_WORKERS)]
            if len({stream.worker for stream in streams}) < _WORKERS:
                raise click.ClickException("the calls were not spread over all the workers")
            for stream in streams:
                stream.feed(samples.tobytes())
            for stream in streams:
                stream.finish()
        ours = sum(proportional(child.process.pid) for child in supervisor.children[-_WORKERS:])
    with tempfile.NamedTemporaryFile(suffix=".wav") as clip, ExitStack() as stack:
        soundfile.write(clip.name, samples, rate)
        command, pipe = _peer(folder, rate, clip.name), subprocess.PIPE
        peers = [
            stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
            for _ in range(_PEERS)
        ]
        if not all(peer.stdout and peer.stdout.readline() for peer in peers):
            raise click.ClickException(f"{_PEER} failed")
        theirs = sum(proportional(peer.pid) for peer in peers)
    work = f"{_WORKERS} workers, and {_PEERS} of {_PEER}'s processes, MB"
    return [work, f"{ours:.0f}", f"{theirs:.0f}", f"under {_PEER}"]


def _peer(folder: Path, rate: int, clip: str) -> list[str]:
    return [sys.executable, "-c", _PROGRAM, str(folder), str(rate), clip]
