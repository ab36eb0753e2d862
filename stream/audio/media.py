"""Containers and compressed audio, which FFmpeg's libraries decode through PyAV."""

import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, groupby
from types import SimpleNamespace

import av
import numpy as np
from av.container import InputContainer

from voxloom.stream.audio.resample import Resampler
from voxloom.stream.audio.sources import (
    ByteSource,
    Decoder,
    Part,
    SampleFormat,
    Samples,
    UnreadableError,
)
from voxloom.stream.audio.tracks import Account, Sound, Track
from voxloom.stream.errors import AudioError, warn

_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
# Only formats that hold their own audio, and no protocol by which to open anything else.
_OPTIONS = {
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,dv,eac3,flac,flv,g722,g729,"
    "gsm,ilbc,loas,matroska,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,"
    "tta,w64,wav,wtv,wv",
    "protocol_whitelist": "none",
    "formatprobesize": "32768",  # Raw audio from a live source is soon refused.
}


class Media(Decoder):
    """One track of every part of a source, at the rate and with the channels that it starts with.

    Unless `seeking`, it is read in order, so that a file and a pipe give the same samples.
    """

    has_tracks = True

    def __init__(
        self,
        source: ByteSource,
        name: str,
        track: int | None,
        format: str | None = None,
        seeking: bool = False,
    ) -> None:
        self._source, self._name, self._track = source, name, track
        self._forced, self._seeking = format, seeking
        self._account = Account()
        self._interrupts: list[BaseException] = []
        self.rate, self.format, self.codec = 0, "", ""  # until the first sound
        self._sounds = self._parts()
        self._first = next(self._sounds)
        self.channels = len(self._first.samples)

    def blocks(self, frames: int) -> Iterator[Samples]:
        self._source.forget()
        for rate, sounds in groupby(self._conformed(), key=lambda sound: sound.rate):
            for samples in _resampled(sounds, rate, self.rate, self.channels):
                yield from (samples.T[at : at + frames] for at in range(0, len(samples.T), frames))
        for warning in self._account.warnings.values():
            warn(f"{self._name}: {warning}")
        if self._account.fault:
            raise AudioError(f"{self._name}: {self._account.fault}")

    def close(self) -> None:
        self._sounds.close()

    def _conformed(self) -> Iterator[Sound]:
        for rate, samples in chain([self._first], self._sounds):
            if len(samples) != self.channels:
                if len(samples) > 1:
                    change = f"its channels change from {self.channels} to {len(samples)}"
                    self._account.warnings["channels"] = f"{change}, and those are mixed"
                samples = np.tile(sum(samples) / np.float32(len(samples)), (self.channels, 1))
            yield Sound(rate, samples)

    def _parts(self) -> Generator[Sound]:
        """A fault before the first sound is raised. After that, it spoils only its own part."""
        account = self._account
        part: Part | None = Part(self._source)
        while part:
            try:
                if part.head or not self.rate:  # else a tag came last
                    yield from self._decode(part)
            except (av.FFmpegError, AudioError) as error:
                if not self.rate:
                    kind = type(error) if isinstance(error, AudioError) else UnreadableError
                    raise kind(f"{self._name}: {_cause(error)}") from None
                account.fail(f"after {account.seconds:.3f} s: {_cause(error)}")
            finally:
                if self._interrupts:
                    raise self._interrupts.pop()
            part = part.following()

    def _decode(self, part: Part) -> Iterator[Sound]:
        with closing(self._open(part)) as container:
            stream = self._choose(container)
            track = Track(part, container, stream, self._account)
            for sound in track.sounds():
                if not self.rate:
                    self.rate = _own_rate(stream, sound)
                    self.format, self.codec = track.format, stream.codec_context.name
                    self.sample_format = _sample_format(stream)
                    self.length = round(track.announced * self.rate) or None
                yield sound
        if not self.rate:
            raise UnreadableError(self._account.fault or "no audio in it can be decoded")
        if self._seeking:
            self._source.seek(track.position)

    def _open(self, part: Part) -> InputContainer:
        file = SimpleNamespace(read=self._guarded(part.read))
        if self._seeking:
            file.read, file.seek = self._guarded(self._source.read1), self._seek
            file.tell = partial(self._seek, 0, os.SEEK_CUR)
        format = self._forced or (part.kind if part.is_known else None)
        try:
            return av.open(file, "r", format, container_options=_OPTIONS, metadata_errors="ignore")
        except av.FFmpegError:
            if part.is_known:
                raise
            raise UnreadableError(
                "not in a known audio format (samples with no header need a rate and encoding, "
                "and a playlist is never followed)"
            ) from None

    def _choose(self, container: InputContainer) -> av.AudioStream:
        tracks = container.streams.audio
        if not tracks and container.streams.video:
            raise AudioError("this video has no sound")
        if not tracks:
            raise UnreadableError("it holds no audio")
        usual = (n for n, each in enumerate(tracks) if each.disposition & each.disposition.default)
        number = next(usual, 0) if self._track is None else self._track
        if number >= len(tracks):
            raise AudioError(f"no audio track {number}: it has {len(tracks)}, counted from 0")
        if not tracks[number].codec_context:
            raise UnreadableError("its audio is in a codec that FFmpeg cannot decode")
        if self._track is None and len(tracks) > 1:
            warning = f"of its {len(tracks)} audio tracks, only track {number} was read"
            self._account.warnings["tracks"] = warning
        return tracks[number]

    def _seek(self, offset: int, whence: int) -> int:
        try:
            return self._source.seek(offset, whence)
        except (OSError, OverflowError, ValueError):  # a damaged index can ask for any place
            return -1

    def _guarded(self, read: Callable[[int], bytes]) -> Callable[[int], bytes]:
        """PyAV would swallow Ctrl-C in a callback. A generator is inside its `try` on entry."""

        def reads() -> Generator[bytes, int]:
            try:
                size = yield b""
                while True:
                    size = yield read(size)
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                self._interrupts.append(error)
            while True:
                yield b""

        next(generator := reads())
        return generator.send


def _cause(error: Exception) -> str:
    return "cut short or damaged" if isinstance(error, av.FFmpegError) else str(error)


def _own_rate(stream: av.AudioStream, first: Sound) -> int:
    """FFmpeg decodes all Opus at 48 kHz, but its header has the rate that was recorded."""
    header = stream.codec_context.extradata or b""
    if not header.startswith(b"OpusHead"):
        return first.rate
    recorded = int.from_bytes(header[12:16], "little") or first.rate
    return next((rate for rate in _OPUS_RATES if rate >= recorded), first.rate)


def _sample_format(stream: av.AudioStream) -> SampleFormat:
    context = stream.codec_context
    name, decoded, header = context.name, context.format, context.extradata or b""
    if pcm := re.match(r"pcm_([suf])(\d+)", name):
        return SampleFormat("float" if pcm[1] == "f" else "integer", int(pcm[2]))
    if not context.codec.lossless or name in ("dca", "dts"):  # DTS is seldom lossless.
        return SampleFormat()
    if decoded.name.startswith(("flt", "dbl")):
        return SampleFormat("float", decoded.bits)
    # FFmpeg widens 24 bits to 32, and PyAV does not say when. More than 24 is rare.
    if name == "flac" and len(header) == 34:
        return SampleFormat("integer", (int.from_bytes(header[12:14]) >> 4 & 31) + 1)
    return SampleFormat("integer", min(decoded.bits, 24))


def _resampled(sounds: Iterable[Sound], rate: int, target: int, channels: int) -> Iterator[Samples]:
    if rate == target:
        yield from (sound.samples for sound in sounds)
        return
    resampler, slots = Resampler(rate, target, channels), np.arange(channels)
    for _, samples in chain(
        (sound for sound in sounds if sound.samples.size),
        [(rate, np.empty((channels, 0), np.float32))],
    ):
        counts = np.full(channels, samples.shape[1])
        made, _ = resampler.push(slots, samples.ravel(), counts, counts == 0)
        yield made.reshape(channels, -1)
