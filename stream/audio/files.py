"""Audio files and pipes, of any length, as blocks of samples."""

import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np

from voxloom.stream.audio import wav
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.wav import Samples
from voxloom.stream.errors import AudioError, warn

# libsndfile mends the length of a file that is cut short, and admits it only in its log.
_LOGGED_CUT = re.compile(
    r"^\s*(?:data|SSND|Data Size|riff)\s*: (\d+) \(should be (\d+)\)"
    r"|lacks an end-of-stream bit|without an End-Of-Stream flag",
    re.MULTILINE,
)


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


class Span(NamedTuple):
    """A part of a recording, in seconds. Read as audio, its own times start from 0."""

    start: float = 0.0
    end: float | None = None
    channel: int | None = None  # None is all of them


@dataclass
class AudioFile:
    """An open source of audio, which can be read once."""

    name: str
    rate: int
    channels: int
    _blocks: Callable[[int], Iterator[Samples]]
    length: int | None = None  # frames, as far as can be told without reading them
    _resources: ExitStack = field(default_factory=ExitStack)

    def blocks(self, size: int = 1 << 15) -> Iterator[Samples]:
        """Arrays of (frames, channels) with up to `size` samples in all, full scale being 1.

        A source that is cut short or damaged gives what it has, and then raises AudioError.
        """
        try:
            yield from self._blocks(max(size // self.channels, 1))
        except OSError as error:
            raise AudioError(f"{self.name}: {error.strerror or error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()


def open_audio(
    source: str | Path,
    raw: RawFormat | None = None,
    name: str | None = None,
    *,
    span: Span | None = None,
    track: int | None = None,
) -> AudioFile:
    """Open a file, or standard input for "-". `raw` describes audio that has no header.

    `track` counts a file's audio tracks from 0.
    """
    piped = source == "-"
    name = name or ("standard input" if piped else str(source))
    if piped and sys.stdin is None:
        raise AudioError(f"{name}: it is closed")
    if "\0" in name:
        raise AudioError(f"{name!r}: not a file name")
    with ExitStack() as resources:
        try:
            path = None if piped else Path(source)
            file = resources.enter_context(path.open("rb")) if path else sys.stdin.buffer
            audio = _open(cast(BufferedIOBase, file), path, name, raw, resources)
        except OSError as error:
            raise AudioError(f"{name}: {error.strerror or error}") from error
        if track:
            raise AudioError(f"{name}: no audio track {track}: it has 1, counted from 0")
        if span:
            audio._blocks = partial(_within, audio._blocks, span, audio.rate)
            audio.channels = audio.channels if span.channel is None else 1
        audio._resources = resources.pop_all()
        return audio


def _within(
    blocks: Callable[[int], Iterator[Samples]], span: Span, rate: int, frames: int
) -> Iterator[Samples]:
    start, end = (
        round(span.start * rate),
        sys.maxsize if span.end is None else round(span.end * rate),
    )
    for block in blocks(frames):
        if len(part := block[max(start, 0) : end]):
            yield part if span.channel is None else part[:, [span.channel]]
        start, end = start - len(block), end - len(block)
        if end <= 0:
            return


def _open(
    file: BufferedIOBase, path: Path | None, name: str, raw: RawFormat | None, resources: ExitStack
) -> AudioFile:
    status = path.stat() if path else None
    length = status.st_size if status and stat.S_ISREG(status.st_mode) else None
    # A pipe cannot be read again, so its header is kept in case libsndfile has to take over.
    copy = resources.enter_context(tempfile.SpooledTemporaryFile(wav.BLOCK_BYTES))  # noqa: SIM115

    def read(count: int) -> bytes:
        data = file.read(count)
        if length is None:
            copy.write(data)
        return data

    magic = read(12)
    if wav.is_wav(magic):
        if layout := wav.read_header(read, magic, name, length):
            return _plain(file, layout, name, length)
    elif raw and not magic.startswith((b"fLaC", b"OggS")):
        encoding = ENCODINGS[raw.encoding]
        layout = wav.Layout(raw.rate, raw.channels, encoding.width, encoding.decode)
        return _plain(file, layout, name, length, magic)
    if not magic:
        raise AudioError(f"{name}: it is empty")
    # libsndfile ignores the length in a SPHERE header.
    sphere = magic.startswith(b"NIST") and re.search(rb"sample_count -i (\d+)", read(1012))
    announced = int(sphere[1]) if sphere else 0
    source: bytes | int
    if path and length is not None:
        source = os.fsencode(path)  # a few formats are told by the name alone
        if path.suffix.lower() == ".raw":  # for which soundfile would insist on a rate
            source = resources.enter_context(path.open("rb", 0)).fileno()
    elif wav.is_wav(magic) or _has_signature(magic):
        shutil.copyfileobj(file, copy)
        copy.flush()
        source = copy.fileno()
        os.lseek(source, 0, os.SEEK_SET)
    else:  # raw audio from a live source has no end to wait for
        raise _not_audio(name)
    sound = resources.enter_context(_open_encoded(source, name))
    blocks = partial(_decode, sound, name, announced)
    return AudioFile(name, sound.samplerate, sound.channels, blocks, sound.frames)


def _plain(
    file: BufferedIOBase, layout: wav.Layout, name: str, length: int | None, start: bytes = b""
) -> AudioFile:
    blocks = partial(wav.read_blocks, file, layout, name, start)
    frames = length and length // (layout.width * layout.channels)
    return AudioFile(name, layout.rate, layout.channels, blocks, frames)


def _has_signature(magic: bytes) -> bool:
    known = (b"fLaC", b"OggS", b"ID3", b"FORM", b".snd", b"caff", b"riff", b"NIST")
    mp3 = len(magic) > 1 and magic[0] == 0xFF and magic[1] & 0xE6 == 0xE2
    return mp3 or magic.startswith(known)


def _not_audio(name: str) -> AudioError:
    return AudioError(
        f"{name}: not in a known audio format (samples with no header need a rate and encoding)"
    )


def _open_encoded(source: bytes | int, name: str) -> Any:
    import soundfile

    try:
        # libsndfile closes a descriptor that it cannot read, whatever it is told.
        sound = soundfile.SoundFile(os.dup(source) if isinstance(source, int) else source)
    except soundfile.LibsndfileError as error:
        if error.code in (1, 7):  # not recognised; 7 is what its MP3 reader says for that
            raise _not_audio(name) from error
        raise AudioError(f"{name}: cannot be read: {_cause(error)}") from error
    # soundfile seeks after each read where it can, which costs MP3 its bit reservoir.
    sound.seekable = lambda: False
    return sound


def _decode(sound: Any, name: str, announced: int, frames: int) -> Iterator[Samples]:
    import soundfile

    count, rate = 0, sound.samplerate
    frames = min(frames, wav.BLOCK_BYTES // (4 * sound.channels))  # a read that fails is lost whole
    try:
        while len(block := sound.read(frames, "float32", always_2d=True)):
            count += len(block)
            yield block
    except soundfile.LibsndfileError as error:
        raise AudioError(
            f"{name}: cut short or damaged after {count / rate:.3f} s: {_cause(error)}"
        ) from error
    announced = announced or sound.frames
    if count < announced and not wav.stands_in(announced):
        cut = wav.cut_short(name, count, announced, rate)
        if sound.format != "MP3":
            raise cut
        warn(f"{cut}, though an MP3's length may be an estimate")
    for match in _LOGGED_CUT.finditer(sound.extra_info):
        if not match[1] or (int(match[1]) > int(match[2]) and not wav.stands_in(int(match[1]))):
            raise AudioError(f"{name}: cut short after {count / rate:.3f} s")


def _cause(error: Any) -> str:
    return str(error.error_string).removeprefix("Error : ").rstrip(".")


def mono(blocks: Iterable[Samples], name: str, channel: int | None = None) -> Iterator[Samples]:
    """One channel, counted from 0, or else the mean of them all. Warns if they cancel."""
    apart = together = 0.0  # energies: equal for unrelated channels, whatever their levels
    frames, warned = 0, False

    def warn_if_cancelled() -> bool:
        if cancelled := together < apart / 10:
            advice = "pick one channel, or split them"
            warn(f"{name}: its channels cancel when mixed; {advice}")
        return cancelled

    for block in blocks:
        count = block.shape[1]
        if channel is not None and not 0 <= channel < count:
            raise AudioError(f"{name}: no channel {channel}: it has {count}, counted from 0")
        if channel is not None or count == 1:
            yield np.ascontiguousarray(block[:, channel or 0])
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            total = block[:, 0].astype(np.float64)
            for column in block.T[1:]:  # in one order, so that the bits do not depend on blocks
                total += column
            apart += float(np.square(block, dtype=np.float64).sum())
            together += float(np.square(total).sum())
        frames += len(block)
        if frames >= 1 << 16:  # a live source may never end
            warned = warned or warn_if_cancelled()
        yield (total / count).astype(np.float32)
    if not warned:
        warn_if_cancelled()
