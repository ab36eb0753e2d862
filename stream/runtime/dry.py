"""A denoiser's limit on attenuation, for a stream that is resampled.

At the native rate the graph mixes the input back in. What it hears of any other stream has been
filtered, so there the dry signal bypasses both resamplers and is mixed in here.
"""

from dataclasses import dataclass

import numpy as np

from voxloom.engine.graph.cells import Array


@dataclass
class DrySignal:
    share: float
    waiting: Array  # the latest input, whose denoised audio is still to come

    def mix(self, tapped: Array | None, audio: Array, pending: int) -> None:
        """Mix into a turn's `audio`, after which the denoiser still owes `pending` samples.

        The start of `audio` is left alone if its input came before the limit was set.
        """
        if tapped is not None:
            self.waiting = np.concatenate([self.waiting, tapped])
        if (count := min(len(self.waiting) - pending, len(audio))) > 0:
            dry, self.waiting = self.waiting[:count], self.waiting[count:]
            share = np.float32(self.share)
            audio[-count:] = audio[-count:] * (1 - share) + dry * share
