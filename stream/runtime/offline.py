"""Running one whole recording."""

from collections.abc import Callable, Iterable

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.structs import FLOATS
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.results import Result, joined
from voxloom.stream.runtime.slots import TURN, Slots


def score_blocks(
    slots: Slots, take: Callable[[int], int], name: str, blocks: Iterable[Array], rate: int
) -> Result:
    try:
        slot = take(rate)
    except StreamError as error:
        raise AudioError(f"{name}: {error}") from None
    results: list[Result] = []

    def run() -> None:
        while slots.busy:
            results.extend(each for news in slots.step() for each in news.results([0]).values())

    for block in blocks:
        for at in range(0, len(block), TURN):
            part = np.ascontiguousarray(block[at : at + TURN], np.float32).data.cast("B")
            slots.inbox.put(slot, part, FLOATS, len(part) // 2)
            run()
    slots.end([slot])
    run()
    return joined(results)
