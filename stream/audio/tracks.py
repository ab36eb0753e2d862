"""One audio track of an open container, decoded and laid on the container's clock."""

import math
import re
from collections.abc import Generator, Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from voxloom.stream.audio import flac
from voxloom.stream.audio.joined import Member, Sound
from voxloom.stream.audio.other_tracks import OtherTracks, samples_of
from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.audio.sources import cut_short, stands_in
from voxloom.stream.errors import AudioError

MAX_GAP = 3600  # seconds of silence that a jump in the timestamps may stand for
_MAX_BROADCAST_GAP = 10  # A broadcast's clock starts afresh at every splice.
_JITTER = 0.1  # seconds by which the timestamps of an undamaged file may be off
_TICK = 0.002  # seconds by which a timestamp may be rounded
_MAX_PADDING = 2304  # frames that an encoder adds to fill its last packets
_BATCH = 1 << 15  # frames converted together, since Python's work on a packet is costly
_AMR_PAUSE = 7  # bytes, at most, in a packet that stands for a pause

# The header of these formats counts the samples, or gives the length of the longest track.
_COUNTED = {"aiff", "au", "caf", "flac", "nistsphere", "tta", "w64", "wav", "wv"}
_LONGEST = {"asf", "avi", "flv", "matroska", "rm"}
_CHECKSUMMED = {"ac3", "eac3", "flac", "tta", "wavpack"}  # codecs


class AudioTrack:
    """Decodes all that it can of a track, and notes what is wrong with the file as it goes."""

    def __init__(
        self, container: InputContainer, stream: av.AudioStream, member: Member, compare: bool
    ) -> None:
        """With `compare`, sound that only another track has is a fault."""
        self._container, self._stream, self._member = container, stream, member
        self._format, self._codec = container.format.name.partition(",")[0], stream.codec_context
        if self._codec.name in _CHECKSUMMED:
            self._codec.options = {"err_detect": "crccheck+explode"}
        several = len(container.streams.audio) > 1
        self._others = OtherTracks(container, stream) if compare and several else None
        self._zero: float | None = None  # the timestamp at which `seconds` would be 0
        self._after_loss = False  # whether the next frame is the first since a packet was lost
        self._furthest = 0.0  # the latest end of a packet of any track
        self._gaps, self._missing = 0, 0.0  # how many gaps were filled, and their seconds
        self.seconds, self.announced = 0.0, self._announced()
        self.fault: str | None = None  # the first
        self.intact = 0.0  # the seconds before it
        self.warnings: dict[str, str] = {}  # one for each subject

    def fail(self, fault: str | None = None) -> None:
        if not self.fault:
            self.fault = fault or f"cut short or damaged at {self.seconds:.3f} s"
            self.intact = self.seconds

    def sounds(self) -> Generator[Sound]:
        source, end = self._member.cursor.source, self._padded_end()
        fifo, form, padding, timed = av.AudioFifo(), None, 0, True
        for frame in self._frames():
            now = rate, _, _ = frame.sample_rate, frame.layout.name, frame.format.name
            # FFmpeg makes up missing timestamps at the first rate, so a change spoils them.
            timed = timed and (not form or rate == form[0])
            gap = self._gap_before(frame) if timed else 0
            if gap or now != form:
                yield from _taken(fifo, fifo.samples)
                fifo, form, channels = av.AudioFifo(), now, frame.layout.nb_channels
                if not MIN_RATE <= rate <= MAX_RATE:
                    raise AudioError(f"its rate is {rate} Hz, outside {MIN_RATE} to {MAX_RATE}")
                for left in range(gap, 0, -_BATCH):
                    yield Sound(rate, np.zeros((min(left, _BATCH), channels), np.float32))
            self.seconds += (gap + frame.samples) / rate
            if self._others:
                self._others.hear(self._stream, frame)
            frame.pts = None
            fifo.write(frame)
            if self.seconds > end:  # A little past the end is dropped, unless more comes.
                over = round((self.seconds - end) * rate)
                padding = over if over < _MAX_PADDING else 0
            if fifo.samples >= _BATCH or source.may_wait:
                yield from _taken(fifo, fifo.samples - padding)
        yield from _taken(fifo, fifo.samples - padding)
        self.seconds -= fifo.samples / fifo.sample_rate if fifo.samples else 0
        self._check_length()
        if self._others:
            self.fault = self.fault or self._others.fault()  # This leaves nothing intact.
            self.warnings.update(self._others.warnings)
        rate, channels = self._codec.sample_rate, self._codec.channels
        if rate and channels and not (self.seconds or self.fault):  # It is whole, but empty.
            yield Sound(rate, np.empty((0, channels), np.float32))

    def _padded_end(self) -> float:
        """Returns when the encoder's padding begins, in the formats where FFmpeg leaves it in."""
        # An MP4 in fragments counts no frames, and in a pipe its length is not known.
        padded = self._format == "mp3" or (self._format == "mov" and self._stream.frames)
        return self.announced if padded and self.announced else math.inf

    def _packets(self) -> "Iterator[av.Packet[Any]]":
        streams, every = self._container.streams, self._format in _LONGEST
        compared = self._others.compared if self._others else ()
        for other in streams:
            if other is not self._stream and not (every or other.index in compared):
                other.discard = av.stream.Discard.all
        ticks = [float(each.time_base or 0) for each in streams]
        try:
            for packet in self._container.demux():
                if every and packet.pts is not None:
                    end = (packet.pts + (packet.duration or 0)) * ticks[packet.stream_index]
                    self._furthest = max(self._furthest, end)
                if self._others and packet.stream.index in compared:
                    self._others.decode(packet)
                if packet.stream is self._stream:
                    if (damage := self._member.damage) is not None and (packet.pos or 0) >= damage:
                        self._after_loss |= not self.fault
                        self.fail()
                    yield packet
                    if not packet.size and packet.pos is None:
                        return  # PyAV would fail in flushing a track that began in mid-file.
        except av.FFmpegError:
            if not self.announced:  # If there is a length, it tells damage from a final tag.
                self.fail()

    def _frames(self) -> Iterator[av.AudioFrame]:
        """A packet that cannot be decoded is passed over, so that the rest is not lost too."""
        codec, amr, damaged = self._codec, self._codec.name.startswith("amr"), False
        for number, packet in enumerate(self._packets()):
            if self._format == "flac" and (header := flac.frame_at(bytes(packet)[:16])):
                packet.pts = header.start(codec.extradata or b"")  # FFmpeg's is off after damage.
            if amr and 0 < packet.size <= _AMR_PAUSE:
                yield _pause(codec.sample_rate)  # FFmpeg's decoder refuses such a packet.
                continue
            try:
                frames = codec.decode(packet)
            except av.FFmpegError:
                # A capture of a stream may begin inside a packet.
                damaged = self._after_loss = bool(number) or codec.codec.lossless
                continue
            if frames and (damaged or (packet.is_corrupt and self._format not in _COUNTED)):
                self.fail()
            yield from frames
        if damaged:
            self.fail()

    def _gap_before(self, frame: av.AudioFrame) -> int:
        """Counts the frames of silence that put this one at its time. No audio is dropped."""
        time, first = frame.time, self._zero is None
        if time is None:
            return 0
        # Where a loss is known or the clock counts samples, the shortest gap is real.
        lost, self._after_loss = self._after_loss, False
        exact = lost or self._format == "flac"
        if first and lost and self._format != "mp3" and (self.announced or self._format == "ogg"):
            self._zero, first = 0.0, False  # What is missing may be the very start.
        if self._zero is None:
            self._zero = origin(self._container, self._stream, time) - self.seconds
        gap = time - self._zero - self.seconds
        if -_JITTER <= gap <= (_TICK if exact else _JITTER) and not first:
            return 0
        if not 0 <= gap <= (_MAX_BROADCAST_GAP if self._format.startswith("mpeg") else MAX_GAP):
            self._zero += gap
            if gap > 0:
                jump = f"its clock jumps by {gap:.0f} s at {self.seconds:.3f} s"
                if self._format.startswith("mpeg"):
                    self.warnings["clock"] = f"{jump}, which is taken for a splice"
                else:
                    self.fail(f"{jump}, which is too long to fill, so later times are early")
            return 0
        if not first:
            self._gaps += 1
            self._missing += gap
            gaps = f"{self._missing:.3f} s, in {self._gaps} gap{'s' * (self._gaps > 1)}"
            self.warnings["gaps"] = f"has no audio for {gaps}; silence takes its place"
            if self._format in ("ogg", "flac"):  # These allow no gaps.
                self.fail()
        return round(gap * frame.sample_rate)

    def _announced(self) -> float:
        """Returns the length in seconds that the header gives, or 0."""
        seconds = (self._stream.duration or 0) * float(self._stream.time_base or 0)
        if self._format == "mp3":
            return _mp3_seconds(self._member.head, self._codec.sample_rate)
        if self._format not in (*_COUNTED, *_LONGEST, "mov") or self._format == "caf":
            return 0  # FFmpeg has only guessed, from the size.
        if self._format in _LONGEST and self._format != "asf":
            seconds = (self._container.duration or 0) / av.time_base
        # A writer that could not seek back has left a stand-in.
        size = round(seconds * (self._codec.bit_rate or 0) / 8)
        unknown = seconds > 1e6 or stands_in(size) or (self._format, seconds) == ("rm", 3600)
        return 0 if unknown else seconds

    def _check_length(self) -> None:
        held = self.seconds
        exact = self._format in _COUNTED and self._codec.name.startswith(("pcm", "flac"))
        slack = 1e-6 if exact else 3 * _JITTER if self._format in _LONGEST else _JITTER
        if self.announced - max(held, self._furthest) > slack:
            self.fail(cut_short(held, self.announced))


def origin(container: InputContainer, stream: av.AudioStream, first: float) -> float:
    """Returns the timestamp of time 0: that of the `first` frame, or of an earlier track."""
    start = (container.start_time or 0) / av.time_base
    own = (stream.start_time or 0) * float(stream.time_base or 0)
    return start if len(container.streams) > 1 and own - start > 1e-3 else first


def _mp3_seconds(head: bytes, rate: int) -> float:
    """Reads the length from the Xing header, which FFmpeg trusts only with the file's size."""
    found = re.search(rb"(?s)(?:Xing|Info)\0\0\0\x0f(.{4}).{108}(LAME|Lav[cf])?.{17}(.{3})", head)
    if not found or not rate:
        return 0
    added = sum(divmod(int.from_bytes(found[3]), 1 << 12)) if found[2] else 0  # before and after
    return (int.from_bytes(found[1]) * (1152 if rate > 24000 else 576) - added) / rate


def _pause(rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.zeros((1, rate // 50), np.float32), "fltp", "mono")
    frame.sample_rate = rate
    return frame


def _taken(fifo: av.AudioFifo, count: int) -> Iterator[Sound]:
    if count > 0 and (frame := fifo.read(count)):
        yield Sound(frame.sample_rate, samples_of(frame))
