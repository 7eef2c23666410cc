"""Whether `converged` can be believed on curve fits, each with its own data and start."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.optimize

from benchmarks import methods, store
from benchmarks.experiments import verdicts
from benchmarks.experiments.outside import BUDGET
from benchmarks.problems.data import Array
from benchmarks.problems.formulas import FORMULAS, HELD_OUT
from optax_rprop import minimize

_NOISES = np.geomspace(1e-6, 0.1, 6)  # as shares of the curve's range
_TRUTH, _START = 1.3, 1.5  # the factors within which these lie of the typical, and of the truth


def _fits(name: str, precision: str, repeats: int) -> list[dict[str, Any]]:
    formula, rng = FORMULAS[name], np.random.default_rng(0)
    x = formula.x.astype(precision)

    def loss(p: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sum((formula.predict(jnp, p, jnp.asarray(x)) - y) ** 2)

    compiled = jax.jit(loss)

    def judge(noise: float) -> dict[str, Any]:
        truth, off = (it ** rng.uniform(-1, 1, len(formula.typical)) for it in (_TRUTH, _START))
        truth *= formula.typical
        y = formula.predict(np, truth, x)
        y = (y + noise * np.ptp(y) * rng.normal(size=len(x))).astype(precision)
        result = minimize(loss, (truth * off).astype(precision), args=(y,), max_steps=BUDGET)
        result = jax.device_get(methods.finished(result))

        def residuals(p: Array) -> Array:
            return formula.predict(np, p, x.astype(float)) - y

        point = np.asarray(result.params, float)
        true = np.sum(residuals(point) ** 2)
        tolerance = verdicts.allowances(lambda p: compiled(p, y), result, true)[1]
        theirs = scipy.optimize.least_squares(
            residuals, point, "cs", x_scale="jac", ftol=None, gtol=None, xtol=1e-14
        )
        gain = max(true - 2 * theirs.cost, 0) / tolerance
        return {"noise": noise, "status": str(result.status), "gain": gain}

    with jax.enable_x64(precision == "float64"), np.errstate(all="ignore"):
        labels = {"problem": name, "precision": precision, "held_out": name in HELD_OUT}
        return [labels | judge(noise) for noise in np.repeat(_NOISES, repeats)]


def run(names: Sequence[str] = tuple(FORMULAS), repeats: int = 20) -> dict[str, pd.DataFrame]:
    calls = itertools.product(names, ("float32", "float64"), [repeats])
    return {"random_fits": pd.DataFrame(itertools.chain(*store.parts(_fits, calls)))}
