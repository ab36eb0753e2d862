"""A whole input, which may be several files joined end to end. Each of those is a member.

Every byte of it is audio, known metadata, or reported as a failure. A `Member` finds which bytes
belong to one file, its decoder gets no others, and `Joined` accounts for all that is left.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from voxloom.stream.audio.cursor import ENDLESS, Cursor
from voxloom.stream.audio.mixing import Mixer
from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE, Resampler
from voxloom.stream.audio.sources import AudioFile, DamageError, Samples, cut_short
from voxloom.stream.errors import AudioError, warn

# A walk moves the cursor to the end of a member, and yields the bytes that the decoder needs.
Walk = Callable[["Member"], Iterator[bytes]]


class Sound(NamedTuple):
    rate: int
    samples: Samples  # (frames, channels)


class Member:
    """One file of an input. It reads like a pipe that ends with that file, and notes faults."""

    def __init__(self, cursor: Cursor, kind: str | None, head: bytes, walk: Walk) -> None:
        self.cursor, self.kind, self.start = cursor, kind, cursor.position
        self.head = head  # its first bytes
        self.announced: int | None = None  # bytes of samples, if a header states them
        self.byte_rate = 0  # if every second takes as many bytes
        self.given = 0  # bytes
        self.lost = 0  # bytes that are neither audio nor metadata
        self.damage: int | None = None  # the bytes given before the first loss that audio follows
        self.is_cut = False
        self._pieces, self._piece = filter(None, walk(self)), b""

    def read(self, size: int) -> bytes:
        piece = self._piece or next(self._pieces, b"")
        data, self._piece = piece[:size], piece[size:]
        self.given += len(data)
        return data

    def finish(self) -> int:
        """Moves the cursor to the end. Returns the bytes that the decoder has not taken."""
        left, self._piece = len(self._piece) + sum(map(len, self._pieces)), b""
        return left

    def exactly(self, size: int) -> Iterator[bytes]:
        """Yields the next `size` bytes, and notes that the file is cut short if it lacks them."""
        end = self.cursor.position + size
        yield from self.cursor.pieces(size)
        self.is_cut |= self.cursor.position < end and size != ENDLESS


class Joined:
    """Decodes all members at the first's rate and channels. A fault spoils only its member."""

    def __init__(
        self, cursor: Cursor, name: str, open: Callable[[str], tuple[Member, AudioFile]]
    ) -> None:
        """`open` takes a name for messages, and opens the member that starts at the cursor."""
        self._cursor, self._name, self._open = cursor, name, open
        self._member, self._first = open(name)
        self._seconds = 0.0
        self._fault: DamageError | None = None  # the first
        self._unread = 0  # bytes

    def audio(self) -> AudioFile:
        return replace(self._first, decode=self._decode, seek=None)

    def _decode(self, frames: int) -> Iterator[Samples]:
        first = self._first
        yield from conformed(self._sounds(frames), first.rate, first.channels, frames, self._name)
        if self._fault:
            lost = f"; {self._unread:,} bytes of it were not read" if self._unread else ""
            raise DamageError(f"{self._fault}{lost}", self._fault.intact)

    def _sounds(self, frames: int) -> Iterator[Sound]:
        cursor = self._cursor
        yield from self._sounds_of(self._member, self._first, frames)
        while self._find_next():
            start = cursor.position
            try:
                opened = self._open(f"{self._name}: the file joined at {self._seconds:.3f} s")
            except AudioError as error:
                self._fail(str(error), self._seconds)
                self._skip_junk(start)
            else:
                yield from self._sounds_of(*opened, frames)

    def _sounds_of(self, member: Member, audio: AudioFile, frames: int) -> Iterator[Sound]:
        name, began, count, fault, intact = audio.name, self._seconds, 0, None, None
        try:
            for block in audio.decode(frames):
                count += len(block)
                yield Sound(audio.rate, block)
        except AudioError as error:
            fault, intact = str(error), getattr(error, "intact", None)
        seconds = count / audio.rate
        self._seconds += seconds
        left = member.finish()
        # An index may follow a container's audio, but all that follows a header is samples.
        lost = member.lost + (0 if member.announced is None else left)
        if member.is_cut:
            byte_rate = member.byte_rate or (seconds and member.given / seconds)
            if member.announced and member.given and byte_rate:
                fault = f"{name}: {cut_short(seconds, member.announced / byte_rate)}"
            fault = fault or f"{name}: cut short after {seconds:.3f} s"
        if fault:
            self._fail(fault, began + (seconds if intact is None else intact))
        elif lost and member.damage is not None:
            self._fail(f"{name}: cut short or damaged", began)
        if lost:
            self._unread += lost
            self._fail_on_junk()

    def _find_next(self) -> bool:
        """Moves to the next member, past metadata and anything else."""
        cursor = self._cursor
        while True:
            cursor.skip_zeros()
            cursor.skip_tags()
            if cursor.at_end():
                return False
            if cursor.kind():
                return True
            self._skip_junk(cursor.position)
            self._fail_on_junk()

    def _skip_junk(self, start: int) -> None:
        """Moves to the next file or tag after `start`, and counts the bytes between as unread."""
        cursor = self._cursor
        if cursor.position == start:
            cursor.skip(1)
        self._unread += cursor.position - start + sum(map(len, cursor.until(cursor.at_start)))

    def _fail_on_junk(self) -> None:
        cause = f"what follows {self._seconds:.3f} s is neither audio nor known metadata"
        self._fail(f"{self._name}: {cause}", self._seconds)

    def _fail(self, message: str, intact: float) -> None:
        self._fault = self._fault or DamageError(message, intact)


def conformed(
    sounds: Iterable[Sound], rate: int, channels: int, frames: int, name: str
) -> Iterator[Samples]:
    """Converts sounds to blocks of up to `frames`, all with this rate and these channels."""
    for (own_rate, own_channels), run in groupby(sounds, lambda x: (x.rate, x.samples.shape[1])):
        blocks: Iterable[Samples] = (sound.samples for sound in run)
        if own_channels != channels:
            if own_channels > 1:
                change = f"its channels change from {channels} to {own_channels}"
                warn(f"{name}: {change}, which are mixed")
            mixed = Mixer(own_rate, own_channels).mix_all(blocks)
            blocks = (np.tile(block[:, None], channels) for block in mixed)
        if own_rate != rate:
            if not MIN_RATE <= min(own_rate, rate) <= max(own_rate, rate) <= MAX_RATE:
                raise AudioError(f"{name}: its rate changes from {rate} to {own_rate} Hz")
            blocks = _resampled(blocks, own_rate, rate, channels)
        for block in blocks:
            yield from (block[at : at + frames] for at in range(0, len(block), frames))


def _resampled(
    blocks: Iterable[Samples], rate: int, target: int, channels: int
) -> Iterator[Samples]:
    resampler, slots = Resampler(rate, target, channels), np.arange(channels)
    for block in chain(filter(len, blocks), [np.empty((0, channels), np.float32)]):
        samples, counts = np.asarray(block.T, np.float32).ravel(), np.full(channels, len(block))
        made, _ = resampler.push(slots, samples, counts, last=counts == 0)
        yield made.reshape(channels, -1).T
