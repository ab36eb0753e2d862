"""What is said when an optional package is missing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from voxloom.engine import system

# The package that each extra adds. Advice names it directly, which works however Voxloom itself
# was installed, and never sends pip to look for a project called voxloom.
_PACKAGES = {
    "cluster": "distributed",
    "gateway": "aiofastnet h11 multipart websockets zeroconf"
    + ("" if system.WINDOWS else " uvloop"),
    "litert": "ai-edge-litert",
    "livekit": "livekit-agents",
    "microphone": "sounddevice",
    "peers": "onnxruntime openvino soxr openwakeword==0.4.0 websockets vosk sherpa-onnx "
    "python-speech-features",
    "pipecat": "pipecat-ai",
    "plot": "matplotlib",
    "recognition": "numba",
    "turns": "onnxruntime",
    "whisper": "faster-whisper ctranslate2 safetensors",
}


class MissingExtraError(ImportError):
    """The message has the command that installs it."""


def advice(extra: str) -> str:
    python = system.quote(sys.executable or "python")
    return f"install the `{extra}` extra with: {python} -m pip install {_PACKAGES[extra]}"


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Goes round the imports of an extra's packages."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(f"{error}; {advice(extra)}", name=error.name) from error
