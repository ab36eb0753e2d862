"""`python -m benchmarks start`: how long a user waits for the first result."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import soundfile

from voxloom.engine.storage import home
from voxloom.stream import Pipeline
from voxloom.tools.output.table import print_table

_RUNS = 5


@click.command()
@click.argument("name", default="silero-vad")
def command(name: str) -> None:
    """Time a whole `voxloom score` of ten seconds of audio, without and with cached code.

    \b
    Example:
      python -m benchmarks start silero-vad
    """
    pipeline = Pipeline.load(name)  # fetches the weights
    with tempfile.TemporaryDirectory() as folder:
        cache, clip = Path(folder, "home"), Path(folder, "clip.wav")
        shutil.copytree(home(), cache, ignore=shutil.ignore_patterns("code"))
        soundfile.write(clip, np.random.default_rng(0).normal(0, 0.05, 160_000), 16000)
        score = [sys.executable, "-m", "voxloom.tools", "score", "--model", name, str(clip)]
        output = ["--audio", str(Path(folder, "out.wav"))] if pipeline.makes_audio else []

        def run(cold: bool) -> float:
            if cold:
                shutil.rmtree(cache / "code", ignore_errors=True)
            start = time.perf_counter()
            environment = os.environ | {"VOXLOOM_HOME": str(cache)}
            subprocess.run([*score, *output], env=environment, capture_output=True, check=True)
            return time.perf_counter() - start

        times = [statistics.median(run(cold) for _ in range(_RUNS)) for cold in (True, False)]
    row = f"voxloom score, {name}", *(f"{seconds:.2f}" for seconds in times)
    print_table([("seconds", "cold", "warm"), row], "<>")
