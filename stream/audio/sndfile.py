"""The files that libsndfile reads exactly, and can seek in: FLAC, ADPCM, ALAC and the like."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import soundfile

from voxloom.stream.audio import wav
from voxloom.stream.audio.cursor import SHORTEST
from voxloom.stream.audio.headers import AudioHeader
from voxloom.stream.audio.sources import (
    BLOCK_BYTES,
    AudioFile,
    DamageError,
    Decode,
    Depth,
    Samples,
    cut_short,
    stands_in,
)
from voxloom.stream.errors import AudioError

# libsndfile mends the length of a file that is cut short, and admits it only in its log.
_LOGGED_FRAMES = re.compile(r"(?:Frames|Cols)\s*: (\d+)")
_LOGGED_BYTES = re.compile(r"(?:BODY :|Data length) (\d+) \(?should be (\d+)")
_RARE = ("AVR", "MAT4", "MAT5", "MPC2K")  # the formats whose log has such a count
_SDS_HEADER, _SDS_BLOCK, _MAT4_HEADERS = 21, 127, 48  # bytes
_PROBE = 4096  # bytes of silence, which make a header a file


def open_sndfile(file: str | bytes | int, name: str) -> AudioFile | None:
    """Opens a path or a descriptor. If it cannot, it returns None and leaves the file unmoved."""
    with ExitStack() as undo:
        if isinstance(file, int):
            undo.callback(os.lseek, file, os.lseek(file, 0, os.SEEK_CUR), os.SEEK_SET)
            os.lseek(file, 0, os.SEEK_SET)
            file = os.dup(file)  # libsndfile closes one that it cannot read.
        try:
            sound = undo.enter_context(soundfile.SoundFile(file))
        except soundfile.LibsndfileError:
            return None
        if sound.format == "OGG" or sound.subtype.startswith("MPEG"):  # It may stop half way.
            return None
        undo.pop_all()
    decode, depth = partial(_decode, sound, name, 0), _depth(sound.subtype)
    audio = AudioFile(name, sound.samplerate, sound.channels, decode, sound.frames, depth)
    audio.resources.enter_context(sound)
    if sound.seekable() and not stands_in(sound.frames):
        audio.seek = partial(_seek, sound, name)
    sound.seekable = lambda: False  # Otherwise soundfile would seek after each read.
    return audio


def _seek(sound: soundfile.SoundFile, name: str, frame: int) -> Decode:
    try:
        return partial(_decode, sound, name, sound.seek(min(frame, sound.frames)))
    except soundfile.LibsndfileError as error:
        raise AudioError(f"{name}: cut short before {frame / sound.samplerate:.3f} s") from error


def _decode(sound: soundfile.SoundFile, name: str, position: int, frames: int) -> Iterator[Samples]:
    frames = min(frames, BLOCK_BYTES // (4 * sound.channels))  # A read that fails is lost whole.
    dtype, fault = np.dtype(_depth(sound.subtype).dtype).name, None
    try:
        while len(block := sound.read(frames, dtype, always_2d=True)):
            position += len(block)
            yield block
    except soundfile.LibsndfileError as error:
        cause = str(error.error_string).removeprefix("Error : ").rstrip(".")
        fault = f"cut short or damaged after {position / sound.samplerate:.3f} s: {cause}"
    if fault := fault or _check_length(sound, position):
        raise DamageError(f"{name}: {fault}", position / sound.samplerate)


def _check_length(sound: soundfile.SoundFile, count: int) -> str | None:
    """Says what is wrong with a file that ended after `count` frames, if anything is."""
    log, seconds = sound.extra_info, count / sound.samplerate
    logged = _LOGGED_FRAMES.findall(log) if sound.format in _RARE else []
    announced = max([sound.frames, *map(int, logged)])
    if count < announced and not stands_in(announced):
        return cut_short(seconds, announced / sound.samplerate)
    if any(int(stated) > int(held) for stated, held in _LOGGED_BYTES.findall(log)):
        return f"cut short after {seconds:.3f} s"
    if (surplus := _surplus(sound)) < 0:
        return f"cut short: it lacks the last {-surplus:,} bytes that its header announces"
    if surplus >= SHORTEST:
        cause = f"what follows {seconds:.3f} s is neither audio nor known metadata"
        return f"{cause}; {surplus:,} bytes of it were not read"
    return None


def _surplus(sound: soundfile.SoundFile) -> int:
    """Counts the bytes beyond the announced size, in the formats where libsndfile ignores it."""
    log = sound.extra_info
    if sound.format == "SDS" and (block := re.search(r"Samples/Block *: (\d+)", log)):
        announced = _SDS_HEADER + _SDS_BLOCK * -(-sound.frames // int(block[1]))
    elif sound.format == "MAT4":
        names = sum(len(name) + 1 for name in re.findall(r"Name *: (.*)", log))
        width = _depth(sound.subtype).bits // 8
        announced = _MAT4_HEADERS + names + sound.frames * sound.channels * width
    else:
        return 0
    return int(size[1]) - announced if (size := re.search(r"Length : (\d+)", log)) else 0


def pcm_format(header: AudioHeader) -> wav.PcmFormat | None:
    """Returns the format of the samples of AIFF, CAF, AU or SPHERE, or None if compressed."""
    with tempfile.TemporaryFile() as file:  # In memory, a damaged header would print tracebacks.
        file.write(header.rewritten(_PROBE) + bytes(_PROBE))
        file.seek(0)
        try:
            info = soundfile.info(os.dup(file.fileno()))
        except soundfile.LibsndfileError:
            return None
    rate, channels, subtype = info.samplerate, info.channels, info.subtype
    if encoding := {"ULAW": "mulaw", "ALAW": "alaw"}.get(subtype):
        return wav.encoded(rate, channels, encoding)
    if subtype.startswith(("PCM", "FLOAT", "DOUBLE")):
        order = "<" if info.endian == "LITTLE" else ">"
        return wav.linear(rate, channels, _depth(subtype), order, signed=subtype == "PCM_S8")
    return None


def _depth(subtype: str) -> Depth:
    if lossless := re.fullmatch(r"(?:D?PCM|ALAC|DWVW)_[SU]?(\d+)", subtype):
        return Depth("integer", int(lossless[1]))
    bits = {"FLOAT": 32, "DOUBLE": 64}.get(subtype)
    return Depth("float", bits) if bits else Depth()
