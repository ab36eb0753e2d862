"""Audio files and pipes, of any length, as blocks of samples."""

import io
import os
import stat
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from voxloom.stream.audio import wav
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.opener import Opener
from voxloom.stream.audio.signatures import HEAD, is_known
from voxloom.stream.audio.sources import AudioFile, ByteSource, naming
from voxloom.stream.errors import AudioError

File = str | os.PathLike[str] | IO[bytes]


@dataclass(frozen=True)
class RawFormat:
    """The format of audio that has no header."""

    rate: int
    encoding: str = "s16le"
    channels: int = 1

    def __post_init__(self) -> None:
        if self.encoding not in ENCODINGS:
            raise AudioError(f"unknown encoding {self.encoding!r}: use {', '.join(ENCODINGS)}")
        if self.rate < 1 or not 1 <= self.channels <= wav.MAX_CHANNELS:
            raise AudioError(f"raw audio cannot have {self.channels} channels at {self.rate} Hz")


# Telephony's files have no header, and their suffix says what they hold.
_RAW_SUFFIXES = {
    **dict.fromkeys((".ulaw", ".mulaw", ".ul", ".ulw", ".pcmu"), RawFormat(8000, "mulaw")),
    **dict.fromkeys((".alaw", ".al", ".alw", ".pcma"), RawFormat(8000, "alaw")),
    **dict.fromkeys((".sln", ".slin"), RawFormat(8000)),
    **{f".sln{kHz}": RawFormat(kHz * 1000) for kHz in (12, 16, 24, 32, 48, 96, 192)},
    ".sln44": RawFormat(44100),
}
_CODEC_SUFFIXES = {".g722": "g722", ".g729": "g729", ".gsm": "gsm"}
# These may begin with no signature, but are never raw samples.
_STREAM_SUFFIXES = (
    *(".mp3", ".mp2", ".aac", ".ac3", ".eac3"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
)
# A folder is searched for files with these suffixes.
SUFFIXES = (
    *(".wav", ".wave", ".flac", ".aif", ".aiff", ".aifc", ".au", ".snd", ".caf", ".w64", ".rf64"),
    *(".bwf", ".sph", ".nist", ".voc", ".raw", ".pcm", ".wv", ".ape", ".tta", ".shn", ".dss"),
    *(".ogg", ".oga", ".opus", ".spx", ".m4a", ".m4b", ".wma", ".amr", ".awb", ".3ga", ".mka"),
    *(".weba", ".webm", ".mp4", ".m4v", ".mov", ".3gp", ".3gpp", ".3g2", ".mkv", ".avi", ".wmv"),
    *(".asf", ".flv", ".ogv", ".mxf", ".vob"),
    *(*_RAW_SUFFIXES, *_CODEC_SUFFIXES, *_STREAM_SUFFIXES),
)


def open_audio(
    given: File, raw: RawFormat | None = None, name: str | None = None, *, track: int | None = None
) -> AudioFile:
    """Open a path, or standard input for "-". An open file is read from where it stands.

    `raw` describes audio that has no header. `track` counts a file's audio tracks from 0.
    """
    if given == "-":
        name = name or "standard input"
        if sys.stdin is None:
            raise AudioError(f"{name}: it is closed")
        given = sys.stdin.buffer
    if isinstance(given, io.TextIOBase):
        raise TypeError('audio is not text: open the file with mode "rb"')
    own = os.fspath(given) if isinstance(given, str | os.PathLike) else getattr(given, "name", "")
    path = Path(own if isinstance(own, str) else "")
    name = name or (own if path.name else "the file")
    if "\0" in name:
        raise AudioError(f"{name!r}: not a file name")
    with ExitStack() as resources, naming(name):
        if isinstance(given, str | os.PathLike):
            file: IO[bytes] = resources.enter_context(path.open("rb"))
            seekable = on_disk = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        else:
            file, seekable, on_disk = given, getattr(given, "seekable", bool)(), False
        source, suffix = ByteSource(file, seekable, resources), path.suffix.lower()
        if raw := _raw_format(source, suffix, raw):
            audio = wav.open_pcm(source, wav.encoded(raw.rate, raw.channels, raw.encoding), name)
        elif not source.read_at(0, 1):
            raise AudioError(f"{name}: it is empty")
        else:
            opener = Opener(source, path if on_disk else None, track, _CODEC_SUFFIXES.get(suffix))
            resources.enter_context(opener.resources)
            audio = opener.open(name)
        if track and not audio.has_tracks:
            raise AudioError(f"{name}: no audio track {track}: it has 1, counted from 0")
        return replace(audio, resources=resources.pop_all())


def open_command(line: str, raw: RawFormat | None, name: str, *, track: int | None) -> AudioFile:
    """Open what a shell command writes, once its exit status shows that the audio is whole."""
    with ExitStack() as resources, naming(name):
        output = resources.enter_context(tempfile.TemporaryFile())
        if status := subprocess.call(line, shell=True, stdin=subprocess.DEVNULL, stdout=output):
            raise AudioError(f"{name}: the command failed with status {status}")
        output.seek(0)
        audio = resources.enter_context(open_audio(output, raw, name, track=track))
        return replace(audio, resources=resources.pop_all())


def _raw_format(source: ByteSource, suffix: str, raw: RawFormat | None) -> RawFormat | None:
    """Returns the format of a source with no header, or None if it has one or none is known."""
    if usual := _RAW_SUFFIXES.get(suffix):  # The suffix overrides the default, s16le.
        raw = replace(raw, encoding=usual.encoding) if raw and raw.encoding == "s16le" else raw
        raw = raw or usual
    if not raw or suffix in (*_CODEC_SUFFIXES, *_STREAM_SUFFIXES):
        return None
    return None if is_known(source.read_at(0, HEAD)) else raw
