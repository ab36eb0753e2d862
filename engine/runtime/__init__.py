"""This package runs a graph over many slots. Start at `engine`."""
