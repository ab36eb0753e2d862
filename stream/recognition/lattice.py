"""What an utterance's trail says: its best path, the chances of its words, and the next best.

A path is an array of steps' numbers, from the last to the first.
"""

import heapq
import itertools
import math
from collections.abc import Iterator

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition.compiling import kernel
from voxloom.stream.recognition.trail import JOIN

# A path's weight is exp(-scale * cost). Frames are not independent, so a scale of 1 is too sure.
_SCALE = 0.5
# The filler's misfit, for a word and for each of its frames. Like the scale, these were chosen to
# calibrate a chain model's confidences.
_FILLER, _FILLER_PER_FRAME = 4.0, 1.3
# Other streams wait while paths are ranked, so there are limits on the paths and steps tried.
_MAX_TRIES, _MAX_WALKED = 1000, 500_000


class Lattice:
    """All the paths end in the last of the steps."""

    def __init__(self, steps: Array) -> None:
        self._steps, self._chances = steps, np.zeros(len(steps) + 1)
        self._total = _forward_backward(steps, np.zeros(len(steps) + 1), self._chances)

    def posteriors(self, path: Array, near: int) -> list[float]:
        """Give each of a path's words the chance that it was said, within `near` frames of it."""
        whats = self._steps["what"].astype(np.int64)
        keys = whats << 32 | self._steps["frame"]
        own, words = keys[path[whats[path] > 0][::-1]], np.flatnonzero(whats > 0)
        if not len(own):
            return []
        # A word of the lattice counts for the nearest like it on the path.
        known, places = np.unique(own, return_inverse=True)
        nearest = (known[:-1] + np.diff(known) // 2).searchsorted(keys[words])
        chances = self._chances[words] * (np.abs(known[nearest] - keys[words]) <= near)
        return list(np.bincount(nearest, chances, len(known))[places].clip(max=1).tolist())

    def ranked(self) -> Iterator[tuple[Array, float]]:
        """Give paths with distinct words, from the best, each with its share of all the weight.

        Each is an earlier one that turns to the rival at one more join, nearer to the start.
        """
        whats, costs, rivals = self._steps["what"], self._steps["cost"], self._steps["rival"]
        waiting: list[tuple[float, int, Array, float, Array]] = []
        seen, order, walked = set[bytes](), itertools.count(), 0

        def offer(cost: float, path: Array, turns: Array) -> None:
            """Queue the first of a path's turns. The others cost more, so they wait for it."""
            if len(turns):
                total = cost + float(costs[path[turns[0]]])
                heapq.heappush(waiting, (total, next(order), path, cost, turns))

        cost, end, step = 0.0, np.zeros(0, np.int32), len(self._steps) - 1
        for _ in range(_MAX_TRIES):
            path = np.append(end, best_to(self._steps, step))
            own = whats[path]
            if (text := own[own > 0].tobytes()) not in seen:
                seen.add(text)
                yield path, math.exp(-_SCALE * cost - self._total)
                turns = len(end) + np.flatnonzero(own[len(end) :] == JOIN)
                offer(cost, path, turns[costs[path[turns]].argsort(kind="stable")])
            walked += len(path)
            if not waiting or walked > _MAX_WALKED:
                return
            cost, _, parent, base, turns = heapq.heappop(waiting)
            offer(base, parent, turns[1:])
            end, step = parent[: turns[0] + 1], int(rivals[parent[turns[0]]])


def best_to(steps: Array, step: int) -> Array:
    """Give the best path that ends in a step."""
    path = np.empty(step + 1, np.int32)
    return path[: _walk(steps, step, path)]


def against_filler(misfit: float, frames: int, words: int) -> float:
    """Give the chance that a word was one of the phrases' `words`, and not other speech.

    A search among phrases has few rivals, and is sure of whatever fits least badly. So each word
    gets one more rival: a filler that stands for all other speech, and is as likely as one word.
    """
    filler = _FILLER + _FILLER_PER_FRAME * frames + math.log(words)
    return 1 / (1 + math.exp(min(100, _SCALE * (misfit - filler))))


@kernel
def _forward_backward(steps: Array, totals: Array, chances: Array) -> float:
    """Find the chance that a path takes each step. Returns the log of all the paths' weight.

    `totals` and `chances` start as zeros, with a last element for the start, which is step -1.
    """
    for at in range(len(steps)):
        totals[at] = totals[steps[at]["before"]]
        if steps[at]["what"] == JOIN:
            rival = totals[steps[at]["rival"]] - _SCALE * steps[at]["cost"]
            totals[at] = np.logaddexp(totals[at], rival)
    chances[len(steps) - 1] = 1
    for at in range(len(steps) - 1, -1, -1):
        kept = chances[at] * math.exp(totals[steps[at]["before"]] - totals[at])
        chances[steps[at]["before"]] += kept
        chances[steps[at]["rival"]] += chances[at] - kept
    return float(totals[len(steps) - 1])


@kernel
def _walk(steps: Array, step: int, path: Array) -> int:
    count = 0
    while step >= 0:
        path[count] = step
        count, step = count + 1, steps[step]["before"]
    return count
