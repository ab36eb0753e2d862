"""Picks the decoder of each format. Libraries are imported late: PyAV takes 0.1 s to load."""

import functools
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path

from voxloom.stream.audio import extent, flac, framing, headers, wav
from voxloom.stream.audio.cursor import Cursor
from voxloom.stream.audio.headers import Header
from voxloom.stream.audio.joined import Joined, Opened
from voxloom.stream.audio.parts import Part
from voxloom.stream.audio.signatures import FRAMES, HEAD, file_kind, is_known
from voxloom.stream.audio.sources import (
    BLOCK_BYTES,
    ByteSource,
    DamageError,
    Decoder,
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
        self.resources = ExitStack()  # of the file being decoded

    def open(self, name: str) -> Decoder:
        return (self.source.seekable and self._whole(name)) or self.walked(name)

    def walked(self, name: str) -> Decoder:
        """Reads the input in order, file by file, whatever is wrong with it."""
        self.source.seek(0)
        self.source.forget()
        cursor = Cursor(self.source)
        cursor.skip_tags()
        return Joined(cursor, name, functools.partial(self._part, cursor))

    def _whole(self, name: str) -> Decoder | None:
        """A file that is just what its header says needs no walk, and can seek."""
        source = self.source
        head = source.head(HEAD)
        kind = "wav" if wav.is_wav(head) else file_kind(head)
        if kind in headers.KINDS:
            cursor = Cursor(source, skimming=True)
            header, start = headers.read_header(cursor, kind, name), cursor.position
            if not extent.is_whole(cursor, header):
                return None
            if layout := _layout(header, name):
                return wav.Plain(self._window(start, header.size), layout, name)
            if kind == "w64" and start + header.size != source.size():
                return None  # libsndfile would decode what follows the samples.
        elif kind != "flac" or not flac.is_whole(source) or self._is_joined_flac():
            return None
        with suppress(UnreadableError):
            decoder = self._sndfile(source, name)
            return _Resuming(decoder, self, name) if kind == "flac" else decoder
        return None

    def _is_joined_flac(self) -> bool:
        if self.path:
            return _is_joined_flac(self.path.absolute(), self.path.stat().st_ctime_ns)
        return flac.is_joined(self.source)

    def _part(self, cursor: Cursor, name: str) -> Opened:
        """Opens the file that starts at the cursor."""
        self.resources.close()
        kind, lost = "mov" if re.match(_BARE_BOX, cursor.peek(8)) else cursor.kind(), 0
        if not (kind or self.codec or is_known(cursor.peek(HEAD))):
            kind, lost = _find_frames(cursor)
        if kind in headers.KINDS:
            return self._sized(cursor, headers.read_header(cursor, kind, name), name)
        head = cursor.peek(_HEAD)
        # An MP4 in fragments is read in order, so that a file gives what a pipe gives.
        indexed = kind == "mov" and self.source.seekable and b"mvex" not in cursor.peek(4096)
        part = Part(cursor, kind, framing.walk)
        if lost > _PARTIAL_FRAME:
            part.lost, part.damage = lost, 0
        if indexed or (self.source.seekable and kind not in framing.WALKS):
            cursor.skimming = True
            part.finish()
            cursor.skimming = False
            source = self._window(part.start, cursor.position - part.start)
        else:
            source = self._piped(part)
        return Opened(part, self._decoder(source, part, head, name))

    def _sized(self, cursor: Cursor, header: Header, name: str) -> Opened:
        """Opens the samples that follow a header."""
        layout = _layout(header, name)
        part = Part(cursor, header.kind, functools.partial(extent.walk, header, layout))
        samples = iter(lambda: part.read(BLOCK_BYTES), b"")
        if layout:
            decoder: Decoder = wav.Plain(self._piped(part), layout, name)
        elif header.kind == "wav" and header.chunks[b"fmt "].startswith(_STREAMED_TAGS):
            endless = header.rewritten(0xFFFFFFFF)
            headed = Part(cursor, header.kind, lambda _: chain([endless], samples))
            decoder = self._decoder(self._piped(headed), headed, endless, name)
        else:
            copy = self._mended(header, samples)
            decoder = self._decoder(copy, part, copy.head(_HEAD), name)
        return Opened(part, decoder, header.size)

    def _mended(self, header: Header, samples: Iterator[bytes]) -> ByteSource:
        """A temporary file that holds the samples, and whose header has their true size."""
        copy = self.resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.write(header.rewritten(header.size))
        size = sum(map(copy.write, samples))
        copy.write(bytes(size % 2 if header.kind == "wav" else 0))
        copy.seek(0)
        if header.is_complete or header.is_open:
            copy.write(header.rewritten(size))
            copy.seek(0)
        return self.resources.enter_context(closing(ByteSource(copy, True)))

    def _piped(self, part: Part) -> ByteSource:
        return self.resources.enter_context(closing(ByteSource(part, False)))

    def _decoder(self, source: ByteSource, part: Part, head: bytes, name: str) -> Decoder:
        """What cannot be decoded as it arrives is decoded once it has ended."""
        if source.seekable and part.kind in (*headers.KINDS, "ircam", None):
            with suppress(UnreadableError):
                return self._sndfile(source, name)

        from voxloom.stream.audio.media import Media

        codec = None if is_known(head) else self.codec
        media = functools.partial(Media, source, part, head, name, self.track, codec)
        try:
            source.seek(0)
            return media(seeking=source.seekable and part.kind == "mov")
        except UnreadableError:
            if source.seekable:
                source.seek(0)
                return media(seeking=True)
            if not (self.source.seekable or is_known(head)):
                raise  # Raw audio from a live source has no end to wait for.
        source.on_disk()
        return self._decoder(source, part, head, name)

    def _window(self, start: int, size: int) -> ByteSource:
        window = self.source.window(start, size)
        return window if window is self.source else self.resources.enter_context(closing(window))

    def _sndfile(self, source: ByteSource, name: str) -> Decoder:
        from voxloom.stream.audio.sndfile import SoundFile

        # A few formats are told by the name alone. For one name, soundfile would insist on a rate.
        if source is self.source and self.path and self.path.suffix.lower() != ".raw":
            return SoundFile(os.fsencode(self.path), name)
        return SoundFile(source.on_disk(), name)


class _Resuming(Decoder):
    """libsndfile stops at the first damage in a FLAC file, so FFmpeg takes over there."""

    def __init__(self, decoder: Decoder, opener: Opener, name: str) -> None:
        self._decoder, self._opener, self._name, self._sought = decoder, opener, name, False
        self.rate, self.channels, self.length = decoder.rate, decoder.channels, decoder.length
        self.depth = decoder.depth

    def seek(self, frame: int) -> bool:
        self._sought = self._decoder.seek(frame)
        return self._sought

    def blocks(self, frames: int) -> Iterator[Samples]:
        given = 0
        try:
            for block in self._decoder.blocks(frames):
                given += len(block)
                yield block
        except DamageError:
            if self._sought:  # A span would end before it heard of the damage.
                raise
            with closing(self._opener.walked(self._name)) as whole:
                for block in whole.blocks(frames):
                    if len(block) > given:
                        yield block[given:]
                    given = max(given - len(block), 0)
            raise

    def close(self) -> None:
        self._decoder.close()


def _layout(header: Header, name: str) -> wav.Layout | None:
    """How to read the samples, if they are not compressed."""
    if header.layout and header.kind in ("wav", "w64"):
        order = "<" if header.layout.order == "little" else ">"
        return wav.layout_of(header.chunks.get(b"fmt ", b""), order, name)

    from voxloom.stream.audio import sndfile

    return sndfile.layout_of(header) if header.is_complete else None


def _find_frames(cursor: Cursor) -> tuple[str | None, int]:
    """Moves to the first frame, if one is near. Returns its format, and the bytes before it."""
    for size in _PARTIAL_FRAME, _SEARCHED:  # A live stream is not kept waiting for the second.
        for found in re.finditer(rb"(?s)[\xff\x0bVG]|(?=....G)", cursor.peek(size)):
            if (kind := cursor.kind(found.start())) in FRAMES:
                return kind, len(cursor.take(found.start()).strip(b"\0"))
    return None, 0


@functools.lru_cache(maxsize=8)  # Each span of a file asks again.
def _is_joined_flac(path: Path, changed: int) -> bool:
    with path.open("rb") as file, closing(ByteSource(file, True)) as source:
        return flac.is_joined(source)
