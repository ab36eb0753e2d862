"""One module for each kind of node: its code, and the tables that drive it.

Kernels take their sizes and addresses from tables, so a model of thousands of nodes compiles to a
few dozen short functions.
"""
