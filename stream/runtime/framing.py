"""Cutting many streams into frames."""

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.frontends.base import Framing
from voxloom.stream.runtime import ragged


class Framer:
    def __init__(self, framing: Framing, slots: int) -> None:
        self._framing = framing
        # The first frame waits for the samples that it shows reversed, if any.
        self._least = {"zero": 1, "mirror": framing.lead, "reflect": framing.lead + 1}[framing.edge]
        self.history = ragged.History(slots, max(framing.size, self._least))

    def push(
        self, slots: Array, samples: Array, counts: Array, last: Array
    ) -> tuple[Array, Array, Array]:
        """The frames that these samples complete, how full each is, and each stream's count.

        A stream marked `last` also gives the frames that reach past its end.
        """
        framing = self._framing
        firsts = self._complete(self.history.seen[slots])
        line, origins = self.history.extend(slots, samples, counts)
        seen = self.history.seen[slots]
        totals = self._complete(seen)
        for i in np.flatnonzero(last):
            totals[i] = max(totals[i], framing.count(int(seen[i])))

        made = totals - firsts
        begins = ragged.ramps(firsts, made) * framing.hop - framing.lead
        origins, seen = origins.repeat(made), seen.repeat(made)
        filled = np.minimum(seen - begins, framing.size)
        if len(slots) == 1 and made[0] and not last[0]:
            # A history starts as zeros, so the frames of a lone stream can be a view of it.
            first = origins[0] + begins[0]
            if (first if framing.edge == "zero" else begins[0]) >= 0:
                frames = ragged.windows(line, framing.size)[first :: framing.hop][: made[0]]
                return frames, filled.astype(np.float32), made
        outside = (begins < 0) | (filled < framing.size)
        frames = ragged.windows(line, framing.size)[np.where(outside, 0, origins + begins)]
        if outside.any():
            frames[outside] = self._edges(line, origins[outside], begins[outside], seen[outside])
        return frames, np.maximum(filled, 0).astype(np.float32), made

    def _complete(self, seen: Array) -> Array:
        framing = self._framing
        frames = (seen + (framing.lead - framing.size + framing.hop)) // framing.hop
        return np.asarray(np.maximum(frames, 0) * (seen >= self._least))

    def _edges(self, line: Array, origins: Array, begins: Array, seen: Array) -> Array:
        """Frames that reach outside their streams."""
        at, length = begins[:, None] + np.arange(self._framing.size), seen[:, None]
        if self._framing.edge == "mirror":
            at %= 2 * length
            at = np.minimum(at, 2 * length - 1 - at)
        elif self._framing.edge == "reflect":
            at %= np.maximum(2 * length - 2, 1)
            at = np.minimum(at, 2 * length - 2 - at)
        # Older samples may be in `line` too, but only for some ways of chunking.
        oldest = np.minimum(begins, seen - self.history.recent.shape[1]).clip(0)
        inside = (at >= oldest[:, None]) & (at < length)
        return np.where(inside, line.take(origins[:, None] + at, mode="clip"), np.float32(0))
