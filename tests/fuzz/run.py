"""Fuzz one parser with atheris: `run.py TARGET FOLDER [libFuzzer's options]`."""

import sys
from pathlib import Path

import atheris

name, folder, *options = sys.argv[1:]
# Numba cannot compile instrumented code.
KERNELS = [
    f"voxloom.stream.recognition.{path.stem}"
    for path in Path(__file__).parents[2].glob("stream/recognition/*.py")
    if "@kernel" in path.read_text()
]
with atheris.instrument_imports(include=["voxloom"], exclude=KERNELS):
    from fuzz.targets import TARGETS

    target, seeds = TARGETS[name]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        Path(folder, f"seed-{number}").write_bytes(seed)
        target(seed)  # which imports, and so instruments, the parser

atheris.Setup([sys.argv[0], folder, f"-artifact_prefix={folder}-", "-timeout=60", *options], target)
atheris.Fuzz()
