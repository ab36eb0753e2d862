"""Containers and compressed audio, which FFmpeg's libraries decode through PyAV."""

import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import av
from av.container import InputContainer

from voxloom.stream.audio.joined import Member, Sound, conformed
from voxloom.stream.audio.signatures import is_known
from voxloom.stream.audio.sources import (
    AudioFile,
    ByteSource,
    DamageError,
    Depth,
    Samples,
    UnreadableError,
)
from voxloom.stream.audio.tracks import AudioTrack
from voxloom.stream.errors import AudioError, warn

_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
# These kinds are not the names of demuxers. FFmpeg tells AC-3 from E-AC-3 by itself.
_DEMUXERS: dict[str | None, str | None] = {"m2ts": "mpegts", "ac3": None, "ircam": None}
# These allow only formats that hold their own audio, and no protocol that opens anything else.
OPTIONS = {
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,dv,eac3,flac,flv,g722,g729,"
    "gsm,ilbc,loas,matroska,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,"
    "tta,voc,w64,wav,wtv,wv",
    "protocol_whitelist": "none",
    "formatprobesize": "32768",  # Raw audio from a live source is soon refused.
}


def open_media(
    source: ByteSource,
    member: Member,
    name: str,
    number: int | None,
    codec: str | None,
    seeking: bool,
) -> AudioFile:
    """Opens track `number` of a member, at the rate and with the channels that it starts with.

    Unless `seeking`, the source is read in order, so that a file and a pipe give the same samples.
    """
    source.seek(0)
    with ExitStack() as undo:
        file = undo.enter_context(_file_object(source, seeking))
        try:
            container = undo.enter_context(closing(_open(file, member, codec)))
            stream = choose_track(container, number)
            track = AudioTrack(container, stream, member, compare=number is None)
            sounds = undo.enter_context(closing(track.sounds()))
            if not (first := next(sounds, None)):
                raise UnreadableError(track.fault or "no audio in it can be decoded")
        except (av.FFmpegError, AudioError) as error:
            kind = type(error) if isinstance(error, AudioError) else UnreadableError
            raise kind(f"{name}: {_cause(error)}") from None
        resources = undo.pop_all()
    rate, channels = _own_rate(stream, first), first.samples.shape[1]

    def all_sounds() -> Iterator[Sound]:
        with resources:
            yield first
            try:
                yield from sounds
            except (av.FFmpegError, AudioError) as error:
                track.fail(f"after {track.seconds:.3f} s: {_cause(error)}")

    def decode(frames: int) -> Iterator[Samples]:
        source.forget()
        yield from conformed(all_sounds(), rate, channels, frames, name)
        if track.fault:
            raise DamageError(f"{name}: {track.fault}", track.intact)
        for warning in track.warnings.values():
            warn(f"{name}: {warning}")

    length, depth = round(track.announced * rate) or None, depth_of(stream)
    return AudioFile(
        name, rate, channels, decode, length, depth, has_tracks=True, resources=resources
    )


@contextmanager
def _file_object(source: ByteSource, seeking: bool) -> Iterator[SimpleNamespace]:
    """Wraps a source for PyAV. What interrupts a read ends the file, and is raised on exit."""
    interrupts: list[BaseException] = []

    # PyAV would swallow Ctrl-C in a callback. A generator is inside its `try` from the first step.
    def reads() -> Generator[bytes, int]:
        try:
            size = yield b""
            while True:
                size = yield source.read1(size)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            interrupts.append(error)
        while True:
            yield b""

    def seek(offset: int, whence: int) -> int:
        try:
            return source.seek(offset, whence)
        except (OSError, OverflowError, ValueError):  # A damaged index can ask for any place.
            return -1

    next(reader := reads())
    file = SimpleNamespace(read=reader.send)
    if seeking:
        file.seek, file.tell = seek, source.tell
    try:
        yield file
    finally:
        if interrupts:
            raise interrupts.pop()


def _open(file: object, member: Member, codec: str | None) -> InputContainer:
    kind, has_header = member.kind, is_known(member.head)
    demuxer = codec if codec and not has_header else _DEMUXERS.get(kind, kind)
    try:
        return av.open(file, "r", demuxer, container_options=OPTIONS, metadata_errors="ignore")
    except av.FFmpegError:
        if kind or has_header:
            raise
        raise UnreadableError(
            "not in a known audio format (samples with no header need a rate and encoding, "
            "and a playlist is never followed)"
        ) from None


def choose_track(container: InputContainer, number: int | None) -> av.AudioStream:
    tracks = container.streams.audio
    if not tracks and container.streams.video:
        raise AudioError("this video has no sound")
    if not tracks:
        raise UnreadableError("it holds no audio")
    if number is None:
        number = next((n for n, x in enumerate(tracks) if x.disposition & x.disposition.default), 0)
    if number >= len(tracks):
        raise AudioError(f"no audio track {number}: it has {len(tracks)}, counted from 0")
    if not tracks[number].codec_context:
        raise UnreadableError("its audio is in a codec that FFmpeg cannot decode")
    return tracks[number]


def _cause(error: Exception) -> str:
    return "cut short or damaged" if isinstance(error, av.FFmpegError) else str(error)


def _own_rate(stream: av.AudioStream, first: Sound) -> int:
    """FFmpeg decodes all Opus at 48 kHz, but its header has the rate that was recorded."""
    header = stream.codec_context.extradata or b""
    if not header.startswith(b"OpusHead"):
        return first.rate
    recorded = int.from_bytes(header[12:16], "little") or first.rate
    return next((rate for rate in _OPUS_RATES if rate >= recorded), first.rate)


def depth_of(stream: av.AudioStream) -> Depth:
    context = stream.codec_context
    name, decoded, header = context.name, context.format, context.extradata or b""
    if pcm := re.match(r"pcm_([suf])(\d+)", name):
        return Depth("float" if pcm[1] == "f" else "integer", int(pcm[2]))
    # DTS is seldom lossless, though it can be.
    if not (decoded and context.codec.lossless) or name in ("dca", "dts"):
        return Depth()
    if decoded.name.startswith(("flt", "dbl")):
        return Depth("float", decoded.bits)
    # FFmpeg widens 24 bits to 32, and PyAV does not say when. More than 24 is rare.
    if name == "flac" and len(header) == 34:
        return Depth("integer", (int.from_bytes(header[12:14]) >> 4 & 31) + 1)
    return Depth("integer", min(decoded.bits, 24))
