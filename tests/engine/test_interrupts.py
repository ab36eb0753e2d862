"""Ctrl-C in a step must not leave its slots busy."""

import itertools

from support.graphs import random_inputs, small_lstm
from support.interrupts import interrupted
from voxloom.engine import Engine


def test_ctrl_c_at_any_moment_of_a_step():
    engine = Engine(small_lstm())
    inputs = random_inputs(engine.model, 1)
    for moment in itertools.count():
        if not interrupted(lambda: engine.step(inputs), moment):
            break
        engine.reset()
    assert moment > 10
