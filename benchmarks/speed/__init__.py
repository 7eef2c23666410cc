"""Timings, each beside its peers in the same run."""
