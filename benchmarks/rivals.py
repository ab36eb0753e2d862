"""Finding each peer's best settings for a network, with its results checked against ours."""

import functools
from typing import NamedTuple

import click

from benchmarks.peers import runtimes
from benchmarks.timing import Work, fastest
from voxloom.engine import Engine, Model
from voxloom.engine.debug.probe import largest_error
from voxloom.engine.graph.cells import Array
from voxloom.stream import extras
from voxloom.tools.common import report
from voxloom.tools.options.networks import Network
from voxloom.tools.peers import litert
from voxloom.tools.peers.runtimes import Buffers, can_run, noise

TOLERANCE = 1e-4
_CHECKED_STEPS = 5
_BATCHES = (16, 32, 64, 128, 256, 512)


class Rival(NamedTuple):
    step: Work
    batch: int
    error: float  # against our float32 results


def installed(int8: bool = False) -> list[type[runtimes.Runtime]]:
    kinds = [runtimes.OnnxRuntime, runtimes.OpenVino, *[runtimes.OnnxRuntimeInt8] * int8]
    found = [runtime for runtime in kinds if runtime.installed()]
    if not found:
        report("warning", f"there is no peer to compare with; {extras.advice('peers')}")
    return found


def check(name: str, made: Array, expected: Array, tolerance: float = TOLERANCE) -> None:
    """Refuse to compare the speeds of two things that give different results."""
    if made.size != expected.size or not made.size:
        raise click.ClickException(f"{name}: {made.size} results came, not {expected.size}")
    if (error := largest_error(made, expected)) > tolerance:
        raise click.ClickException(f"{name}: the results differ by {error:.1e}")


def rivals(network: Network, streams: int, int8: bool = False) -> dict[str, Rival]:
    if network.options.get("time"):
        return {}
    if not can_run(network):
        return {litert.NAME: _litert(network)} if streams == 1 and litert.serves(network) else {}
    found = {runtime.name: _best(runtime, network, streams) for runtime in installed(int8)}
    return {name: rival for name, rival in found.items() if rival}


def _litert(network: Network) -> Rival:
    """With or without XNNPACK. Its variables belong to one stream, so it is given no batches."""
    frames, expected = checked(network.model, 1)
    found = {}
    for xnnpack in True, False:
        peer = litert.LiteRt(network, network.model.inputs, xnnpack)
        *_, made = map(peer.step, frames)
        error = max(largest_error(y, made[name][None]) for name, y in expected.items())
        if error > TOLERANCE and not peer.quantised:
            raise click.ClickException(f"{litert.NAME}: the results differ by {error:.1e}")
        found[xnnpack] = Rival(functools.partial(peer.step, frames[0]), 1, error)
    return found[fastest({key: rival.step for key, rival in found.items()})]


def _best(runtime: type[runtimes.Runtime], network: Network, count: int) -> Rival | None:
    model = network.model
    frames, expected = checked(model, count)
    sizes = {size for size in _BATCHES if count % size == 0} | {min(count, _BATCHES[-1]), 1}
    found, trouble = dict[int, Rival](), ""
    for batch in sorted(sizes, reverse=True) if runtimes.batch_axes(network, model) else [1]:
        if batch == 1 and found and count > _BATCHES[0]:
            break  # one by one is of use only if the open axis turned out to be no batch
        try:
            streams = runtimes.Streams(runtime, network, model, count, batch)
            for frame in frames:
                streams.step(frame)
            made = streams.outputs()
            error = max(largest_error(y, made[name][:count]) for name, y in expected.items())
        except Exception as failure:  # each peer has exceptions of its own
            trouble = f"it fails: {str(failure).strip().splitlines()[-1]}"
            continue
        if error <= TOLERANCE or runtime is runtimes.OnnxRuntimeInt8:
            found[batch] = Rival(functools.partial(streams.step, frames[0]), batch, error)
        else:
            trouble = f"its results differ by {error:.1e}"
    if not found:
        report("warning", f"{network.title}: {runtime.name} is left out, since {trouble}")
        return None
    steps = {batch: rival.step for batch, rival in found.items()}
    return found[fastest(steps) if len(steps) > 1 else min(steps)]


def checked(model: Model, count: int) -> tuple[list[Buffers], Buffers]:
    """The frames that every contender is checked on, and this model's results for the last."""
    engine = Engine(model, count)
    frames = [noise(model, count, seed) for seed in range(_CHECKED_STEPS)]
    *_, results = map(engine.step, frames)
    return frames, results
