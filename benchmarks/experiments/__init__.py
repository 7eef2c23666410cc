"""Each experiment computes tables. `benchmarks.reporting` draws them."""
