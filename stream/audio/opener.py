"""Picks the decoder of each format. Libraries are imported late: PyAV takes 0.1 s to load."""

import functools
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path

from voxloom.engine import system
from voxloom.stream.audio import extent, flac, framing, headers, wav
from voxloom.stream.audio.cursor import Cursor
from voxloom.stream.audio.headers import AudioHeader
from voxloom.stream.audio.joined import Joined, Member
from voxloom.stream.audio.signatures import FRAMES, HEAD, file_kind, is_known
from voxloom.stream.audio.sources import (
    BLOCK_BYTES,
    AudioFile,
    ByteSource,
    DamageError,
    Samples,
    UnreadableError,
)

# FFmpeg decodes these codecs of WAV as they arrive, and as libsndfile would: IMA ADPCM and MP3.
_STREAMED_TAGS = (b"\x11\0", b"\x55\0")
_BARE_BOX = rb"(?s)....(?:moov|mdat|wide|pnot|free|skip)"  # Old QuickTime files have no signature.
_HEAD = 256  # bytes, which hold an MP3's Xing header
_SEARCHED = 1 << 15  # bytes at the start, for the first frame of a stream with no header
_PARTIAL_FRAME = 4096  # bytes before it, since a capture may begin anywhere


class Opener:
    """Opens an input that has a header, or is a stream of frames."""

    def __init__(
        self, source: ByteSource, path: Path | None, track: int | None, codec: str | None
    ) -> None:
        """`path` is that of a regular file. `codec` is from the suffix of one with no signature."""
        self.source, self.path, self.track, self.codec = source, path, track, codec
        self.resources = ExitStack()  # of the member being decoded

    def open(self, name: str) -> AudioFile:
        return (self.source.seekable and self._open_whole(name)) or self._open_in_order(name)

    def _open_in_order(self, name: str) -> AudioFile:
        """Reads the input member by member, whatever is wrong with it."""
        self.source.seek(0)
        self.source.forget()
        cursor = Cursor(self.source)
        cursor.skip_tags()
        return Joined(cursor, name, functools.partial(self._open_member, cursor)).audio()

    def _open_whole(self, name: str) -> AudioFile | None:
        """A file that is just what its header says needs no walk, and can seek."""
        source = self.source
        head = source.read_at(0, HEAD)
        kind = "wav" if wav.is_wav(head) else file_kind(head)
        if kind in headers.KINDS:
            cursor = Cursor(source, skimming=True)
            header, start = headers.read_header(cursor, kind, name), cursor.position
            if not extent.is_whole(cursor, header):
                return None
            if pcm := _pcm_format(header, name):
                return wav.open_pcm(source.window(start, header.size, self.resources), pcm, name)
            if kind == "w64" and start + header.size != source.size():
                return None  # libsndfile would decode what follows the samples.
        elif kind != "flac" or not flac.is_whole(source) or self._is_joined_flac():
            return None
        if (audio := self._open_sndfile(source, name)) and kind == "flac":
            return replace(audio, decode=functools.partial(self._decode_flac, audio))
        return audio

    def _is_joined_flac(self) -> bool:
        if self.path:
            return _is_joined_flac(self.path.absolute(), self.path.stat().st_ctime_ns)
        return flac.is_joined(self.source)

    def _decode_flac(self, audio: AudioFile, frames: int) -> Iterator[Samples]:
        """libsndfile stops at the first damage in a FLAC file, so FFmpeg takes over there."""
        given = 0
        try:
            for block in audio.decode(frames):
                given += len(block)
                yield block
        except DamageError:
            for block in self._open_in_order(audio.name).decode(frames):
                if len(block) > given:
                    yield block[given:]
                given = max(given - len(block), 0)
            raise

    def _open_member(self, cursor: Cursor, name: str) -> tuple[Member, AudioFile]:
        """Opens the file that starts at the cursor."""
        self.resources.close()
        kind, lost = "mov" if re.match(_BARE_BOX, cursor.peek(8)) else cursor.kind(), 0
        if not (kind or self.codec or is_known(cursor.peek(HEAD))):
            kind, lost = _find_frames(cursor)
        if kind in headers.KINDS:
            return self._open_samples(cursor, headers.read_header(cursor, kind, name), name)
        # An MP4 in fragments is read in order, so that a file gives what a pipe gives.
        indexed = kind == "mov" and self.source.seekable and b"mvex" not in cursor.peek(4096)
        member = Member(cursor, kind, cursor.peek(_HEAD), framing.WALKS.get(kind, framing.unwalked))
        if lost > _PARTIAL_FRAME:
            member.lost, member.damage = lost, 0
        if indexed or (self.source.seekable and kind not in framing.WALKS):
            cursor.skimming = True
            member.finish()
            cursor.skimming = False
            size = cursor.position - member.start
            source = self.source.window(member.start, size, self.resources)
        else:
            source = ByteSource(member, False, self.resources)
        return member, self._open_compressed(source, member, name)

    def _open_samples(
        self, cursor: Cursor, header: AudioHeader, name: str
    ) -> tuple[Member, AudioFile]:
        """Opens the samples that follow a header."""
        pcm, head = _pcm_format(header, name), header.rewritten(0xFFFFFFFF)
        member = Member(cursor, header.kind, head, functools.partial(extent.walk, header, pcm))
        member.announced = header.size
        if pcm:
            member.byte_rate = pcm.frame_bytes * pcm.rate
            return member, wav.open_pcm(ByteSource(member, False, self.resources), pcm, name)
        samples = iter(lambda: member.read(BLOCK_BYTES), b"")
        if header.kind == "wav" and header.chunks[b"fmt "].startswith(_STREAMED_TAGS):
            endless = Member(cursor, "wav", head, lambda _: chain([head], samples))
            source = ByteSource(endless, False, self.resources)
        else:
            source = self._mended(header, samples)
        return member, self._open_compressed(source, member, name)

    def _mended(self, header: AudioHeader, samples: Iterator[bytes]) -> ByteSource:
        """Copies the samples to a temporary file whose header has their true size."""
        copy = self.resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.write(header.rewritten(header.size))
        size = sum(map(copy.write, samples))
        copy.write(bytes(size % 2 if header.kind == "wav" else 0))
        copy.seek(0)
        if header.is_complete or header.is_open:
            copy.write(header.rewritten(size))
            copy.seek(0)
        return ByteSource(copy, True, self.resources)

    def _open_compressed(self, source: ByteSource, member: Member, name: str) -> AudioFile:
        """Opens a decoder. What cannot be decoded as it arrives is decoded once it has ended."""
        suits_sndfile = source.seekable and member.kind in (*headers.KINDS, "ircam", None)
        if suits_sndfile and (audio := self._open_sndfile(source, name)):
            return audio

        from voxloom.stream.audio.media import open_media

        media = functools.partial(open_media, source, member, name, self.track, self.codec)
        try:
            return self.resources.enter_context(media(source.seekable and member.kind == "mov"))
        except UnreadableError:
            if source.seekable:
                return self.resources.enter_context(media(seeking=True))
            if not (self.source.seekable or is_known(member.head)):
                raise  # Raw audio from a live source has no end to wait for.
        source.on_disk()
        return self._open_compressed(source, member, name)

    def _open_sndfile(self, source: ByteSource, name: str) -> AudioFile | None:
        from voxloom.stream.audio.sndfile import open_sndfile

        # A few formats are told by the name alone. For ".raw", soundfile would insist on a rate.
        path = self.path if source is self.source else None
        named = path and path.suffix.lower() != ".raw" and system.native_name(path)
        audio = open_sndfile(named or source.on_disk(), name)
        return audio and self.resources.enter_context(audio)


def _pcm_format(header: AudioHeader, name: str) -> wav.PcmFormat | None:
    """Returns the format of the samples, or None if they are compressed."""
    if header.chunking and header.kind in ("wav", "w64"):
        order = "<" if header.chunking.order == "little" else ">"
        return wav.pcm_format(header.chunks.get(b"fmt ", b""), order, name)

    from voxloom.stream.audio import sndfile

    return sndfile.pcm_format(header) if header.is_complete else None


def _find_frames(cursor: Cursor) -> tuple[str | None, int]:
    """Moves to the first frame, if one is near. Returns its format, and the bytes before it."""
    for size in _PARTIAL_FRAME, _SEARCHED:  # A live stream is not kept waiting for the second.
        for found in re.finditer(rb"(?s)[\xff\x0bVG]|(?=....G)", cursor.peek(size)):
            if (kind := cursor.kind(found.start())) in FRAMES:
                return kind, len(cursor.take(found.start()).strip(b"\0"))
    return None, 0


@functools.lru_cache(maxsize=8)  # Each span of a file asks again.
def _is_joined_flac(path: Path, changed: int) -> bool:
    with path.open("rb") as file, ExitStack() as resources:
        return flac.is_joined(ByteSource(file, True, resources))
