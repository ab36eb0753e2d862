"""Seeded graphs: random ones with memories, fan-out and views, and a small LSTM."""

import numpy as np

from voxloom.engine import Model
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.timing import Clock, Timeline


def random_graph(seed, operations=25):
    """Values stay small, so that rounding errors do not grow and results can be compared."""
    rng = np.random.default_rng(seed)
    b = Builder()
    time = Timeline(b)

    def size():
        return int(rng.choice([1, 2, 3, 7, 16, 17, 33, 48, 70, 130]))

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    def view(n):
        """n elements, by one of the ways in which models move data."""
        x = pool[-1 - min(int(rng.geometric(0.4)) - 1, len(pool) - 1)]
        match rng.integers(7):
            case 0:
                x = b.concat([x, pool[rng.integers(len(pool))]])
            case 1:
                x = x[rng.integers(x.size) :]
            case 2:
                x = x[::-1]
            case 3:
                x = x[rng.integers(x.size, size=n)]
            case 4:
                x = b.concat([x.move(np.pad, (2, 1)), normal(2)])
        return x.move(np.resize, n)

    def affine():
        groups, rows, taps = rng.integers(1, 4), rng.choice([1, 1, 2, 5, 11]), size()
        outputs = size()
        x = view(groups * rows * taps).reshape(groups, rows, taps)
        y = b.affine(x, normal(groups, outputs, taps) / taps, normal(groups, outputs))
        if rng.random() < 0.5:
            y = y * normal(outputs).clip(-1, 1) + normal(groups, 1, 1)
        return y.transpose(0, 2, 1) if rng.random() < 0.3 else y

    def unary():
        x = pool[-1] if rng.random() < 0.6 else view(size())
        op = str(rng.choice(["tanh", "sigmoid", "abs", "neg", "erf", "sin", "atan", "relu", "one"]))
        return b.map("max", 0, x) if op == "relu" else x * 1 if op == "one" else b.map(op, x)

    def binary():
        x = view(size())
        others = [view(x.size), view(x.size), view(1), normal(x.size), float(rng.random()), x]
        other = others[rng.integers(len(others))]
        op = str(rng.choice(["add", "sub", "mul", "min", "max"]))
        return b.map("tanh", b.map(op, *((x, other) if rng.random() < 0.5 else (other, x))))

    def reduce():
        rows, taps = rng.integers(1, 5), size()
        op = str(rng.choice(["add", "min", "max"]))
        return b.reduce(op, view(rows * taps).reshape(rows, taps)) / (taps if op == "add" else 1)

    def delayed():
        return time.window("past", view(size()), Clock(), 2, 0, "repeat")[0]

    pool = [b.input(f"x{i}", (size(),)) for i in range(rng.integers(1, 3))]
    memories = {f"m{i}": b.memory(f"m{i}", normal(size())) for i in range(rng.integers(1, 4))}
    pool += memories.values()
    makers = [affine, affine, unary, unary, unary, binary, binary, binary, reduce, delayed]
    for _ in range(operations):
        pool.append(makers[rng.integers(len(makers))]().reshape(-1)[:400])
    names = list(memories)
    for name, memory in memories.items():
        another = memories[names[rng.integers(len(names))]]  # so that memories swap and shift
        source = another[::-1] if rng.random() < 0.3 else pool[rng.integers(len(pool))]
        b.write(name, source.move(np.resize, memory.size))
    outputs = {"last": pool[-1], "view": view(size()), "any": pool[rng.integers(len(pool))]}
    return time.finish(outputs)


def random_inputs(model, rows, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: rng.standard_normal((rows, *shape)).astype(np.float32)
        for name, shape in model.inputs.items()
    }


def assert_same_bits(a, b):
    assert a.keys() == b.keys()
    for name in a:
        assert a[name].shape == b[name].shape, name
        assert a[name].tobytes() == b[name].tobytes(), name


def assert_close(a, b, tolerance=2e-5):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(a[name], b[name], tolerance, tolerance, err_msg=name)


def small_lstm(inputs=40, cells=36, outputs=12, seed=0):
    rng = np.random.default_rng(seed)
    b = Builder()
    x, h, c = (
        b.input("x", (inputs,)),
        b.memory("h", np.zeros(cells)),
        b.memory("c", np.zeros(cells)),
    )
    with b.layer("gates"):
        weights = rng.uniform(-0.2, 0.2, (4 * cells, inputs + cells))
        sums = b.affine(b.concat([x, h]), weights, rng.random(4 * cells)).reshape(4, cells)
    with b.layer("cell"):
        i, f, o = (b.map("sigmoid", sums[gate]) for gate in range(3))
        new = f * c + i * b.map("tanh", sums[3])
        hidden = o * b.map("tanh", new)
    with b.layer("scores"):
        y = b.affine(hidden, rng.uniform(-0.3, 0.3, (outputs, cells)))
    b.write("h", hidden)
    b.write("c", new)
    return Model(b.finish({"y": y}))
