"""Containers and compressed audio, which FFmpeg's libraries decode through PyAV."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain
from types import SimpleNamespace

import av
from av.container import InputContainer

from voxloom.stream.audio.joined import Sound, conformed
from voxloom.stream.audio.other_tracks import OtherTracks
from voxloom.stream.audio.parts import Part
from voxloom.stream.audio.signatures import is_known
from voxloom.stream.audio.sources import (
    ByteSource,
    DamageError,
    Decoder,
    Depth,
    Samples,
    UnreadableError,
)
from voxloom.stream.audio.tracks import Account, Track
from voxloom.stream.errors import AudioError, warn

_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
# These kinds are not the names of demuxers. FFmpeg tells AC-3 from E-AC-3 by itself.
_DEMUXERS: dict[str | None, str | None] = {"m2ts": "mpegts", "ac3": None, "ircam": None}
# Only formats that hold their own audio, and no protocol by which to open anything else.
_OPTIONS = {
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,dv,eac3,flac,flv,g722,g729,"
    "gsm,ilbc,loas,matroska,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,"
    "tta,voc,w64,wav,wtv,wv",
    "protocol_whitelist": "none",
    "formatprobesize": "32768",  # Raw audio from a live source is soon refused.
}


class Media(Decoder):
    """One track of one file, at the rate and with the channels that it starts with.

    Unless `seeking`, it is read in order, so that a file and a pipe give the same samples.
    """

    has_tracks = True

    def __init__(
        self,
        source: ByteSource,
        part: Part,
        head: bytes,
        name: str,
        track: int | None,
        format: str | None,
        seeking: bool,
    ) -> None:
        """`source` has the bytes of `part`, which start with `head`."""
        self._source, self._part, self._head, self._name = source, part, head, name
        self._track, self._seeking = track, seeking
        self._format = format or _DEMUXERS.get(part.kind, part.kind)
        self._account = Account()
        self._interrupts: list[BaseException] = []
        self.rate = 0  # until the first sound
        self._sounds = self._reported()
        self._first = next(self._sounds)
        self.channels = self._first.samples.shape[1]

    def blocks(self, frames: int) -> Iterator[Samples]:
        self._source.forget()
        yield from conformed(chain([self._first], self._sounds), self, frames, self._name)
        if self._account.fault:
            raise DamageError(f"{self._name}: {self._account.fault}", self._account.intact)
        for warning in self._account.warnings.values():
            warn(f"{self._name}: {warning}")

    def close(self) -> None:
        self._sounds.close()

    def _reported(self) -> Generator[Sound]:
        """A fault before the first sound is raised. A later one goes into the account."""
        try:
            yield from self._decode()
        except (av.FFmpegError, AudioError) as error:
            if not self.rate:
                kind = type(error) if isinstance(error, AudioError) else UnreadableError
                raise kind(f"{self._name}: {_cause(error)}") from None
            self._account.fail(f"after {self._account.seconds:.3f} s: {_cause(error)}")
        finally:
            if self._interrupts:
                raise self._interrupts.pop()

    def _decode(self) -> Iterator[Sound]:
        with closing(self._open()) as container:
            stream = self._choose(container)
            others = OtherTracks(container, stream) if self._track is None else None
            track = Track(self._part, self._head, container, stream, others, self._account)
            for sound in track.sounds():
                if not self.rate:
                    self.rate, self.depth = _own_rate(stream, sound), _sample_format(stream)
                    self.length = round(track.announced * self.rate) or None
                yield sound
        if not self.rate:
            raise UnreadableError(self._account.fault or "no audio in it can be decoded")

    def _open(self) -> InputContainer:
        file = SimpleNamespace(read=self._guarded(self._source.read1))
        if self._seeking:
            file.seek, file.tell = self._seek, self._source.tell
        try:
            return av.open(
                file, "r", self._format, container_options=_OPTIONS, metadata_errors="ignore"
            )
        except av.FFmpegError:
            if self._part.kind or is_known(self._head):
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


def _sample_format(stream: av.AudioStream) -> Depth:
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
