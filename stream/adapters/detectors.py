"""One call's speech score, a window at a time.

A hub's turn costs about twenty times Silero's step, which pays only when it is shared by many
streams. A framework asks about one, so where a window is exactly one frame, the engine is stepped
directly. The scores have the same bits either way.
"""

import math
import weakref
from collections import deque
from functools import cached_property

import numpy as np

from voxloom.engine import Engine
from voxloom.engine.graph.cells import Array
from voxloom.stream.adapters.lines import DETECTOR_SLOTS, Line, Switchboard
from voxloom.stream.build.assembly import FILLED, OUTPUT, SAMPLES
from voxloom.stream.build.stages import Stage
from voxloom.stream.errors import StreamError

WINDOW_SECONDS = 0.032  # Silero's frame, by which all three interfaces count time

_steppers: dict[tuple[Switchboard, int], "_Stepper"] = {}


class Detector:
    """It holds a slot from its first window until `reset`, or until it is collected."""

    def __init__(self, board: Switchboard, rate: int) -> None:
        self.rate, self.window = rate, round(rate * WINDOW_SECONDS)
        self._board, self._line = board, Line(board, rate)
        self._seat: _Seat | None = None
        self._score = 0.0

    @property
    def instant(self) -> bool:
        """Whether `score` never waits, for a server or for other calls."""
        return self._stepper is not None

    def score(self, window: Array) -> float:
        """The mean score of the frames that end in this window, or else the previous score."""
        if len(window) != self.window:
            raise ValueError(f"give {self.window} samples at {self.rate} Hz, not {len(window)}")
        if self._stepper:
            seat = self._seat = self._seat or _Seat(self._stepper)
            return seat.score(window)
        if (result := self._line.run(window)) and len(result.scores):
            self._score = float(result.scores[:, 0].mean())
        return self._score

    def reset(self) -> None:
        """Free the slot. A further window starts a new stream."""
        self._seat, self._score = None, 0.0
        self._line.reset()

    @cached_property
    def _stepper(self) -> "_Stepper | None":
        pipeline, key = self._board.pipeline, (self._board, self.rate)
        if pipeline is None or self.rate not in pipeline.rates:
            return None
        stage = pipeline.stage_at(self.rate)
        framing = stage.framing
        hops = {framing.hop, framing.size - framing.lead, stage.layout.step}
        if hops != {self.window} or framing.edge != "zero" or stage.model.lookahead:
            return None
        with self._board.loading:
            if key not in _steppers:
                _steppers[key] = _Stepper(stage)
            return _steppers[key]


class _Stepper:
    """The engine that all the calls at one rate share. Threads may step different slots at once."""

    def __init__(self, stage: Stage) -> None:
        self.engine = Engine(stage.model, DETECTOR_SLOTS)
        self.size = stage.framing.size
        self.free = deque(reversed(range(DETECTOR_SLOTS)))


class _Seat:
    """A slot, which is freed when the last reference goes, and so never during a step."""

    def __init__(self, stepper: _Stepper) -> None:
        try:
            slot = stepper.free.pop()
        except IndexError:
            raise StreamError("full", f"all {DETECTOR_SLOTS} slots are in use") from None
        weakref.finalize(self, stepper.free.append, slot)
        self._engine, self._slots = stepper.engine, [slot]
        self._engine.reset(slot)
        self._frame = np.zeros(stepper.size, np.float32)
        self._inputs = {SAMPLES: self._frame[None], FILLED: np.full(1, stepper.size, np.float32)}

    def score(self, window: Array) -> float:
        self._frame[: -len(window)] = self._frame[len(window) :]
        self._frame[-len(window) :] = window
        score: float = self._engine.step(self._inputs, self._slots)[OUTPUT].item(0)
        if math.isnan(score):
            raise StreamError("failed", "the audio held NaN, infinity or a value above 1e30")
        return score
