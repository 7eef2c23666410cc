"""Data, networks and losses. Nothing here knows about an optimiser."""
