"""Experiments and timings. Run from a checkout: `python -m benchmarks --help`."""
