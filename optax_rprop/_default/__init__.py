"""`rotated_rprop`, the default optimiser."""
