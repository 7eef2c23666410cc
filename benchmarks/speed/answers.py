"""The time from the call to the answer, with the default optimiser: one fit, and 2,000."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.optimize

from benchmarks import methods, store
from benchmarks.problems import tasks
from benchmarks.speed.timing import in_a_new_process, once, side_by_side
from optax_rprop import minimize, multistart

_TIMES = np.linspace(0, 8, 50, dtype=np.float32)
_START = np.array([1, 1, 0], np.float32)
_NETWORK_STEPS = 100
_RTOL = 1e-6  # Optimistix's: a few roundings of float32
_SAME = 1e-4  # of the lowest loss: a fit that is so near has succeeded


def _decay(t: Any, size: Any, rate: Any, floor: Any, *, xp: Any = jnp) -> Any:
    return size * xp.exp(-rate * t) + floor


def _measurements(count: int) -> Any:
    rng = np.random.default_rng(0)
    truth = rng.uniform([1, 0.3, -1], [5, 2, 1], (count, 3)).T[..., None]
    noise = rng.normal(0, 0.05, (count, len(_TIMES)))
    return np.float32(_decay(_TIMES, *truth, xp=np) + noise)


def _curve_fit() -> tuple[Callable[[Any], Any], Any, int]:
    (y,), start = _measurements(1), dict(zip(("size", "rate", "floor"), _START, strict=True))
    return lambda p: jnp.mean((_decay(_TIMES, **p) - y) ** 2), start, 1000


def _network() -> tuple[Callable[[Any], Any], Any, int]:
    problem = tasks.dense("sunspots", (24, 24, 24, 1))
    return problem.loss, methods.rows(problem.starts(1))[0], _NETWORK_STEPS


FIRST = {"a curve fit": _curve_fit, "a network of four layers": _network}


def _first_call(case: str, ours: bool) -> float:
    import optimistix  # only the `peers` extra installs it

    loss, start, steps = FIRST[case]()
    start = jax.block_until_ready(jax.device_put(start))  # JAX is awake, as in a user's script
    if ours:
        return once(lambda: minimize(loss, start, max_steps=steps))
    solver: Any = optimistix.LBFGS(_RTOL, _RTOL)
    return once(
        lambda: optimistix.minimise(
            lambda p, _: loss(p), solver, start, max_steps=steps, throw=False
        )
    )


def _race_to_a_first_answer(case: str) -> dict[str, Any]:
    rounds = [[in_a_new_process(_first_call, case, it) for it in (True, False)] for _ in range(3)]
    ours, theirs = np.min(rounds, axis=0)
    name = f"first call, {case}"
    return {"case": name, "peer": "Optimistix's L-BFGS", "ratio": theirs / ours, "seconds": ours}


def many_fits(count: int) -> list[dict[str, Any]]:
    """`succeeded` is the share of fits that reach the lowest loss of any method."""
    import optimistix

    ys, starts = _measurements(count), np.tile(_START, (count, 1))

    def residuals(p: Any, y: Any) -> Any:
        return _decay(_TIMES, *p) - y

    def with_scipy(y: Any) -> Any:
        return scipy.optimize.curve_fit(lambda *args: _decay(*args, xp=np), _TIMES, y, _START)[0]

    @jax.jit
    @jax.vmap
    def with_optimistix(y: Any) -> Any:
        solver: Any = optimistix.LevenbergMarquardt(_RTOL, _RTOL)
        return optimistix.least_squares(residuals, solver, _START, y, throw=False).value

    def loss(p: Any, y: Any) -> Any:
        return jnp.mean(residuals(p, y) ** 2)

    calls: dict[str, Callable[[], Any]] = {
        "ours": lambda: multistart(loss, starts, each=(ys,)).params,
        "a loop of curve_fit": lambda: np.array(list(map(with_scipy, ys))),
        "Optimistix's Levenberg-Marquardt": lambda: with_optimistix(ys),
    }
    times = side_by_side(calls, rounds=3)
    losses = pd.DataFrame({name: jax.vmap(loss)(call(), ys) for name, call in calls.items()})
    succeeded = losses.le((1 + _SAME) * losses.min(axis=1), axis=0).mean()
    seconds = {
        "warm": {name: it.best for name, it in times.items()},
        "first call": {name: it.best + it.compiling for name, it in times.items()},
    }
    return [
        {
            "case": f"{count:,} fits with their own data, {when}",
            "peer": peer,
            "ratio": taken[peer] / taken["ours"],
            "seconds": taken["ours"],
            "succeeded": succeeded["ours"],
            "peer_succeeded": succeeded[peer],
        }
        for when, taken in seconds.items()
        for peer in list(calls)[1:]
    ]


def run() -> dict[str, pd.DataFrame]:
    first = store.parts(_race_to_a_first_answer, [(case,) for case in FIRST])
    return {store.on_platform("answers"): pd.DataFrame(first + many_fits(2000))}
