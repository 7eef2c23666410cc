"""The call: from the user's parameters to one vector, and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from optax_rprop._driver.problem import Problem, define
from optax_rprop._rprop.bounds import is_blocked
from optax_rprop._run.result import Result
from optax_rprop._support import devices
from optax_rprop._support.settings import without_debugging
from optax_rprop._support.trees import PyTree, as_real, from_real, is_traced
from optax_rprop._tracing.traced import compiled
from optax_rprop._uncertainty import covariance
from optax_rprop._uncertainty.covariance import Remark
from optax_rprop._uncertainty.curvature import Surface
from optax_rprop._uncertainty.result import Uncertainty

_MOST_PARAMETERS = 1000  # the work grows as their cube


@without_debugging()
def uncertainty(
    negative_log_likelihood: Callable[..., Any],
    params: PyTree,
    *,
    args: tuple[Any, ...] = (),
    fixed: PyTree = None,
    bounds: Any = None,
) -> Uncertainty:
    """Standard errors at a minimum, from the inverse of the Hessian.

    It needs only first derivatives, and works under `jit` and `vmap`. It takes
    up to 1,000 real parameters that are not fixed, and some tens of gradients for each.

    Args:
        negative_log_likelihood: Called as `negative_log_likelihood(params, *args)`.
            For a chi-square, pass half of it.
        params: The minimum, such as `result.params`.
        args: As for `minimize`.
        fixed: Likewise. It sets the size of the matrices, so it cannot be traced.
        bounds: Likewise. The function is evaluated only inside them.

    Examples:
        >>> data = jnp.array([4.0, 5.0, 7.0, 8.0])
        >>> uncertainty(lambda p: jnp.sum((data - p["mean"]) ** 2) / 2, {"mean": 6.0})
        parameter  value  error
        mean        6.00   0.50
    """
    if isinstance(params, Result):
        raise TypeError("`uncertainty` takes the parameters: pass `result.params`.")
    if is_traced(fixed):
        raise TypeError("`fixed` sets the size of the covariance. Pass Python or NumPy booleans.")
    losses, data = (negative_log_likelihood, None), (args, ())
    problem = define(losses, False, optax.identity(), (bounds, fixed), params, data, stacked=False)
    if any(jnp.finfo(x.dtype).bits < 32 for x in jax.tree.leaves(problem.start)):
        raise TypeError("Half precision is too coarse for error bars. Cast `params` to float32.")
    places, names = _not_fixed(problem)
    with devices.follow_inputs(problem):
        found = compiled(_compute, problem)(problem.shared(), problem.start, places)
    # Host callbacks in the loss are known only for as long as `problem` lives.
    return Uncertainty(*jax.block_until_ready(found), names)  # type: ignore[call-arg]


def _not_fixed(problem: Problem) -> tuple[np.ndarray, tuple[str, ...]]:
    """The places of those entries among all real ones, and their names."""
    leaves = jax.tree.leaves_with_path(problem.start)
    masks = [
        np.broadcast_to(~np.asarray(held)[..., None], (*x.shape, 1 + jnp.iscomplexobj(x)))
        for held, (_, x) in zip(
            jax.tree.leaves(problem.fixed) or [False] * len(leaves), leaves, strict=True
        )
    ]
    count = sum(map(np.count_nonzero, masks))
    if not 0 < count <= _MOST_PARAMETERS:
        raise ValueError(
            f"`uncertainty` takes 1 to {_MOST_PARAMETERS:,} real parameters that are not fixed, "
            f"but got {count:,}. " + ("Hold the others with `fixed=`." if count else "Free one.")
        )
    names = []
    for (path, _), mask in zip(leaves, masks, strict=True):
        stem = "".join(
            f"[{k.idx}]" if hasattr(k, "idx") else "." + jax.tree_util.keystr((k,), simple=True)
            for k in path
        )
        stem = stem[1:] if stem.startswith(".") else "params" + stem
        parts = (".real", ".imag") if mask.shape[-1] == 2 else ("",)
        names += [
            f"{stem}{index or ''}{parts[part]}" for *index, part in np.argwhere(mask).tolist()
        ]
    return np.flatnonzero(np.concatenate([mask.ravel() for mask in masks])), tuple(names)


def _compute(problem: Problem, params: PyTree, places: jax.Array) -> tuple[Any, ...]:
    whole, unravel = ravel_pytree(jax.tree.map(as_real, params))

    def to_vector(tree: PyTree) -> jax.Array:
        return ravel_pytree(jax.tree.map(as_real, tree))[0][places]

    def to_tree(vector: jax.Array, others: jax.Array = whole) -> PyTree:
        return jax.tree.map(from_real, unravel(others.at[places].set(vector)), params)

    def evaluate(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, _, grads = problem.evaluate(to_tree(vector), ())
        return loss.astype(whole.dtype), to_vector(optax.tree.conj(grads))

    def confine(vector: jax.Array) -> jax.Array:
        return to_vector(problem.clip(to_tree(jnp.nan_to_num(vector))))

    point = confine(whole[places])
    loss, grad = evaluate(point)
    lower, upper = map(to_vector, problem.corners(params))
    eps = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(params))
    surface = Surface(evaluate, confine, point, loss, ~is_blocked(lower, upper, point, grad), eps)
    roots, remarks, _ = covariance.estimate(surface, grad)
    on_a_bound = ((point <= lower) | (point >= upper)) & (remarks != int(Remark.no_minimum))
    remarks = jnp.where(on_a_bound, int(Remark.on_a_bound), remarks)

    peaks = jnp.max(jnp.abs(roots), axis=0, keepdims=True)  # a variance may overflow
    errors = peaks[0] * jnp.linalg.vector_norm(roots / peaks, axis=0)
    units = jnp.where((remarks == int(Remark.none))[None], roots / errors[None], jnp.nan)
    correlation = jnp.clip(jnp.matmul(units.T, units, precision="highest"), -1, 1)
    missing = jnp.where(remarks == int(Remark.not_determined), jnp.inf, jnp.nan)
    errors = jnp.where(remarks == int(Remark.none), errors, missing)
    matrix = jnp.fill_diagonal(correlation * jnp.outer(errors, errors), errors**2, inplace=False)
    table = whole[places], errors, remarks
    return to_tree(errors, jnp.zeros_like(whole)), matrix, correlation, table
