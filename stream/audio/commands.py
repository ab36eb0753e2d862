"""The audio that a shell command writes, as a line of a wav.scp may ask for."""

import subprocess
import tempfile
from pathlib import Path

from voxloom.stream.audio.files import AudioFile, RawFormat, Span, open_audio
from voxloom.stream.errors import AudioError


def open_command(
    line: str, raw: RawFormat | None, name: str, *, span: Span | None, track: int | None
) -> AudioFile:
    with tempfile.NamedTemporaryFile() as output:
        status = subprocess.call(line, shell=True, stdin=subprocess.DEVNULL, stdout=output)
        if status:
            raise AudioError(f"{name}: the command failed with status {status}")
        return open_audio(Path(output.name), raw, name, span=span, track=track)
