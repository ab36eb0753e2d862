"""Threads that first need some machine code together each compile a copy of it."""

import subprocess
import sys

from support.pipelines import TINY

# With no cache, every call loses the race, and its copy lives only as long as its caller keeps it.
RACE = """
import gc, sys
import numpy as np
from voxloom.engine.codegen import turn
from voxloom.stream import Pipeline

copies, compile = [], turn._library.__wrapped__
turn._library = lambda: copies.append(compile()) or copies[-1]
with Pipeline.load(sys.argv[1]).hub(1) as hub:
    stream = hub.open("a", 8000)
    copies.clear()
    gc.collect()
    print(len(stream.run(np.zeros(8000)).scores))
"""


def test_a_hub_keeps_the_copy_that_it_calls():
    ran = subprocess.run([sys.executable, "-c", RACE, TINY], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert int(ran.stdout) > 0
