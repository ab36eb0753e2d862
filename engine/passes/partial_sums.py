"""Convolutions along time that remember their unfinished outputs, in place of their inputs.

Each frame is multiplied by all the taps as it comes, and each product waits in the sum that it
belongs to. The arithmetic is as much, but a layer that narrows has far less state to move. The
memories change, so this runs only on request.
"""

from dataclasses import replace

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import ZERO, Array, Cells, cells_of, element_of, node_of, sources
from voxloom.engine.graph.nodes import Affine, DynamicAffine, Graph, IntegerAffine, Memory, Node
from voxloom.engine.passes.rewrite import readers, rewrite


def keep_partial_sums(graph: Graph) -> Graph:
    """Rewrite each convolution whose state becomes smaller by it."""
    found: dict[int, tuple[str, Array]] = {}  # by affine: its memory, and its taps
    for number, users in enumerate(readers(graph)):
        memory, inner = graph.nodes[number], users - {len(graph.nodes)}
        if isinstance(memory, Memory) and len(inner) == 1:
            (user,) = inner
            taps = _taps(graph, number, memory, graph.nodes[user])
            if taps is not None:
                found[user] = memory.name, taps
    gone = {name for name, _ in found.values()}

    def visit(b: Builder, number: int, node: Node) -> Cells:
        if isinstance(node, Memory) and node.name in gone:
            return np.full(node.size, ZERO)
        if not isinstance(node, Affine) or number not in found:
            return b.add(node)
        (name, taps), (groups, rows, outputs) = found[number], node.shape
        weights = np.concatenate([node.weights[..., each] for each in taps], axis=1)
        bias = np.pad(node.bias, ((0, 0), (0, weights.shape[1] - outputs)))
        with b.layer(node.layer):
            wide = replace(node, inputs=(node.inputs[0][..., taps[0]],), weights=weights, bias=bias)
            if isinstance(wide, DynamicAffine):
                wide = replace(wide, scales=np.tile(wide.scales, len(taps)))
            products = Tensor(b, b.add(wide))
            products = products.reshape(groups, rows, len(taps), outputs).transpose(2, 0, 1, 3)
            waiting = b.memory(f"{name}/sums", np.zeros(products[1:].shape))
            sums = b.concat([products[:-1] + waiting, products[-1:]])
        b.write(f"{name}/sums", sums[1:])
        return sums[0].cells.ravel()

    writes = {name: cells for name, cells in graph.writes.items() if name not in gone}
    return rewrite(replace(graph, writes=writes), visit)


def _taps(graph: Graph, number: int, memory: Memory, user: Node) -> Array | None:
    """A row of `user`'s taps for each age, from 0, if it is a convolution over this memory."""
    if not isinstance(user, Affine) or isinstance(user, IntegerAffine):
        return None
    if user.activation or not memory.initial.ndim:
        return None
    held, cells = len(memory.initial), user.inputs[0]
    written = graph.writes[memory.name].reshape(held, -1)
    newest, width = written[-1], written.shape[1]
    shifts = np.array_equal(written[:-1].ravel(), cells_of(number, memory.size)[width:])
    results = replace(graph, writes=graph.writes | {memory.name: newest}).results
    leaks = any(number in sources(each) for each in results)
    if not shifts or leaks or memory.initial.any() or user.size >= width:
        return None
    old, element = node_of(cells) == number, element_of(cells)
    ages = np.where(old, held - element // width, 0)
    age = ages.max(axis=(0, 1))
    if ((ages != age) & (cells != ZERO)).any() or np.ptp(np.bincount(age, minlength=held + 1)):
        return None
    taps = np.argsort(age, kind="stable").reshape(held + 1, -1)
    fresh = np.where(old, newest[element % width], cells)[..., taps]  # the same places, now
    return taps if (fresh == fresh[..., :1, :]).all() else None
