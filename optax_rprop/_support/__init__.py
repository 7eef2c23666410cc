"""Helpers that know nothing of Rprop."""
