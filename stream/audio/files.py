"""Audio files and pipes, of any length, as blocks of samples. This picks the decoder."""

import functools
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Self

import numpy as np

from voxloom.stream.audio import wav
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.sources import (
    ByteSource,
    Decoder,
    Part,
    SampleFormat,
    Samples,
    UnreadableError,
    is_known,
    kind_of,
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
_RAW_SAMPLES = {"s16le": SampleFormat("integer", 16), "f32le": SampleFormat("float", 32)}
_CODEC_SUFFIXES = {".g722": "g722", ".g729": "g729", ".gsm": "gsm"}
# From a pipe, libsndfile's formats go to FFmpeg only in the codecs on which the two agree.
_SHARED = ("aiff", "au", "caf", "nistsphere", "wav")
_AGREED = ("pcm", "adpcm_ima_wav", "mp3")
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
    def sample_format(self) -> SampleFormat:
        return self.decoder.sample_format

    def blocks(self, size: int = 1 << 15, exact: bool = False) -> Iterator[Samples]:
        """Arrays of (frames, channels) with up to `size` samples in all, full scale being 1.

        They are float32, unless they must be `exact` and the recording's samples need float64.
        A source that is cut short or damaged gives what it has, and then raises AudioError.
        """
        dtype = self.sample_format.dtype if exact else np.float32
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
        decoder = _uncompressed(source, name, suffix, raw)
        decoder = decoder or _encoded(source, name, suffix, path if on_disk else None, track)
        resources.callback(decoder.close)
        if track and not decoder.has_tracks:
            raise AudioError(f"{name}: no audio track {track}: it has 1, counted from 0")
        return AudioFile(name, decoder, resources.pop_all())


def _uncompressed(
    source: ByteSource, name: str, suffix: str, raw: RawFormat | None
) -> Decoder | None:
    head = source.head(16)
    if wav.is_wav(head):
        layout = wav.read_header(source, name)
        return wav.Plain(source, layout, name) if layout else None
    if usual := _RAW_SUFFIXES.get(suffix):  # s16le is what `raw` has when none was asked for
        raw = replace(raw, encoding=usual.encoding) if raw and raw.encoding == "s16le" else raw
        raw = raw or usual
    if raw and not is_known(head) and suffix not in (*_CODEC_SUFFIXES, *_STREAM_SUFFIXES):
        encoding = ENCODINGS[raw.encoding]
        stored = _RAW_SAMPLES.get(raw.encoding, SampleFormat())
        layout = wav.Layout(raw.rate, raw.channels, encoding.width, encoding.decode, stored)
        return wav.Plain(source, layout, name)
    if not head:
        raise AudioError(f"{name}: it is empty")
    return None


def _encoded(
    source: ByteSource, name: str, suffix: str, path: Path | None, track: int | None
) -> Decoder:
    """Each library is imported when it is needed: PyAV takes a tenth of a second."""
    head = source.head(48)
    kind, format = kind_of(head), None if is_known(head) else _CODEC_SUFFIXES.get(suffix)
    plain = not kind and not head.startswith(b"ID3") and suffix not in _STREAM_SUFFIXES
    if source.seekable and (plain or kind in (*_SHARED, "flac")) and not _is_joined(source, path):
        with suppress(UnreadableError):
            return _sndfile(source, path, name)

    from voxloom.stream.audio.media import Media

    # An MP4 in fragments is read in order: seeking, FFmpeg would drop another that is joined to it.
    indexed = source.seekable and kind == "mov" and b"mvex" not in source.head(4096)
    try:
        media = Media(source, name, track, format, seeking=indexed)
        disputed = media.format in _SHARED and not media.codec.startswith(_AGREED)
        if source.seekable or not (disputed or media.format == "w64"):  # or a cut would not show
            return media
        media.close()
    except UnreadableError:
        if source.seekable:
            return Media(source, name, track, format, seeking=True)
        if not is_known(head):  # raw audio from a live source has no end to wait for
            raise
    source.on_disk()  # what cannot be read as it arrives is read once it has ended
    return _encoded(source, name, suffix, None, track)


def _is_joined(source: ByteSource, path: Path | None) -> bool:
    """libsndfile would read only the first part."""
    if path:
        return _file_is_joined(path.absolute(), path.stat().st_ctime_ns)
    return Part(source).is_followed()


@functools.lru_cache(maxsize=8)  # since each span of a file asks again
def _file_is_joined(path: Path, changed: int) -> bool:
    with path.open("rb") as file, closing(ByteSource(file, True)) as source:
        return Part(source).is_followed()


def _sndfile(source: ByteSource, path: Path | None, name: str) -> Decoder:
    from voxloom.stream.audio.sndfile import SoundFile

    head = source.head(1024)
    # A few formats are told by the name alone. For one name, soundfile would insist on a rate.
    if path and path.suffix.lower() != ".raw":
        return SoundFile(os.fsencode(path), head, name)
    return SoundFile(source.on_disk(), head, name)
