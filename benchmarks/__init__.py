"""Speed beside the peers, measured from a checkout with `python -m benchmarks`."""
