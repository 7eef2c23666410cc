"""The claims of Neural Smithing, section 9.6. Its Rprop is Rprop+."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from benchmarks import methods, store
from benchmarks.problems import data, tasks
from benchmarks.problems.networks import Activation, FeedForward
from optax_rprop import rprop_plus

PUBLISHED = 0.1, 0.001  # Riedmiller and Braun's first and largest step size, for the spirals
EPOCHS = 15_000  # their limit


def spirals(
    initial: float,
    cap: float,
    trials: int,
    epochs: int = EPOCHS,
    *,
    activation: Activation = jnp.tanh,
    weight_range: float = 0.25,
    slope_offset: float = 0.0,
    margin: float = 0.2,  # leaves the outer 40 % of the range
) -> pd.Series:
    """The epoch at which each run has solved the task, or NaN."""
    x, y = (jnp.asarray(rows.T) for rows in data.two_spirals())
    network = FeedForward((5, 5, 5, 1), True, activation, weight_range)

    def outputs(params: Any) -> jax.Array:
        total = jnp.asarray(network.apply(params, x))
        # Fahlman's remedy for a saturated unit: it changes the derivative, and not the value.
        return activation(total) + slope_offset * (total - jax.lax.stop_gradient(total))

    problem = tasks.Problem(lambda p: jnp.mean((outputs(p) - y) ** 2), lambda k: network.init(k, x))
    result = methods.train(
        problem,
        problem.starts(trials),
        rprop_plus(initial, max_step_size=cap),
        validation_loss=lambda p: jnp.mean(outputs(p) * y < margin),
        max_steps=epochs,
    )
    best = jax.device_get(result.state.best)
    return pd.Series(best.step).where(best.score == 0)


def _spirals(initial: float, cap: float, trials: int, epochs: int) -> pd.DataFrame:
    solved_at = spirals(initial, cap, trials, epochs)
    return pd.DataFrame({"initial_step_size": initial, "max_step_size": cap, "epochs": solved_at})


def _smoothness(cap: float, trials: int, epochs: int) -> dict[str, Any]:
    problem, optimizer = tasks.sunspots(), rprop_plus(max_step_size=cap)
    result = methods.train(problem, problem.starts(trials), optimizer, max_steps=epochs)
    rises = np.maximum(np.diff(np.log(result.history)), 0)
    return {
        "max_step_size": cap,
        "roughness": np.median(rises.sum(axis=1)),
        "error": problem.to_percent * np.median(result.loss),
    }


def _deep(method: str, trials: int, epochs: int) -> pd.DataFrame:
    network = FeedForward((*[8] * 8, 1), activation=jax.nn.sigmoid)
    problem = tasks.regression(network, *data.sunspots())
    optimizer: Any = rprop_plus()
    if method == "backpropagation":
        rates = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
        optimizer = optax.sgd(rates[methods.tune(problem, optax.sgd, rates, epochs, 3).argmin()])
    starts = problem.starts(trials)
    result = methods.train(problem, starts, optimizer, max_steps=epochs)
    pairs = zip(jax.tree.leaves(result.params), jax.tree.leaves(starts), strict=True)
    moved = [np.median(np.mean(np.abs(end - start), axis=(1, 2))) for end, start in pairs]
    error = problem.to_percent * np.median(result.loss)
    return pd.DataFrame({"method": method, "layer": range(1, 10), "moved": moved, "error": error})


def run(trials: int = 20, epochs: int = EPOCHS) -> dict[str, pd.DataFrame]:
    settings = [PUBLISHED, *((initial, 0.1) for initial in (1e-5, 1e-4, 1e-3, 1e-2))]
    short = (trials, epochs // 15)
    caps, trainers = (0.001, 0.01, 0.1, 1, 50), ("Rprop+", "backpropagation")
    return {
        "spirals": pd.concat(store.parts(_spirals, [(*s, trials, epochs) for s in settings])),
        "smoothness": pd.DataFrame(store.parts(_smoothness, [(cap, *short) for cap in caps])),
        "deep": pd.concat(store.parts(_deep, [(method, *short) for method in trainers])),
    }
