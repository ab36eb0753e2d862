"""Running recordings, whose audio is there as fast as it is needed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import resources
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.results import Result, joined
from voxloom.stream.runtime.chain import Chain
from voxloom.stream.runtime.slots import SHARE
from voxloom.stream.stages.stage import Stage

_WHOLE = 1 << 18  # The caller has sized the blocks, so a step may take all of one.


def run(
    chain: Chain, blocks: Mapping[int, Array], ending: Sequence[int] = ()
) -> dict[int, list[Result]]:
    """Feed a block of samples to each of some slots, end some, and step until nothing waits."""
    for slot, samples in blocks.items():
        flat = np.ascontiguousarray(samples, np.float32).reshape(-1)
        chain.first.feed_floats(slot, flat.view(np.uint8).data)
    if ending:
        chain.first.end(ending)
    results = defaultdict[int, list[Result]](list)
    while chain.busy:
        for output in chain.step(_WHOLE):
            for slot, result in output.results(range(chain.first.slots)).items():
                results[slot].append(result)
    return results


def score(
    stages: Sequence[Stage],
    name: str,
    blocks: Iterable[Array],
    rate: int,
    backend: str = "native",
    far_end: bool = False,
) -> Result:
    """Run one whole recording. With a far end, its blocks have that as a second column."""
    chain, results = Chain(stages, 1, 1, backend, False, resources.cores()), list[Result]()
    try:
        slot = chain.open(rate, file=True, far_end=far_end)
    except StreamError as error:
        raise AudioError(f"{name}: {error}") from None
    for block in blocks:
        for at in range(0, len(block), SHARE):
            results += run(chain, {slot: block[at : at + SHARE]})[slot]
    return joined(results + run(chain, {}, [slot])[slot])
