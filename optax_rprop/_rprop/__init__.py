"""The sign rule, the four variants, and the wrappers for momentum and bounds."""
