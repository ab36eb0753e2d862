"""From a graph to machine code for this CPU. Start at `program`."""

from voxloom.engine.codegen import interpreter

interpreter.require()
