"""The baselines that search along lines, beside other libraries', in time to a target loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.optimize
import numpy as np
import pandas as pd
import scipy.optimize

from benchmarks import store
from benchmarks.problems import tasks
from benchmarks.speed.timing import side_by_side
from optax_rprop import baselines, minimize

_MOST_STEPS = 20_000
_GAIN = 1e-8  # the target, as a share of the first loss

Loss = Callable[[jax.Array], jax.Array]
Solvers = dict[str, Callable[[jax.Array], Any]]


def _paraboloid() -> tuple[Loss, jax.Array]:
    axes = tasks.paraboloid_axes(jax.random.key(0), 70, 30.0)
    return functools.partial(tasks.paraboloid, axes=axes), jnp.ones(70)


def _rosenbrock() -> tuple[Loss, jax.Array]:
    return lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2), jnp.zeros(14)


PROBLEMS = {"paraboloid": _paraboloid, "Rosenbrock": _rosenbrock}


def _solvers(method: str, loss: Loss, target: float) -> Solvers:
    import optimistix  # only the `peers` extra installs it

    def floored(x: jax.Array, _: None = None) -> jax.Array:
        """Flat below the target, so that a peer stops there by its own rule."""
        return jnp.maximum(loss(x), target)

    is_bfgs, value_and_grad = method == "bfgs", jax.jit(jax.value_and_grad(floored))
    options = {"gtol": 1e-100, "maxiter": _MOST_STEPS}
    solver: Any = (optimistix.BFGS if is_bfgs else optimistix.NonlinearCG)(rtol=1e-14, atol=1e-14)

    def ours(x: jax.Array) -> jax.Array:
        optimizer = getattr(baselines, method)()
        limits: Any = {"target_loss": target, "max_steps": _MOST_STEPS, "stop_early": False}
        return minimize(loss, x, optimizer, history=False, **limits).params

    def with_scipy(x: jax.Array) -> Any:
        name = "BFGS" if is_bfgs else "CG"
        return scipy.optimize.minimize(value_and_grad, x, jac=True, method=name, options=options).x

    def with_optimistix(x: jax.Array) -> Any:
        return optimistix.minimise(
            floored, solver, x, max_steps=10 * _MOST_STEPS, throw=False
        ).value

    def with_jax(x: jax.Array) -> jax.Array:
        return jax.scipy.optimize.minimize(floored, x, method="BFGS", options=options).x

    solvers = {"ours": jax.jit(ours), "SciPy": with_scipy, "Optimistix": jax.jit(with_optimistix)}
    return solvers | ({"jax.scipy": jax.jit(with_jax)} if is_bfgs else {})  # type: ignore[return-value]


def _line_solvers(loss: Loss, start: jax.Array) -> tuple[Solvers, float]:
    """Searches downhill from the start. The target leaves room for both sides' tolerance."""
    downhill = -jax.grad(loss)(start)
    along = jax.jit(lambda length, x: loss(x + length * downhill))

    def ours(x: jax.Array) -> jax.Array:
        return x + downhill * baselines.line_search(lambda t: along(t, x), loss(x)).step

    def with_scipy(x: jax.Array, tolerance: float = 2e-4) -> jax.Array:
        found = scipy.optimize.minimize_scalar(lambda t: float(along(t, x)), (0, 1), tol=tolerance)
        return x + downhill * found.x

    target = 1.001 * float(loss(with_scipy(start, 1e-10)))
    return {"ours": jax.jit(ours), "SciPy": with_scipy}, target


def _race(method: str, problem: str) -> pd.DataFrame:
    with jax.enable_x64(True):
        loss, start = PROBLEMS[problem]()
        if method == "line_search":
            solvers, target = _line_solvers(loss, start)
        else:
            target = _GAIN * float(loss(start))
            solvers = _solvers(method, loss, target)
        times = side_by_side({k: functools.partial(v, start) for k, v in solvers.items()}, rounds=3)
        seconds = {
            name: times[name].best if loss(solve(start)) <= target else np.inf
            for name, solve in solvers.items()
        }
    ours = seconds.pop("ours")
    peer = min(seconds, key=seconds.__getitem__)
    ratio = seconds[peer] / ours if np.isfinite(ours) else 0.0
    return pd.DataFrame(
        [{"case": f"{method}, {problem}", "peer": peer, "ratio": ratio, "seconds": ours}]
    )


def run(problems: tuple[str, ...] = tuple(PROBLEMS)) -> dict[str, pd.DataFrame]:
    """Each row names the fastest peer that reached the target."""
    methods = ("bfgs", "conjugate_gradient", "line_search")
    table = pd.concat(store.parts(_race, [(m, p) for m in methods for p in problems]))
    return {store.on_platform("searches"): table}
