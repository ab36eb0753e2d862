"""A copy of a video with new sound. All its other packets are copied, and none is decoded."""

import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO, cast

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.stream import Disposition, Stream

from voxloom.engine.graph.cells import Array
from voxloom.engine.storage import path_of
from voxloom.stream.audio.media import OPTIONS, choose_track, depth_of
from voxloom.stream.audio.tracks import origin
from voxloom.stream.errors import AudioError, warn
from voxloom.stream.outputs import open_output
from voxloom.stream.recordings import VIDEOS, OutputDepth, Recording

_BIT_RATES = 96_000, 256_000  # the least and the most for each channel of lossy sound
_DRIFT = 0.5  # seconds by which the new sound may end apart from the old
_MUXING = {
    "fflags": "+bitexact",  # Matroska's ids would be random, so that no two runs agree.
    "max_interleave_delta": "1000000",  # No more than a second of packets waits for a subtitle.
    "strict": "unofficial",  # MP4 otherwise drops the boxes of 360-degree video and Dolby Vision.
}
# These describe the old file or its encoder, and would be false of the new one.
_STALE_TAGS = (
    *("major_brand", "minor_version", "compatible_brands", "duration", "bps"),
    *("number_of_", "_statistics_"),
)


@contextmanager
def open_video(
    path: Path, source: str, track: int | None, rate: int, channels: int, done: bool = False
) -> Iterator[Recording]:
    """Open a copy of `source` in which what is recorded replaces an audio track.

    It appears if the block ends well. Raises AudioError if the video cannot be copied.
    """
    with ExitStack() as stack:
        file = stack.enter_context(open_output(path, done, parents=True))
        with _explaining(path):
            start = _start_of_sound(source, track)
            old = stack.enter_context(_reading(source))
            new = stack.enter_context(_writing(file, VIDEOS[path.suffix.lower()], old))
            remuxer = _Remuxer(path, old, choose_track(old, track), new, rate, channels, start)
        yield Recording(remuxer.write, channels, OutputDepth(32, floats=True))
        with _explaining(path):
            remuxer.finish()


class _Remuxer:
    """Encodes sound as it comes, and copies the packets of the other tracks up to its time."""

    def __init__(
        self,
        path: Path,
        old: InputContainer,
        track: av.AudioStream,
        new: OutputContainer,
        rate: int,
        channels: int,
        start: float,
    ) -> None:
        self._path, self._track, self._new, self._rate = path, track, new, rate
        # The clock of a broadcast starts anywhere, and that of a file at 0.
        self._shift = (old.start_time or 0) / av.time_base * old.format.name.startswith("mpeg")
        self._frames = round((start - self._shift) * rate)  # the timestamp of the next sample
        self._copies: dict[int, Stream] = {}  # by the index of the old track
        for stream in old.streams:
            if stream is track:
                self._sound = _add_sound(new, track, rate, channels)
            elif _can_hold(new, stream):
                self._copies[stream.index] = _add_copy(new, stream)
                if _has_own_shape(stream) and not _is_quicktime(new):  # PyAV cannot set it there.
                    raise AudioError(f"{path} would lose the picture's shape: write a .mp4 or .mov")
            elif stream.type == "video" and not stream.disposition & Disposition.attached_pic:
                raise AudioError(f"{path} cannot hold {_described(stream)}: try a .mkv or a .mov")
            elif not _is_rebuilt(stream):
                warn(f"{path} cannot hold {_described(stream)}, which is left out")
        new.metadata.update(_tags(old.metadata))
        new.set_chapters(old.chapters())
        new.start_encoding()
        self._packets = (packet for packet in old.demux() if packet.size or packet.pts is not None)
        self._copied = -np.inf  # the time up to which packets have been copied
        self._old_end = 0.0  # of the track that is replaced
        self._failure: av.FFmpegError | None = None

    def write(self, block: Array) -> None:
        """Add floats of (frames, channels). A failure waits for `finish`, to fail one input."""
        if self._failure or not len(block):
            return
        frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), "flt", self._sound.layout.name)
        frame.sample_rate, frame.time_base = self._rate, Fraction(1, self._rate)
        frame.pts, self._frames = self._frames, self._frames + len(block)
        try:
            self._encode(frame)
        except av.FFmpegError as error:
            self._failure = error

    def finish(self) -> None:
        if self._failure:
            raise self._failure
        self._encode(None)
        self._copy_until(np.inf)
        if abs(self._frames / self._rate - self._old_end) > _DRIFT:
            cause = "the video's clock jumps, or it is several files joined"
            raise AudioError(f"{self._path} would be out of sync, as {cause}: write a .wav")
        self._new.close()

    def _encode(self, frame: av.AudioFrame | None) -> None:
        """The encoder dates its first packet early by its delay, which the container records."""
        for packet in self._sound.encode(frame):
            self._copy_until(_seconds(packet, packet.dts))
            self._new.mux(packet)

    def _copy_until(self, time: float) -> None:
        while self._copied < time and (packet := next(self._packets, None)) is not None:
            shift = round(self._shift / packet.time_base) if self._shift else 0
            packet.pts, packet.dts = (
                x if x is None else x - shift for x in (packet.pts, packet.dts)
            )
            if packet.stream.type in ("audio", "video") and packet.dts is not None:
                self._copied = _seconds(packet, packet.dts)
            if packet.stream is self._track and packet.pts is not None and not packet.is_discard:
                self._old_end = _seconds(packet, packet.pts + (packet.duration or 0))
            if copy := self._copies.get(packet.stream.index):
                packet.stream = copy
                self._new.mux(packet)


def _seconds(packet: "av.Packet[Any]", ticks: int | None) -> float:
    return (ticks or 0) * float(packet.time_base)


@contextmanager
def _reading(source: str) -> Iterator[InputContainer]:
    """FFmpeg opens the file, as a callback would swallow Ctrl-C. No allowed format opens others."""
    url, options = f"file:{source}", OPTIONS | {"protocol_whitelist": "file"}
    with av.open(url, "r", container_options=options, metadata_errors="ignore") as container:
        yield container


@contextmanager
def _writing(file: BinaryIO, muxer: str, old: InputContainer) -> Iterator[OutputContainer]:
    options = dict(_MUXING)
    if any("." in key for key in old.metadata):  # Phones write keys such as com.android.version.
        options["movflags"] = "use_metadata_tags"
    container = av.open(f"file:{path_of(file)}", "w", muxer, container_options=options)
    try:
        yield container
    finally:
        with suppress(av.FFmpegError):  # It is still open only after another failure.
            container.close()


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    """A full disk stops the job, and anything else fails one input."""
    try:
        yield
    except av.FFmpegError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        cause = f"the input cannot be copied into {path} ({error.strerror})"
        raise AudioError(f"{cause}: write a .wav, or the input's own format") from None


def _start_of_sound(source: str, number: int | None) -> float:
    """Find the time, on the container's clock, of the first sample that is read from a track."""
    with _reading(source) as container:
        track = choose_track(container, number)
        for packet in container.demux(track):
            with suppress(av.FFmpegError):  # A capture may begin inside a packet.
                for frame in packet.decode():
                    return origin(container, track, frame.time or 0)
    return 0


def _add_sound(
    new: OutputContainer, track: av.AudioStream, rate: int, channels: int
) -> av.AudioStream:
    """Lossless sound stays lossless if the container allows, and any other is AAC or Opus."""
    own = track.codec_context
    codecs = ["libopus"] * (own.name in ("opus", "vorbis")) + ["aac", "libopus"]
    if depth_of(track).kind != "lossy":
        codecs = [own.name] * own.name.startswith(("pcm", "alac")) + ["flac", "alac", *codecs]
    # The side and back forms of 5.1 have one order, and encoders know the second better.
    layouts = [own.layout.name.removesuffix("(side)")] * (own.channels == channels)
    layouts = [name for name in layouts if "channels" not in name] + [f"{channels}c"]
    each = int(np.clip((own.bit_rate or 0) / own.channels, *_BIT_RATES))

    def add(container: OutputContainer, codec: str, layout: str) -> av.AudioStream:
        encoder = av.Codec(codec, "w")
        fitting = rate if rate in (encoder.audio_rates or [rate]) else 48000
        stream = cast(av.AudioStream, container.add_stream(codec, fitting, layout=layout))
        if not encoder.lossless:
            stream.bit_rate = each * channels
        elif depth_of(track).bits > 16 and not codec.startswith("pcm"):
            stream.format = next(x for x in encoder.audio_formats or () if x.bits > 16)
        return stream

    for codec, layout in product(codecs, layouts):
        if _works(new, partial(add, codec=codec, layout=layout)):
            sound = add(new, codec, layout)
            _label(sound, track)
            sound.metadata.pop("encoder", None)
            return sound
    raise AudioError(f"no codec of {new.format.name} holds its {channels} channels: write a .wav")


def _add_copy(new: OutputContainer, stream: Stream) -> Stream:
    copy = new.add_stream_from_template(stream, opaque=True)
    if isinstance(stream, av.VideoStream) and isinstance(copy, av.VideoStream):
        context = copy.codec_context
        context.framerate = stream.average_rate or Fraction(0)  # A timecode needs it.
        context.sample_aspect_ratio = stream.sample_aspect_ratio or Fraction(0)
        # Apple's players take HEVC only as hvc1, and ProRes has its profile in the tag.
        if "mov" in stream.container.format.name and _is_quicktime(new):
            context.codec_tag = stream.codec_context.codec_tag
    _label(copy, stream)
    return copy


def _label(new: Stream, old: Stream) -> None:
    new.metadata.update(_tags(old.metadata))
    new.disposition = old.disposition


def _tags(metadata: dict[str, str]) -> dict[str, str]:
    return {key: text for key, text in metadata.items() if not key.lower().startswith(_STALE_TAGS)}


def _can_hold(new: OutputContainer, stream: Stream) -> bool:
    return not _is_rebuilt(stream) and _works(new, partial(_add_copy, stream=stream))


def _works(new: OutputContainer, add: Callable[[OutputContainer], object]) -> bool:
    """Try a track in a file of its own, since only writing a header shows what a muxer takes."""
    try:
        with av.open(io.BytesIO(), "w", new.format.name, container_options=_MUXING) as trial:
            add(trial)
            trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True


def _is_rebuilt(stream: Stream) -> bool:
    """QuickTime has tracks for its timecode and its chapters, which are copied as metadata."""
    chapters = stream.discard == av.stream.Discard.all
    return stream.type == "data" and (chapters or "timecode" in stream.metadata)


def _has_own_shape(stream: Stream) -> bool:
    """Whether only its container says that a picture is stretched."""
    if not isinstance(stream, av.VideoStream):
        return False
    shown, coded = stream.sample_aspect_ratio or 1, stream.codec_context.sample_aspect_ratio or 1
    return abs(float(shown / coded) - 1) > 0.01  # Matroska rounds a width to whole pixels.


def _is_quicktime(container: OutputContainer) -> bool:
    return container.format.name in ("mov", "mp4")


def _described(stream: Stream) -> str:
    codec = f" ({stream.codec_context.name})" if stream.codec_context else ""
    return f"the input's {stream.type} track {stream.index}{codec}"
