"""Runs turns with every array against a page that may not be touched, and no room to spare."""

import ctypes
import math
import mmap

import numpy as np

from support.turns import NATIVE, echoing, noise, passing, run_at_random
from voxloom.engine.codegen import python
from voxloom.engine.runtime import turn
from voxloom.stream import ragged
from voxloom.stream.audio import resample
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.runtime.slots import Slots

RATES = 1000, 1234, NATIVE, NATIVE, NATIVE, 11025, 16000, 44100, 44101, 48000, 768000
PAGE = mmap.PAGESIZE


class GuardedNumpy:
    def __init__(self, side):
        self._side = side

    def __getattr__(self, name):
        return getattr(np, name)

    def zeros(self, shape, dtype=float):
        size = math.prod(np.atleast_1d(shape)) * np.dtype(dtype).itemsize
        pages = np.frombuffer(mmap.mmap(-1, size + -size % PAGE + 2 * PAGE), np.uint8)
        for guard in pages[:PAGE], pages[-PAGE:]:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), PAGE, 0) == 0
        start = PAGE if self._side == "before" else len(pages) - PAGE - size
        return np.ndarray(shape, dtype, pages, start)

    def empty(self, shape, dtype=float):
        array = self.zeros(shape, dtype)
        array[...] = np.nan  # so that using what was never written fails the stream
        return array

    def copy(self, values):
        array = self.zeros(np.shape(values), np.asarray(values).dtype)
        array[...] = values
        return array


def run(side):
    guarded = turn.np = ragged.np = GuardedNumpy(side)
    turn._SMALL = 0
    python.contents_of = lambda array: (python.data_of(array), python.length_of(array))
    design, bands, plain = resample._design, resample._bands, turn.Turn.run
    resample._design = lambda *rates: guarded.copy(design(*rates))
    resample._bands = lambda *rates: (bands(*rates)[0], *map(guarded.copy, bands(*rates)[1:]))

    def tight(self, packets, audio, *limits):
        self._set(**dict.fromkeys(turn.ROOM, 0))
        table = guarded.copy(np.frombuffer(packets, np.uint8))
        made = plain(self, table, guarded.copy(np.frombuffer(audio, np.uint8)), *limits)
        packets[:] = table.tobytes()
        return made

    turn.Turn.run = tight
    random = np.random.default_rng(0)
    for trial in range(40):
        size, hop = int(random.choice([1, 5, 13])), int(random.integers(1, 30))
        edge, lead = ("zero", "mirror", "reflect")[trial % 3], int(random.integers(2 * size))
        stage = echoing(size, hop, lead, edge) if trial % 4 else passing(13, lead)
        if far_end := trial % 6 == 3:
            stage = echoing(size, hop, lead, edge, channels=2)
        count, longest = (150, 100) if trial < 2 else (4, 1500)
        kinds = zip(random.choice(RATES, count), random.choice(list(ENCODINGS), count), strict=True)
        clips = [
            (rate, name, noise(random, name, 2 * random.integers(longest // 2)), far_end and i > 0)
            for i, (rate, name) in enumerate(kinds)
        ]
        results = run_at_random(
            random, Slots(lambda _, stage=stage: stage, count), clips, guarded.empty
        )
        assert not any(result.error for result in results)
    print("no fault")
