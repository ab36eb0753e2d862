"""The networks that a decoder runs itself, because their inputs rest on its search."""

from collections.abc import Mapping

import numpy as np

from voxloom.engine import Engine, Model
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import DRAINED, STEPS
from voxloom.stream import snapshots

Ports = dict[str, Array]  # consecutive frames of each input or output
SavedNetworks = Mapping[str, Mapping[str, bytes]]  # by network, and then by memory


class Networks:
    """Runs networks by name. Each has a state for every slot."""

    def __init__(
        self, models: Mapping[str, Model], slots: int, threads: int = 1, backend: str = "native"
    ) -> None:
        self._engines = {name: Engine(x, slots, threads, backend) for name, x in models.items()}

    @property
    def failed(self) -> set[int]:
        """The slots for which a network has met NaN or infinity, and gives no more frames."""
        return {slot for engine in self._engines.values() for slot in engine.failed}

    def run(self, name: str, inputs: Mapping[int, Ports]) -> dict[int, Ports]:
        """Run the frames of many slots as one batch, and give each slot's outputs."""
        engine, each = self._engines[name], inputs.values()
        if not inputs:
            return {}
        joined = {port: np.concatenate([x[port] for x in each]) for port in engine.model.inputs}
        lengths = [len(next(iter(ports.values()))) for ports in each]
        outputs, counts = engine.run_many(joined, [*inputs], lengths)
        found, start = {}, 0
        for slot, count in zip(inputs, counts.tolist(), strict=True):
            found[slot] = {port: x[start : start + count] for port, x in outputs.items()}
            start += count
        return found

    def flush(self, name: str, slot: int) -> Ports:
        """End a stream, and give the outputs that the network's look-ahead still holds."""
        return self._engines[name].flush(slot)

    def reset(self, slot: int) -> None:
        for engine in self._engines.values():
            engine.reset(slot)

    def save(self, slot: int) -> SavedNetworks:
        return {
            name: {memory: x.tobytes() for memory, x in engine.query_state(slot).items()}
            for name, engine in self._engines.items()
        }

    def restore(self, slot: int, saved: SavedNetworks) -> None:
        """Take what `save` gave, which may have come from the network. Raises StreamError."""
        for name, engine in self._engines.items():
            state = snapshots.arrays_like(engine.query_state(slot), saved.get(name, {}))
            snapshots.check_finite(state.values())
            if state.get(DRAINED, 0) or not 0 <= state.get(STEPS, 0) <= 1 << 30:
                raise snapshots.refusal("its clocks are out of range")
            engine.set_state(slot, state)
