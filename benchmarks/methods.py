"""The methods under test, and the look that each keeps in every figure."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import optax_rprop
from benchmarks.problems.data import Array
from benchmarks.problems.tasks import Problem

VARIANTS: dict[str, Callable[..., Any]] = {
    "iRprop+": optax_rprop.irprop_plus,
    "iRprop-": optax_rprop.irprop_minus,
    "Rprop+": optax_rprop.rprop_plus,
    "Rprop-": optax_rprop.rprop_minus,
}
ROTATED = "rotated_rprop"
PAPER = [*VARIANTS, "Quickprop", "CG", "BFGS"]
TODAY = ["iRprop+", "optax.rprop", "Adam", "optax.lbfgs", "SciPy BFGS", ROTATED]

# Okabe and Ito's palette for colour-blind readers; methods that share a hue differ in dashes.
STYLES: dict[str, dict[str, Any]] = {
    name: {"color": color, "linestyle": dashes}
    for name, color, dashes in [
        ("iRprop+", "#0072B2", "-"),
        ("iRprop-", "#56B4E9", "--"),
        ("Rprop+", "#D55E00", "-"),
        ("Rprop-", "#E69F00", "--"),
        ("Quickprop", "#CC79A7", "-."),
        ("CG", "#777777", ":"),
        ("BFGS", "#009E73", "-"),
        ("optax.rprop", "#E69F00", ":"),
        ("Adam", "#CC79A7", "--"),
        ("optax.lbfgs", "#D55E00", "-."),
        ("optax.lbfgs, long", "#E69F00", "-."),
        ("SciPy BFGS", "#009E73", "--"),
        ("SciPy L-BFGS-B", "#009E73", ":"),
        ("SOAP", "#777777", "--"),
        ("self-scaled Broyden", "#009E73", "-"),
        (f"{ROTATED} without axes", "#000000", ":"),
        ("backpropagation", "#777777", "-"),
        ("with_momentum", "#56B4E9", "-."),
        (ROTATED, "#000000", "-"),
    ]
}


def rows(stacked: Any) -> list[Any]:
    count = len(jax.tree.leaves(stacked)[0])
    return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(count)]


def evaluations_to(target: float, losses: Array) -> float:
    """Infinite if no loss is that low."""
    reached = np.flatnonzero(losses <= target)
    return float(reached[0] + 1) if len(reached) else np.inf


def median_target(histories: Any) -> tuple[float, int]:
    """The runs' median final loss, less its last rounding errors, and when it came."""
    median = np.median(np.fmin.accumulate(np.asarray(histories), axis=1), axis=0)
    floor = 1e-10 * median[0] if median[-1] >= 0 else -np.inf
    target = float(max(median[-1] + 1e-5 * abs(median[-1]), floor))
    return target, int(evaluations_to(target, median))


def pairs_kept(params: Any) -> int:
    """By the default, so that L-BFGS can be given as many."""
    return len(jax.eval_shape(optax_rprop.rotated_rprop().init, params).secants.gains)


def finished(result: optax_rprop.Result) -> optax_rprop.Result:
    """The drivers absorb Ctrl-C, but half a run must not be stored as a whole one."""
    if np.any(result.status == "interrupted"):
        raise KeyboardInterrupt
    return result


def train(problem: Problem, starts: Any, optimizer: Any, **options: Any) -> optax_rprop.Result:
    """Runs all starts to the end of their budget."""
    return finished(
        optax_rprop.multistart(problem.loss, starts, optimizer, stop_early=False, **options)
    )


def tune(problem: Problem, factory: Any, rates: list[float], steps: int, trials: int) -> Array:
    """The median of the lowest losses that each learning rate reaches."""

    # The rate rides along as a parameter that never moves, so that one call tries them all.
    def update(grads: Any, state: Any, params: Any = None) -> Any:
        weights, rate = params
        moves, state = factory(rate).update(grads[0], state, weights)
        return (moves, 0 * rate), state

    def init(params: Any) -> Any:
        return factory(params[1]).init(params[0])

    weights = jax.tree.map(lambda x: np.concatenate([x] * len(rates)), problem.starts(trials))
    result = train(
        dataclasses.replace(problem, loss=lambda params: problem.loss(params[0])),
        (weights, np.repeat(np.array(rates, np.float32), trials)),
        optax.GradientTransformation(init, update),  # type: ignore[arg-type]
        max_steps=steps,
    )
    return np.median(np.reshape(result.loss, (len(rates), trials)), axis=1)
