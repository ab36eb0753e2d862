"""Time inside a graph: windows over frames, look-ahead, subsampling and joining graphs.

A graph takes one input frame a step. A value that needs future frames is simply late, and its
`Clock` says by how much. All of it is built from memories and `where`; no kernel knows of time.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import CellTable
from voxloom.engine.graph.formula import INT
from voxloom.engine.graph.nodes import DRAINED, SATURATIONS, STEPS, Graph, Input, Memory

WRAP = 1 << 30  # The step count stops growing here, but keeps its phase.


class Clock(NamedTuple):
    """A value holds its frame j on step `delay + j * stride`, and nothing of use on other steps."""

    delay: int = 0
    stride: int = 1
    surplus: int = 0  # input frames by which it is longer than the input (see `Graph`)

    @property
    def end(self) -> int:
        """The value is past its last frame once `Timeline.drained` is above this."""
        return self.delay + self.surplus


EVERY_STEP = Clock()


class Timeline:
    """Adds time to the graph under construction. Use one for a builder, and `finish` here."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._counters: dict[str, Tensor] = {}
        self._period = 1
        self._names: set[str] = set()
        # Each count of saturations: its name, its old and new values, and when its graph ends.
        self._counts: list[tuple[str, Tensor, Tensor, int]] = []

    @property
    def steps(self) -> Tensor:
        """The number of steps before this one, as int32."""
        if STEPS not in self._counters:
            self._counters[STEPS] = self.builder.memory(STEPS, np.zeros(()), INT)
        return self._counters[STEPS]

    @property
    def drained(self) -> Tensor:
        """0 until the input ends; then 1, 2, ... on the steps of the flush."""
        if DRAINED not in self._counters:
            self._counters[DRAINED] = self.builder.memory(DRAINED, np.zeros(()))
        return self._counters[DRAINED]

    def when(self, clock: Clock, new: Tensor, otherwise: Tensor | float) -> Tensor:
        """`new` on the steps when the clock has a frame. Writing this freezes a memory between."""
        b = self.builder
        if clock.stride > 1:
            self._period = math.lcm(self._period, clock.stride)
            phase = b.map("rem", self.steps, clock.stride)
            new = b.where(b.map("equal", phase, clock.delay % clock.stride), new, otherwise)
        return b.where(self.steps >= clock.delay, new, otherwise) if clock.delay else new

    def unique(self, name: str) -> str:
        """A name for a memory, not handed out before."""
        chosen, count = name, 1
        while chosen in self._names:
            count += 1
            chosen = f"{name}#{count}"
        self._names.add(chosen)
        return chosen

    def window(
        self,
        name: str,
        x: Tensor,
        clock: Clock,
        left: int,
        right: int,
        edge: Literal["zero", "repeat"],
    ) -> tuple[Tensor, Clock]:
        """Frames j - left to j + right of x, along a new first axis, and the clock of j.

        `edge` says what lies before the first frame and after the last.
        """
        b, held = self.builder, left + right
        if not held:
            return x[None], clock
        limits.check_size((held + 1, *x.shape))
        name = self.unique(name)
        past = stored = b.memory(name, np.zeros((held, *x.shape)))
        if edge == "repeat":
            past = b.where(self.steps <= clock.delay, x, stored)
        if right:
            x = b.where(self.drained > clock.end, stored[-1] if edge == "repeat" else 0, x)
        frames = b.concat([past, x[None]])
        b.write(name, self.when(clock, frames[1:], stored))
        return frames, clock._replace(delay=clock.delay + right * clock.stride)

    def padded(self, name: str, x: Tensor, held: int) -> Tensor:
        """An input's last `held` + 1 frames. Its first and last frames go on for ever, each way."""
        return self.window(name, x, EVERY_STEP, 0, max(held, 1), "repeat")[0][-1 - held :]

    def delay(self, name: str, x: Tensor, clock: Clock, to: Clock) -> Tensor:
        """x, held back so that it keeps time with a later clock."""
        frames, rest = divmod(to.delay - clock.delay, clock.stride)
        if frames < 0 or to.stride % clock.stride:
            raise ModelError(f"{name!r} joins values that have different frame rates")
        if rest:  # between x's own steps only a line that moves on every step can deliver it
            frames, clock = to.delay - clock.delay, Clock(clock.delay)
        return self.window(name, x, clock, frames, 0, "zero")[0][0]

    def inline(
        self,
        name: str,
        graph: Graph,
        inputs: Mapping[str, Tensor],
        clock: Clock = EVERY_STEP,
        padding: int = 0,
    ) -> tuple[dict[str, Tensor], Clock]:
        """Run another graph, a step for each frame of its inputs. Returns its outputs and clock.

        Its inputs go on for `padding` steps after the stream's own have ended.
        """
        b = self.builder
        new = CellTable(graph.sizes, np.int64)  # node 0 is zero in both graphs
        memories: dict[str, tuple[str, Tensor]] = {}
        for number, node in enumerate(graph.nodes[1:], 1):
            if isinstance(node, Input):
                given = inputs[node.name]
                if given.size != node.size:
                    raise ModelError(
                        f"input {node.name!r} takes {node.size} values of shape {node.shape}, "
                        f"but is given {given.size}"
                    )
                cells = given.cells
            elif isinstance(node, Memory) and node.name == DRAINED:
                late = b.map("max", 0, self.drained - (clock.end + padding)) + (clock.stride - 1)
                cells = b.map("floor", late / clock.stride).cells
            elif isinstance(node, Memory):
                own = self.unique(f"{name}/{node.name}")
                memories[node.name] = own, b.memory(own, node.initial, node.dtype)
                cells = memories[node.name][1].cells
            else:
                cells = b.add(node.rewired(new))
            new.of(number)[:] = cells.ravel()
        for inner, (own, old) in memories.items():
            value = self.when(clock, Tensor(b, new[graph.writes[inner]], old.dtype), old)
            b.write(own, value)
            if SATURATIONS in inner:
                end = clock.end + padding + graph.tail * clock.stride
                self._counts.append((own, old, value, end))
        outputs = {key: Tensor(b, new[cells]) for key, cells in graph.outputs.items()}
        delay = clock.delay + graph.lookahead * clock.stride
        surplus = clock.surplus + graph.surplus * clock.stride
        return outputs, Clock(delay, clock.stride * graph.stride, surplus)

    def finish(self, outputs: Mapping[str, Tensor], clock: Clock = EVERY_STEP) -> Graph:
        """The graph of outputs that share this clock. They are zero on the steps between."""
        b = self.builder
        with b.layer("timing"):
            outputs = {name: self.when(clock, x, 0) for name, x in outputs.items()}
            for name, old, new, end in self._counts:
                if end < clock.end:  # the rest of the flush is for a later graph
                    b.write(name, b.where(self.drained > end, old, new))
            if clock.delay or clock.end or DRAINED in self._counters:
                b.write(DRAINED, self.drained + (self.drained > 0))
            if STEPS in self._counters:
                count = self.steps + 1
                b.write(STEPS, b.where(count < WRAP, count, count - self._period))
        return b.finish(outputs, *clock)
