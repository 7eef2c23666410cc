"""`minimize` and `multistart`. docs/architecture.md names the parts."""
