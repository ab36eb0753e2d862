"""The peers that only benchmarks and tests run."""
