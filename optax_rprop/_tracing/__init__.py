"""Knows a function by what it computes. Nothing here knows of fitting."""
