"""A worker: the process that runs a share of a server's streams."""
