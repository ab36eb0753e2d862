"""`python -m benchmarks transducers`: a streaming transducer, beside sherpa-onnx at its best."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np
import soundfile

from benchmarks.accuracy import clips
from benchmarks.figures import OURS, Figure, show
from benchmarks.hearing import BEAM, RATE, Hearing, Row, read, words_of
from benchmarks.signals import packets_of
from benchmarks.timing import Key, race
from voxloom.engine.graph.cells import Array
from voxloom.stream import Hub, Pipeline, extras
from voxloom.stream.catalogue import sherpa_files
from voxloom.tools.bench.trials import one_core
from voxloom.tools.options.settings import set_option
from voxloom.tools.output.table import print_table
from voxloom.tools.scoring.error_rates import edits

if TYPE_CHECKING:
    from benchmarks.peers.sherpa import Sherpa

_PEER = "sherpa-onnx"
_ROOT = Path(__file__).resolve().parents[1]
_DATA = _ROOT.parent / "shared" / "data"
_ACCURACY = "words", "confidences", "hotwords", "keywords"  # methods of `Hearing`
_ROWS = "start", "memory", "tokens", "live", "file", *_ACCURACY
_STREAMS, _BATCHES = 32, (1, 8, 16, 32)
_PACKET, _TURN = RATE // 10, 16  # samples, as in its microphone examples; and packets
_DIFFERENCE = 0.15  # of the characters, beyond what 8 bits do to the peer itself
_CALLS, _RUNS = 100, 3

# Each takes a number of calls, a WAV file and the model, and runs the calls together.
_OUR_CALLS = """
import sys, voxloom.stream
count, audio = int(sys.argv[1]), open(sys.argv[2], "rb").read()[44:]
hub = voxloom.stream.Pipeline.load(sys.argv[3]).hub(count)
streams = [hub.open(id, 16000) for id in range(count)]
for at in range(0, len(audio), 3200):
    for stream in streams:
        stream.feed(audio[at : at + 3200])
    hub.poll()
"""
_THEIR_CALLS = """
import sys
from benchmarks.peers.sherpa import Sherpa, live
count, audio = int(sys.argv[1]), open(sys.argv[2], "rb").read()[44:]
packets = [audio[at : at + 3200] for at in range(0, len(audio), 3200)]
list(live(Sherpa(*sys.argv[4:]).listener(4), [packets] * count, int(sys.argv[3])))
"""

Calls = Sequence[Sequence[bytes]]  # the packets of each
Live = Callable[[Calls], Iterator[list[str]]]

_folder = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("folder", type=_folder, default=_DATA / "models/zipformer")
@click.option(
    "--audio",
    type=_folder,
    default=_DATA / "audio",
    help="The folder that holds librispeech/ and commands/.",
)
@click.option(
    "--only", type=click.Choice(_ROWS), multiple=True, help="Measure just this. May be repeated."
)
@click.option(
    "--clips",
    "count",
    type=click.IntRange(1),
    default=60,
    show_default=True,
    help="How many clips of read speech, and of each command, to take.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(1, 600),
    default=16,
    show_default=True,
    help="The length of each live stream. The long file is eight times that.",
)
@set_option
def command(
    folder: Path,
    audio: Path,
    only: tuple[str, ...],
    count: int,
    seconds: float,
    settings: Mapping[str, object],
) -> None:
    """Measure the transducer in FOLDER beside sherpa-onnx, on one core and on the same files.

    Those are the .int8 files, where the folder has them. Live streams come in packets of 100 ms,
    and give partial results and endpoints. Against our 32 streams, sherpa-onnx has its best batch
    of 1, 8, 16 or 32. Both are timed in turns, by CPU time. The row `tokens` compares greedy
    searches on the float files. --set applies to the rows of accuracy. Memory is a process's peak.

    \b
    Examples:
      python -m benchmarks transducers
      python -m benchmarks transducers --only hotwords --set hotword_bonus=0.7
      python -m benchmarks transducers sherpa-onnx-streaming-zipformer-en-2023-06-26 --only live
    """
    with extras.needing("peers"):
        from benchmarks.peers.sherpa import Sherpa
    chosen, name, files = only or _ROWS, f"sherpa:{folder}", _files(folder)
    floats = [x if Path(x := each.replace(".int8", "")).exists() else each for each in files]
    speech = [*map(read, islice(clips(audio / "librispeech"), count))]
    joined, rows = np.concatenate(speech), list[Row]()
    with one_core(), tempfile.TemporaryDirectory() as scratch:
        # These come first, since a child's peak of memory starts from its parent's.
        soundfile.write(clip := f"{scratch}/clip.wav", joined[:RATE], RATE)
        if "start" in chosen:
            rows += _starts(name, files, clip, home=f"{scratch}/home")
        if "memory" in chosen:
            rows.append(_memory(name, files, clip))
        if "tokens" in chosen:
            rows.append(_tokens(f"sherpa:{floats[1]}", Sherpa(*floats), speech))
        figures = list[Figure]()
        for beam in (BEAM, 1) if "live" in chosen else ():
            calls = _calls(joined, _STREAMS, seconds)
            figures += _live(name, Sherpa(*files), Sherpa(*floats), beam, calls)
        show(figures, unit="CPU ms a second of speech")
        if "file" in chosen:
            show([_file(name, *_calls(joined, 1, 8 * seconds))], unit="CPU ms a second of speech")
    if wanted := [row for row in _ACCURACY if row in chosen]:
        hearing = Hearing(Pipeline.load(name, settings), Sherpa(*files), audio, count)
        rows += chain.from_iterable(getattr(hearing, row)() for row in wanted)
    if rows:
        print_table([["", OURS, _PEER, "target"], *rows], "<>")


def _files(folder: Path) -> list[str]:
    """List the tokens, the encoder, the predictor and the joiner that `sherpa:` runs."""
    names = [sherpa_files.Name(path.name) for path in folder.iterdir()]
    try:
        choice = sherpa_files.choose(names, None, str(folder))
    except ValueError as error:
        raise click.ClickException(f"{folder}: {error}") from None
    if len(choice.networks) < 3 or choice.tokens is None:
        raise click.ClickException(f"{folder}: {choice.lack or 'it is not a transducer'}")
    return [str(folder / name) for name in (choice.tokens, *choice.networks)]


def _starts(name: str, files: list[str], clip: str, home: str) -> list[Row]:
    """Time whole processes on a second of speech, with nothing cached and then with everything."""
    ours, theirs = ["-m", "voxloom.tools", "score", "-m", name, clip], ["-c", _THEIR_CALLS, "1"]
    (first, peak), *later = (_process(*ours, VOXLOOM_HOME=home) for _ in range(1 + _RUNS))
    times, peaks = zip(*(_process(*theirs, clip, "1", *files) for _ in range(_RUNS)), strict=True)
    again, usual = statistics.median(taken for taken, _ in later), statistics.median(times)
    return [
        ["a first start, s", f"{first:.1f}", f"{usual:.1f}", "under 20"],
        ["its memory, MB", f"{peak:.0f}", f"{min(peaks):.0f}", "under 1500"],
        ["a later start, s", f"{again:.2f}", f"{usual:.2f}", "under 2"],
    ]


def _memory(name: str, files: list[str], clip: str) -> Row:
    """What a batch needs to work in counts too, shared among the calls."""
    from benchmarks.peers.sherpa import Sherpa

    def each(program: str, *model: str, runs: int) -> str:
        one, many = (
            min(_process("-c", program, str(count), clip, *model)[1] for _ in range(runs))
            for count in (1, 1 + _CALLS)
        )
        return f"{(many - one) / _CALLS:.2f}"

    with ProcessPoolExecutor(1) as child:  # Reading the encoder here would raise our peak.
        batch = _STREAMS if child.submit(Sherpa(*files).takes_batches).result() else 1
    ours = each(_OUR_CALLS, name, runs=2)  # The first may have to compile.
    theirs = each(_THEIR_CALLS, str(batch), *files, runs=1)
    return ["each further call, MB", ours, theirs, "under 4"]


def _process(*arguments: str, **variables: str) -> tuple[float, float]:
    """Run Python, and give its seconds and its peak of megabytes."""
    start, command, environment = time.perf_counter(), sys.executable, os.environ | variables
    with subprocess.Popen(
        [command, *arguments], cwd=_ROOT, env=environment, stdout=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise click.ClickException("a measured process failed")
    return time.perf_counter() - start, usage.ru_maxrss * (sys.platform == "darwin" or 1024) / 1e6


def _tokens(name: str, peer: "Sherpa", speech: Sequence[Array]) -> Row:
    """Each clip ends in silence, so that the two cannot differ in how they pad it."""
    pipeline = Pipeline.load(name, {"beam": 1, "endpoint_ms": None, "max_utterance_s": 300})
    padded = [np.pad(clip, (0, 2 * RATE)) for clip in speech]
    ours = (words_of(pipeline.score(clip, RATE).events) for clip in padded)
    texts = zip(map(" ".join, ours), map(" ".join, peer.words(padded, 1)), strict=True)
    same = sum(x.startswith(y) or y.startswith(x) for x, y in texts)
    title = f"clips with the same greedy tokens, on {'.int8' if '.int8' in name else 'float'} files"
    return [title, str(same), str(len(speech)), "" if ".int8" in name else "all"]


def _calls(speech: Array, count: int, seconds: float) -> Calls:
    """Start each call at another place."""
    size = round(seconds * RATE)
    starts = (id * len(speech) // count for id in range(count))
    return [packets_of(np.resize(np.roll(speech, -at), size), _PACKET) for at in starts]


def _live(name: str, peer: "Sherpa", exact: "Sherpa", beam: int, calls: Calls) -> list[Figure]:
    from benchmarks.peers.sherpa import live

    pipeline, listener = Pipeline.load(name, {"beam": beam}), peer.listener(beam)
    batches = _BATCHES if peer.takes_batches() else (1,)
    with pipeline.hub(1) as one, pipeline.hub(len(calls)) as many:
        contenders: dict[Any, tuple[Live, Calls]] = {
            (OURS, 1): (functools.partial(_ours, one), calls[:1]),
            (OURS, len(calls)): (functools.partial(_ours, many), calls),
            **{(_PEER, n): (functools.partial(live, listener), calls[:n]) for n in batches},
        }
        times, words = _in_turns(contenders)
    if words[OURS, 1] != words[OURS, len(calls)]:
        raise click.ClickException("a stream's words changed when it was in a batch")
    expected = [*chain.from_iterable(live(exact.listener(beam), calls[:1]))]
    ours, theirs = (edits(expected, words[who, 1]).cer for who in (OURS, _PEER))
    if not expected or ours > theirs + _DIFFERENCE:
        raise click.ClickException(f"{_PEER}: {ours:.0%} of the characters differ")
    best = min(batches, key=lambda batch: times[_PEER, batch])
    search = f"a beam of {beam}" if beam > 1 else "greedy"
    return [
        Figure(
            f"{search}, {count} stream{'s' * (count > 1)}",
            {OURS: times[OURS, count], _PEER: times[_PEER, batch]},
            notes={_PEER: f"batch {batch}"},
        )
        for count, batch in [(1, 1), (len(calls), best)]
    ]


def _ours(hub: Hub, calls: Calls) -> Iterator[list[str]]:
    """Give each call its next packet, and then the words that the first call has finished."""
    streams = [hub.open(id, RATE) for id in range(len(calls))]

    def poll() -> list[str]:
        words = []
        while results := hub.poll():
            words += words_of(results[0].events) if 0 in results else []
        return words

    for packets in zip(*calls, strict=True):
        for stream, packet in zip(streams, packets, strict=True):
            stream.feed(packet)
        yield poll()
    for stream in streams:
        stream.finish(wait=False)
    yield poll()


def _in_turns(
    contenders: Mapping[Key, tuple[Live, Calls]],
) -> tuple[dict[Key, float], dict[Key, list[str]]]:
    """Give each one's CPU seconds for a millisecond of one call, and its first call's words."""
    for live, calls in contenders.values():
        list(live([packets[:_TURN] for packets in calls]))  # to warm it up
    running = {key: live(calls) for key, (live, calls) in contenders.items()}
    times, words = dict.fromkeys(running, 0.0), {key: list[str]() for key in running}
    while running:
        for key, steps in list(running.items()):
            start, calls = time.process_time(), contenders[key][1]
            turn = list(islice(steps, _TURN))
            times[key] += (time.process_time() - start) / _milliseconds(*calls)
            words[key] += chain.from_iterable(turn)
            if not turn:
                del running[key]
    return times, words


def _file(name: str, packets: Sequence[bytes]) -> Figure:
    pipeline, samples = Pipeline.load(name), np.frombuffer(b"".join(packets), np.int16)
    with pipeline.hub(1) as hub:
        contenders: dict[str, Callable[[], list[str]]] = {
            OURS: lambda: words_of(pipeline.score(samples, RATE).events),
            "live": lambda: [*chain.from_iterable(_ours(hub, [packets]))],
        }
        if contenders[OURS]() != contenders["live"]():
            raise click.ClickException("a file's words differ from those of the live stream")
        times = race(contenders, 0, _RUNS, time.process_time)
    times = {key: taken / _milliseconds(packets) for key, taken in times.items()}
    return Figure(f"a file of {len(samples) / RATE:.0f} s", times, target=2)


def _milliseconds(*calls: Sequence[bytes]) -> float:
    return sum(map(len, calls)) * _PACKET * 1000 / RATE
