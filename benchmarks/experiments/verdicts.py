"""Whether `converged` can be believed on CUTEst, and how promptly it comes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy.optimize

from benchmarks import methods, peers, store
from benchmarks.experiments.outside import BUDGET
from benchmarks.problems import cutest
from benchmarks.problems.data import Array
from optax_rprop import Result, minimize

_JUDGE_BUDGET = 1000
_PLAIN = 100  # tolerances: the judge stops once it has gained so much


def allowances(
    loss: Callable[[Array], Any], result: Result, true: float, bounds: Any = None
) -> tuple[float, float]:
    """The rounding of a result's loss, whose value in float64 is `true`, and the tolerance."""
    x, ours = result.params, float(result.loss)
    eps = float(np.finfo(x.dtype).eps)
    # How far the loss strays when the parameters change by up to four roundings.
    shares = 4 * eps * np.random.default_rng(0).uniform(-1, 1, (8, len(x)))
    points = np.clip(x * (1 + shares), *bounds or (-np.inf, np.inf)).astype(x.dtype)
    noise = np.nanmax([0, *(abs(float(loss(point)) - ours) for point in points)])
    # A minimum of zero takes its size from the fall.
    size = max(abs(ours), min(float(result.history[0]) - ours, 1))
    rounding = noise + abs(true - ours) + eps * size
    return rounding, rounding + eps ** (2 / 3) * abs(ours)


def _judge(name: str, precision: str) -> dict[str, Any]:
    entry = cutest.entries()[name]
    with jax.enable_x64(True):
        loss, start, bounds = entry.build()
        exact = jax.jit(jax.value_and_grad(loss))

    with jax.enable_x64(precision == "float64"):
        # 1. Fit.
        result = minimize(loss, start.astype(precision), bounds=bounds, max_steps=BUDGET)
        result = jax.device_get(methods.finished(result))
        ours, losses = float(result.loss), np.asarray(result.history, float)

        # 2. Work out what the precision allows.
        point = np.asarray(result.params, float)
        with jax.enable_x64(True):
            true = float(exact(point)[0])
        rounding, tolerance = allowances(lambda x: exact(x)[0], result, true, bounds)

    # 3. Let L-BFGS-B try to do better from there, always in float64.
    how: Any = {"method": "L-BFGS-B", "bounds": bounds and scipy.optimize.Bounds(*bounds)}
    how["options"] = {"gtol": 0, "ftol": 0, "maxcor": 30}
    theirs = peers.with_scipy(exact, point, _JUDGE_BUDGET, true - _PLAIN * tolerance, **how)
    gain = true - np.nanmin([true, *theirs])
    jax.clear_caches()

    def evaluations_within(margin: float) -> int:
        return int(result.evaluation_history[np.argmax(losses <= ours + margin)])

    return {
        "problem": name,
        "precision": precision,
        "held_out": entry.held_out,
        "size": len(start),
        "status": str(result.status),
        "gain": 0 if gain == 0 else gain / tolerance,  # above 1, the problem is not solved
        "evaluations": int(result.loss_evaluations),
        "to_rounding": evaluations_within(rounding),
        "to_tolerance": evaluations_within(tolerance),
    }


def run(names: Sequence[str] = ()) -> dict[str, pd.DataFrame]:
    calls = itertools.product(names or cutest.entries(), ("float32", "float64"))
    return {"verdicts": pd.DataFrame(store.parts(_judge, calls))}
