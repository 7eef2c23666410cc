"""Argument checks. Traced values pass unchecked: `inject_hyperparams` supplies those."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_rprop._support.conversion import check_unmasked
from optax_rprop._support.trees import PyTree, is_traced


def check_numbers(name: str, setting: PyTree, holds: Callable[[Any], Any], wanted: str) -> None:
    """Raises unless `holds` is true for every number in `setting`."""
    for leaf in [None] if setting is None else jax.tree.leaves(setting):
        if callable(leaf):
            raise TypeError(
                f"`{name}` must be a number, not a schedule. Rprop adapts its own step sizes; to "
                "anneal them, schedule their cap: "
                "`optax.inject_hyperparams(irprop_plus)(max_step_size=schedule)`."
            )
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"`{name}` must be a number that is {wanted}, but got {leaf!r}.")
        check_unmasked(name, leaf)
        if not is_traced(leaf) and not np.all(holds(np.asarray(leaf, np.float64))):
            raise ValueError(f"`{name}` must be {wanted}, but got {leaf}.")


def check_scalar(name: str, setting: Any, holds: Callable[[Any], Any], wanted: str) -> None:
    check_numbers(name, setting, holds, wanted)
    if isinstance(setting, dict) or np.ndim(setting):
        raise ValueError(f"`{name}` must be one number that is {wanted}, but got {setting}.")


def check_count(name: str, count: Any, least: int = 1) -> None:
    if not isinstance(count, int | np.integer) or count < least:
        raise ValueError(f"`{name}` must be a Python integer, {least} or more, but got {count!r}.")


def check_optional_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None:
            check_count(name, count)


def check_tuples(**arguments: Any) -> None:
    for name, argument in arguments.items():
        if type(argument) is not tuple:
            raise TypeError(f"`{name}` must be a tuple. For one argument, write `{name}=(data,)`.")


def check_rates(eta_minus: Any, eta_plus: Any) -> None:
    check_scalar("eta_minus", eta_minus, lambda x: 0 < x < 1, "between 0 and 1, such as 0.5")
    check_scalar("eta_plus", eta_plus, lambda x: 1 < x < np.inf, "above 1, such as 1.2")


def check_step_sizes(initial: PyTree, smallest: PyTree, largest: PyTree) -> None:
    check_numbers("initial_step_size", initial, lambda x: (x > 0) & (x < np.inf), "finite, above 0")
    check_numbers("min_step_size", smallest, lambda x: (x >= 0) & (x < np.inf), "finite, 0 or more")
    check_numbers("max_step_size", largest, lambda x: x > 0, "above 0")
    check_order("min_step_size", smallest, "max_step_size", largest)


def check_order(low_name: str, low: PyTree, high_name: str, high: PyTree) -> None:
    """Raises if `low` exceeds `high`. Either may be a prefix of the other."""

    def check_pair_order(below: ArrayLike, above: ArrayLike) -> None:
        if np.any(np.asarray(below) > np.asarray(above)):
            raise ValueError(
                f"`{low_name}` ({below}) is above `{high_name}` ({above}). "
                f"Lower `{low_name}` or raise `{high_name}`."
            )

    check_pairs(check_pair_order, low, high)


def check_pairs(check: Callable[[ArrayLike, ArrayLike], None], low: PyTree, high: PyTree) -> None:
    """Calls `check` on the concrete leaves of `low` and `high` that apply to one parameter."""
    if jax.tree.structure(low) == jax.tree.structure(high):  # type: ignore[operator]
        pairs = list(zip(jax.tree.leaves(low), jax.tree.leaves(high), strict=True))
    else:
        paths = itertools.product(jax.tree.leaves_with_path(low), jax.tree.leaves_with_path(high))
        pairs = [(x, y) for (a, x), (b, y) in paths if a[: len(b)] == b[: len(a)]]
    for pair in pairs:
        if not is_traced(pair):
            check(*pair)


def check_inexact(
    params: PyTree, advice: str = "`optax.masked` hides a leaf from an optimiser"
) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        dtype = getattr(leaf, "dtype", type(leaf))
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} has type {dtype}, which has no gradient. "
                f"Cast it with `.astype(float)`, or keep it out of the parameters: {advice}."
            )


def count_rows(**tables: PyTree) -> int:
    """The length of the leading axis, which all leaves must share."""
    count = None
    for name, table in tables.items():
        for path, leaf in jax.tree.leaves_with_path(table):
            count = count or np.shape(leaf)[:1]
            if np.shape(leaf)[:1] != count or count in ((), (0,)):
                raise ValueError(
                    f"Every array in `{name}` needs one leading row per start, but "
                    f"{name}{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}"
                    + (f", and there are {count[0]:,} starts. " if count else ". ")
                    + "Stack the rows into one array, as `jax.vmap(init)(keys)` or `jnp.stack` do. "
                    "Data that all starts share belongs in `args`."
                )
    return count[0] if count else 0


def check_loss(name: str, value: Any) -> None:
    if isinstance(value, tuple | list | dict):
        raise TypeError(
            f"{name} must be a real scalar, but got a {type(value).__name__}. "
            "For a loss that returns (loss, aux), use `has_aux=True`."
        )
    if np.shape(value) != () or jnp.iscomplexobj(value):
        raise ValueError(
            f"{name} must be a real scalar, but has shape {np.shape(value)} and dtype "
            f"{jnp.result_type(value)}. Reduce it first, for example with `jnp.mean`."
        )


def loss_and_aux(output: Any, has_aux: bool) -> tuple[Any, PyTree]:
    """From what a loss function returned."""
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError("With `has_aux=True`, the loss function must return a pair (loss, aux).")
    loss, aux = output if has_aux else (output, None)
    check_loss("The loss", loss)
    return loss, aux


def in_domain(value: jax.typing.ArrayLike | None) -> jax.typing.ArrayLike:
    """Whether `value=`, if there is one, is finite."""
    if value is None:
        return True
    check_loss("`value`", value)
    return jnp.isfinite(value)


def check_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must be an Optax transformation, but got {optimizer!r}. "
            "Call the factory: `irprop_plus()`, not `irprop_plus`."
        )
