"""`python -m benchmarks whisper`: a long recording, beside faster-whisper's batched pipeline."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.accuracy import clips
from benchmarks.figures import OURS
from benchmarks.noises import RATE, noises
from voxloom.engine.graph.cells import Array
from voxloom.stream import Pipeline, catalogue
from voxloom.tools.bench.load import encoded
from voxloom.tools.bench.trials import one_core
from voxloom.tools.output.table import print_table
from voxloom.tools.scoring.error_rates import edits, normalized

Transcribe = Callable[[Array], str]

_SILENCE, _NOISE = 5, 600  # seconds
_WARM_UP = 420  # seconds, which fill a batch, so that its memory is in place
_PEERS = [(1, 8, False), (1, 4, False), (1, 8, True), (5, 8, False)]  # beam, batch, word times


@click.command()
@click.argument("speech", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", default="base", show_default=True, help="What follows `whisper:`.")
@click.option("--language", default="en", show_default=True, help="It is given to both.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def command(speech: Path, model: str, language: str, rounds: int) -> None:
    """Transcribe the clips in the folder SPEECH, joined by silences, and then noises.

    The folder's file `text` has each clip's name and words. The contenders take turns on one core,
    each in a new process, with the same 8-bit weights. Loading is not timed.

    \b
    Example:
      python -m benchmarks whisper clips/
    """
    if not (speech / "text").is_file():
        raise click.UsageError(f"{speech} is not a folder of clips with a file `text`")
    said, folder = clips(speech), catalogue.published(f"whisper:{model}", None).folder
    audio = np.concatenate(
        [np.pad(encoded(path, RATE, "s16le") / 32768, (0, _SILENCE * RATE)) for path in said]
    ).astype(np.float32)
    truth = normalized([word for words in said.values() for word in words])
    contenders = {f"{OURS}, word times": partial(_ours, model, language)}
    for beam, batch, timed in _PEERS:
        name = f"faster-whisper, beam {beam}, batch {batch}" + ", word times" * timed
        options = {"beam_size": beam, "batch_size": batch, "word_timestamps": timed}
        contenders[name] = partial(_peer, folder, language=language, **options)

    runs: dict[str, list[tuple[float, str]]] = {name: [] for name in contenders}
    with one_core():
        for name in [*contenders] * rounds:
            is_peer = not name.startswith(OURS)
            runs[name].append(_in_new_process(contenders[name], audio, is_peer))
    times = {name: statistics.median(x for x, _ in own) for name, own in runs.items()}
    rows = [[f"{len(audio) / RATE:.0f} s, {len(truth):,} words", "WER", "CPU s", "our cost"]]
    for name, taken in times.items():
        wer = edits(truth, normalized(runs[name][0][1].split())).wer
        rows.append(
            [name, f"{wer:.2%}", f"{taken:.1f}", f"{next(iter(times.values())) / taken:.2f}x"]
        )
    print_table(rows, "<>")
    click.echo("\nThe targets are a WER at most 1 point higher, and a cost of at most 1.1x.")

    sounds = np.concatenate([*noises(_NOISE / len(noises(1))).values()])
    count = len(_ours(model, "auto")(sounds).split())
    click.echo(f"{len(sounds) / RATE:.0f} s of silence, noise, tones and music gave {count} words.")


def _in_new_process(
    load: Callable[[], Transcribe], audio: Array, is_peer: bool
) -> tuple[float, str]:
    """Voxloom has CTranslate2 keep its buffers, so the peer gets room to keep a whole batch's."""
    key = "CT2_CPU_ALLOCATOR_CACHE_MB"
    os.environ.pop(key, None)
    os.environ.update({key: "4096"} if is_peer else {})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, load, audio).result()


def _timed(load: Callable[[], Transcribe], audio: Array) -> tuple[float, str]:
    transcribe = load()
    transcribe(audio[: _WARM_UP * RATE])
    start = time.process_time()
    text = transcribe(audio)
    return time.process_time() - start, text


def _ours(model: str, language: str) -> Transcribe:
    pipeline = Pipeline.load(f"whisper:{model}", settings={"language": language, "device": "cpu"})
    return lambda audio: " ".join(
        x.text or "" for x in pipeline.score(audio, RATE).events if x.type == "transcript"
    )


def _peer(folder: Path, **options: Any) -> Transcribe:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=1)
    pipeline = BatchedInferencePipeline(model)
    return lambda audio: "".join(x.text for x in pipeline.transcribe(audio, **options)[0])
