"""DeepFilterNet's own runtime, libDF, through its C interface."""

import ctypes
import os
import weakref
from pathlib import Path

import numpy as np

from voxloom.engine.graph.cells import Array

HOP, DELAY = 480, 1440  # samples
_NO_LIMIT = 100.0  # dB
_SCALE = np.float32(1 / 32768)


class LibDf:
    """One stream. Raises OSError or AttributeError if `library` is not a build of libDF."""

    def __init__(self, library: Path, archive: Path, limit_db: float = _NO_LIMIT) -> None:
        calls = ctypes.CDLL(str(library.absolute()))
        calls.df_create.restype = ctypes.c_void_p
        state = calls.df_create(os.fsencode(archive), ctypes.c_float(limit_db), None)
        self._process, self._heard, self._made = calls.df_process_frame, *np.zeros((2, HOP), "f4")
        pointers = state, self._heard.ctypes.data, self._made.ctypes.data
        self._arguments = [*map(ctypes.c_void_p, pointers)]
        weakref.finalize(self, calls.df_free, self._arguments[0])

    def __call__(self, packet: bytes) -> Array:
        """The audio for a hop of 16-bit samples, `DELAY` samples late."""
        np.multiply(np.frombuffer(packet, np.int16), _SCALE, out=self._heard)
        self._process(*self._arguments)
        return self._made.copy()
