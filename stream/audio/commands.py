"""The audio that a shell command writes, as a line of a wav.scp may ask for."""

import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import replace

from voxloom.stream.audio.files import RawFormat, open_audio
from voxloom.stream.audio.sources import AudioFile, naming
from voxloom.stream.errors import AudioError


def open_command(line: str, raw: RawFormat | None, name: str, *, track: int | None) -> AudioFile:
    """It runs to its end first, since only its status tells whether the audio is whole."""
    with ExitStack() as resources, naming(name):
        output = resources.enter_context(tempfile.TemporaryFile())
        if status := subprocess.call(line, shell=True, stdin=subprocess.DEVNULL, stdout=output):
            raise AudioError(f"{name}: the command failed with status {status}")
        output.seek(0)
        audio = resources.enter_context(open_audio(output, raw, name, track=track))
        return replace(audio, resources=resources.pop_all())
