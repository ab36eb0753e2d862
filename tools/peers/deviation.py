"""How far scores are from a reference, in the figures that OpenVINO's speech sample printed."""

import math
from dataclasses import dataclass

import numpy as np

from voxloom.engine.graph.cells import Array


@dataclass
class Deviation:
    """Sums over the absolute error, so that rows can come in pieces."""

    rows: int = 0
    values: int = 0
    largest: float = 0
    total: float = 0
    squares: float = 0
    roots: float = 0  # of each row's mean square

    def add_rows(self, scores: Array, reference: Array) -> None:
        if scores.size:
            with np.errstate(all="ignore"):
                error = np.abs(scores.astype(np.float64) - reference.astype(np.float32))
                error[np.isnan(error)] = np.inf
                squares = error * error
                roots = np.sqrt(squares.mean(axis=1)).sum()
                sums = map(float, (error.max(), error.sum(), squares.sum(), roots))
            self.add(Deviation(len(error), error.size, *sums))

    def add(self, other: "Deviation") -> None:
        self.rows += other.rows
        self.values += other.values
        self.largest = max(self.largest, other.largest)
        self.total += other.total
        self.squares += other.squares
        self.roots += other.roots

    def figures(self) -> dict[str, float]:
        mean, square = (x / max(self.values, 1) for x in (self.total, self.squares))
        return {
            "max error": self.largest,
            "avg error": mean,
            "avg rms error": self.roots / max(self.rows, 1),
            "stdev error": math.sqrt(max(square - mean * mean, 0)),
        }
