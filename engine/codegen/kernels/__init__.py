"""Each kind of node has a module here, which emits its code and makes the tables that drive it.

Kernels take their sizes and addresses from tables, so a model of thousands of nodes compiles to a
few dozen short functions. Each module's `lower` gives a node's call. A *tap* is a term of a sum.
"""
