"""The trail: all that a search's tokens have passed, which is a lattice of words.

A step is a word, a mark or a join, and it points only to earlier steps. Following `before` from a
token's step gives its best path. Where two paths with different words meet, a join remembers the
one that lost as its `rival`, and how much more that cost. Of two with the same words only the
better is kept, as in a determinised lattice.

A path's *misfit* is its cost above that of taking the best score of every frame.
"""

from typing import Any, NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition.compiling import inline

MAX_STEPS = 1 << 22
BEAM = 8.0  # the most that a path of the lattice may cost above the best

STEP = np.dtype(
    [
        ("before", "<i4"),
        ("what", "<i4"),
        ("frame", "<i4"),
        ("text", "<u4"),  # a hash of the best path's words so far
        ("rival", "<i4"),  # of a join: the latest step of the path that lost, or -1
        ("cost", "<f4"),  # of a join: by how much it lost. Of any other step: the misfit so far.
    ]
)
WORD_BEGINS, PAUSE_BEGINS, JOIN = -1, -2, -3

_HEAD = np.dtype(
    [
        ("steps", "<i8"),
        ("frames", "<i8"),  # of this utterance
        ("beam", "<f8"),  # It narrows if the trail outgrows its room.
        ("misfit", "<f8"),  # of a token at cost 0
    ]
)
_ROOM, _ROOM_PER_TOKEN = 1 << 15, 8  # steps
_RECENT_JOINS = 8
_INF = np.float32(np.inf)


class Trail(NamedTuple):
    head: Array
    steps: Array
    extras: Array  # the least that a path through each step costs above the best
    places: Array

    @classmethod
    def blank(cls) -> "Trail":
        extras, places = np.empty(MAX_STEPS, np.float32), np.empty(MAX_STEPS, np.int32)
        return cls(np.zeros(1, _HEAD), np.empty(MAX_STEPS, STEP), extras, places)


def without_joins(saved: bytes) -> Array:
    """Read the trail of an older snapshot, whose steps have only the first three fields."""
    columns = np.frombuffer(saved, "<i4").reshape(-1, 3).T
    steps = np.zeros(columns.shape[1], STEP)
    steps["before"], steps["what"], steps["frame"], steps["rival"] = *columns, -1
    return steps


@inline
def record(trail: Trail, before: int, what: int, cost: Any) -> Any:
    """Add a step to a path of this cost, if there is anything to record. Returns its latest."""
    head = trail.head[0]
    if not what or head["steps"] == MAX_STEPS:
        return np.int32(before)
    step, text = trail.steps[head["steps"]], _text(trail, before)
    step["before"], step["what"], step["frame"] = before, what, head["frames"]
    step["text"] = (text + what) * 0x9E3779B97F4A7C1 >> 24 if what > 0 else text
    step["rival"], step["cost"] = -1, head["misfit"] + cost
    head["steps"] += 1
    return np.int32(head["steps"] - 1)


@inline
def join(trail: Trail, winner: int, rival: int, margin: Any) -> Any:
    """Merge two paths, of which the first is better by `margin`. Returns their latest step."""
    if winner == rival or not 0 <= margin < trail.head[0]["beam"]:
        return np.int32(winner)
    text, at = _text(trail, rival), np.int64(winner)
    # Half of the trail is kept for best paths, which nothing may crowd out.
    if text == _text(trail, winner) or trail.head[0]["steps"] >= MAX_STEPS // 2:
        return np.int32(winner)
    for _ in range(_RECENT_JOINS):  # The same rival tends to come again in the next frames.
        if at < 0 or trail.steps[at]["what"] != JOIN:
            break
        if trail.steps[at]["cost"] <= margin and _text(trail, trail.steps[at]["rival"]) == text:
            return np.int32(winner)
        at = trail.steps[at]["before"]
    step = record(trail, winner, JOIN, margin)
    trail.steps[step]["rival"], trail.steps[step]["cost"] = rival, margin
    return step


@inline
def prune(trail: Trail, tokens: Array) -> None:
    """Keep the steps that lie on a path to one of the tokens, within the beam."""
    head, steps, extras, places = trail.head[0], trail.steps, trail.extras, trail.places
    for at in range(head["steps"]):
        extras[at] = _INF
    for token in tokens:
        if token["step"] >= 0:
            extras[token["step"]] = 0
    for at in range(head["steps"] - 1, -1, -1):
        step = steps[at]
        if extras[at] < _INF:
            if step["before"] >= 0:
                extras[step["before"]] = min(extras[step["before"]], extras[at])
            if step["rival"] >= 0 and extras[at] + step["cost"] < head["beam"]:
                extras[step["rival"]] = min(extras[step["rival"]], extras[at] + step["cost"])
    kept = 0
    for at in range(head["steps"]):
        step = steps[at]
        if extras[at] < _INF:
            places[at] = before = places[step["before"]] if step["before"] >= 0 else -1
            if step["what"] != JOIN or extras[at] + step["cost"] < head["beam"]:
                step["before"] = before
                step["rival"] = places[step["rival"]] if step["rival"] >= 0 else -1
                steps[kept], places[at] = step, kept
                kept += 1
    for token in tokens:
        if token["step"] >= 0:
            token["step"] = places[token["step"]]
    head["steps"] = kept
    if kept > _ROOM + _ROOM_PER_TOKEN * len(tokens):
        head["beam"] *= 0.9


@inline
def _text(trail: Trail, at: int) -> Any:
    return np.int64(trail.steps[at]["text"] if at >= 0 else 0)
