"""From a graph to machine code for this CPU. Start at `program`."""
