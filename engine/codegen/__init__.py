"""This package compiles a graph to machine code for this CPU. Start at `program`.

A batch's scratch memory has one of two layouts. Many streams are *interleaved*, with one in each
vector lane. A few are *separate*: each has scratch of its own, and its elements fill the lanes.
"""

from voxloom.engine.codegen import python

python.require_known_abi()
