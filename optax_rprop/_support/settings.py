"""JAX's settings, which belong to a thread."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def without_debugging(x64: bool | None = None) -> Iterator[None]:
    """Switches off the aids that change no value. Stepping on a NaN is part of the method."""
    with (
        jax.enable_x64(jax.enable_x64.value if x64 is None else x64),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
