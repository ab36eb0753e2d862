"""nnet3: a graph of named nodes, which read each other at offsets in time."""
