"""Fixed point: from a float graph to one with integer affines. Start at `quantize`."""
