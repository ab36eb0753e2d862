"""Audio for when the user gives none."""

import numpy as np

from voxloom.engine.graph.cells import Array


def babble(rate: int, seconds: float) -> Array:
    """Gliding harmonics that come and go, over faint noise."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(3 * time)) / rate
    voice = sum(np.sin(k * phase) / k * (1 + np.sin(k + 9 * time)) for k in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.003, len(time))
    return np.asarray(0.05 * voice * np.sin(4 * time).clip(0) + noise, np.float32)
