"""A whole input, which may be several files joined end to end.

Every byte of it is audio, known metadata, or reported as a failure. A `Part` finds which bytes
belong to one file, its decoder gets no others, and `Joined` accounts for all that is left.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from voxloom.stream.audio.cursor import Cursor
from voxloom.stream.audio.mixing import Mixer
from voxloom.stream.audio.parts import Part
from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE, Resampler
from voxloom.stream.audio.sources import DamageError, Decoder, Samples, cut_short
from voxloom.stream.errors import AudioError, warn


class Sound(NamedTuple):
    rate: int
    samples: Samples  # (frames, channels)


class Opened(NamedTuple):
    part: Part
    decoder: Decoder
    announced: int | None = None  # bytes of samples, in a format whose header states them


class Joined(Decoder):
    """Its rate and channels are the first file's. A fault spoils only the file that it is in."""

    def __init__(self, cursor: Cursor, name: str, open: Callable[[str], Opened]) -> None:
        """`open` takes a name for messages, and opens the file that starts at the cursor."""
        self._cursor, self._name, self._open = cursor, name, open
        self._opened = open(name)
        first = self._opened.decoder
        self.rate, self.channels, self.length = first.rate, first.channels, first.length
        self.depth, self.has_tracks = first.depth, first.has_tracks
        self._seconds = 0.0
        self._fault: DamageError | None = None  # the first
        self._unread = 0  # bytes

    def blocks(self, frames: int) -> Iterator[Samples]:
        yield from conformed(self._sounds(frames), self, frames, self._name)
        if self._fault:
            lost = f"; {self._unread:,} bytes of it were not read" * bool(self._unread)
            raise DamageError(f"{self._fault}{lost}", self._fault.intact)

    def close(self) -> None:
        self._opened.decoder.close()

    def _sounds(self, frames: int) -> Iterator[Sound]:
        cursor = self._cursor
        yield from self._decoded(self._name, frames)
        while self._find_next():
            name, start = f"{self._name}: the file joined at {self._seconds:.3f} s", cursor.position
            try:
                self._opened = self._open(name)
            except AudioError as error:
                self._fail(str(error), self._seconds)
                cursor.skip(start == cursor.position)
                self._skip_junk()
                self._unread += cursor.position - start
            else:
                yield from self._decoded(name, frames)

    def _decoded(self, name: str, frames: int) -> Iterator[Sound]:
        (part, decoder, announced), began, count = self._opened, self._seconds, 0
        fault, intact = None, None
        with closing(decoder):
            try:
                for block in decoder.blocks(frames):
                    count += len(block)
                    yield Sound(decoder.rate, block)
            except AudioError as error:
                fault, intact = str(error), getattr(error, "intact", None)
        seconds = count / decoder.rate
        self._seconds += seconds
        left = part.finish()
        # An index may follow a container's audio, but all that follows a header is samples.
        lost = part.lost + (0 if announced is None else left)
        if part.is_cut and announced and part.given:
            byte_rate = decoder.byte_rate or (seconds and part.given / seconds)
            fault = f"{name}: {cut_short(seconds, announced / byte_rate)}" if byte_rate else fault
        if part.is_cut:
            fault = fault or f"{name}: cut short after {seconds:.3f} s"
        if fault:
            self._fail(fault, began + (seconds if intact is None else intact))
        elif lost and part.damage is not None:
            self._fail(f"{name}: cut short or damaged", began)
        if lost:
            self._lose(lost)

    def _find_next(self) -> bool:
        """Moves to the next file, past metadata and anything else."""
        cursor = self._cursor
        while True:
            cursor.skip_zeros()
            cursor.skip_tags()
            if cursor.at_end():
                return False
            if cursor.kind():
                return True
            self._lose(cursor.skip(1) + self._skip_junk())

    def _skip_junk(self) -> int:
        cursor = self._cursor
        return sum(map(len, cursor.until(cursor.at_start)))

    def _lose(self, size: int) -> None:
        self._unread += size
        cause = f"what follows {self._seconds:.3f} s is neither audio nor known metadata"
        self._fail(f"{self._name}: {cause}", self._seconds)

    def _fail(self, message: str, intact: float) -> None:
        self._fault = self._fault or DamageError(message, intact)


def conformed(sounds: Iterable[Sound], to: Decoder, frames: int, name: str) -> Iterator[Samples]:
    """Blocks of up to `frames`, at the rate and with the channels of a decoder."""
    for (rate, channels), run in groupby(sounds, lambda x: (x.rate, x.samples.shape[1])):
        blocks: Iterable[Samples] = (sound.samples for sound in run)
        if channels != to.channels:
            if channels > 1:
                warn(
                    f"{name}: its channels change from {to.channels} to {channels}, which are mixed"
                )
            mixed = Mixer(rate, channels).mix_all(blocks)
            blocks = (np.tile(block[:, None], to.channels) for block in mixed)
        if rate != to.rate:
            if not MIN_RATE <= min(rate, to.rate) <= max(rate, to.rate) <= MAX_RATE:
                raise AudioError(f"{name}: its rate changes from {to.rate} to {rate} Hz")
            blocks = _resampled(blocks, rate, to.rate, to.channels)
        for block in blocks:
            yield from (block[at : at + frames] for at in range(0, len(block), frames))


def _resampled(
    blocks: Iterable[Samples], rate: int, target: int, channels: int
) -> Iterator[Samples]:
    resampler, slots = Resampler(rate, target, channels), np.arange(channels)
    for block in chain(filter(len, blocks), [np.empty((0, channels), np.float32)]):
        counts = np.full(channels, len(block))
        made, _ = resampler.push(
            slots, np.asarray(block.T, np.float32).ravel(), counts, counts == 0
        )
        yield made.reshape(channels, -1).T
