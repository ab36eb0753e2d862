"""Audio files and pipes, of any length, as blocks of samples."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Self

import numpy as np

from voxloom.stream.audio import wav
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.opener import Opener
from voxloom.stream.audio.signatures import HEAD, is_known
from voxloom.stream.audio.sources import (
    ByteSource,
    Decoder,
    Depth,
    Samples,
)
from voxloom.stream.errors import AudioError

File = str | os.PathLike[str] | IO[bytes]


@dataclass(frozen=True)
class RawFormat:
    """What a header would have said."""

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
# What a folder is searched for.
SUFFIXES = (
    *(".wav", ".wave", ".flac", ".aif", ".aiff", ".aifc", ".au", ".snd", ".caf", ".w64", ".rf64"),
    *(".bwf", ".sph", ".nist", ".voc", ".raw", ".pcm", ".wv", ".ape", ".tta", ".shn", ".dss"),
    *(".ogg", ".oga", ".opus", ".spx", ".m4a", ".m4b", ".wma", ".amr", ".awb", ".3ga", ".mka"),
    *(".weba", ".webm", ".mp4", ".m4v", ".mov", ".3gp", ".3gpp", ".3g2", ".mkv", ".avi", ".wmv"),
    *(".asf", ".flv", ".ogv", ".mxf", ".vob"),
    *(*_RAW_SUFFIXES, *_CODEC_SUFFIXES, *_STREAM_SUFFIXES),
)


@dataclass
class AudioFile:
    """An open source of audio, which can be read once."""

    name: str
    decoder: Decoder
    resources: ExitStack = field(default_factory=ExitStack)

    @property
    def rate(self) -> int:
        return self.decoder.rate

    @property
    def channels(self) -> int:
        return self.decoder.channels

    @property
    def length(self) -> int | None:
        return self.decoder.length

    @property
    def depth(self) -> Depth:
        return self.decoder.depth

    def blocks(self, size: int = 1 << 15, exact: bool = False) -> Iterator[Samples]:
        """Arrays of (frames, channels) with up to `size` samples in all, full scale being 1.

        They are float32, unless they must be `exact` and the recording's samples need float64.
        A source that is cut short or damaged gives what it has, and then raises AudioError.
        """
        dtype = self.depth.dtype if exact else np.float32
        with naming(self.name):
            for block in self.decoder.blocks(max(size // self.channels, 1)):
                yield block if block.dtype == dtype else _cast(block, dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resources.close()


def _cast(block: Samples, dtype: type) -> Samples:
    with np.errstate(over="ignore", invalid="ignore"):  # The stream fails on such values later.
        return block.astype(dtype)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """The system's errors, as this input's."""
    try:
        yield
    except OSError as error:
        raise AudioError(f"{name}: {error.strerror or error}") from error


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
        source = resources.enter_context(closing(ByteSource(file, seekable)))
        suffix = path.suffix.lower()
        if raw := _raw_format(source, suffix, raw):
            decoder: Decoder = wav.Plain(
                source, wav.encoded(raw.rate, raw.channels, raw.encoding), name
            )
        elif not source.head(1):
            raise AudioError(f"{name}: it is empty")
        else:
            codec = _CODEC_SUFFIXES.get(suffix)
            opener = Opener(source, path if on_disk else None, track, codec)
            resources.enter_context(opener.resources)
            decoder = opener.open(name)
        resources.callback(decoder.close)
        if track and not decoder.has_tracks:
            raise AudioError(f"{name}: no audio track {track}: it has 1, counted from 0")
        return AudioFile(name, decoder, resources.pop_all())


def _raw_format(source: ByteSource, suffix: str, raw: RawFormat | None) -> RawFormat | None:
    """How to read a source that has no header. None if it has one, or nothing says how."""
    if usual := _RAW_SUFFIXES.get(suffix):  # s16le is what `raw` has when none was asked for
        raw = replace(raw, encoding=usual.encoding) if raw and raw.encoding == "s16le" else raw
        raw = raw or usual
    if not raw or suffix in (*_CODEC_SUFFIXES, *_STREAM_SUFFIXES) or is_known(source.head(HEAD)):
        return None
    return raw
