"""The search for the one setting that explains each gap to the sources."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

from benchmarks import store
from benchmarks.experiments import curves, textbook
from benchmarks.problems import data, tasks
from benchmarks.problems.networks import FeedForward
from optax_rprop.baselines import quickprop

_TRIALS = 100
_PRINTED_EPSILONS = {"diabetes1": 2, "cancer1": 1, "sunspots": 1, "lorenz": 0.01}


def _sunspots(**changes: Any) -> tasks.Problem:
    return tasks.regression(FeedForward((5, 1), **changes), *data.sunspots())


SETTINGS: dict[tuple[str, str], Callable[[], tasks.Problem]] = {
    ("sunspots", "as stated"): tasks.sunspots,
    ("sunspots", "series in [0, 1]"): functools.partial(tasks.sunspots, 0, 1),
    ("sunspots", "logistic units"): functools.partial(_sunspots, activation=jax.nn.sigmoid),
    ("sunspots", "tanh units"): functools.partial(_sunspots, activation=jax.nn.tanh),
    ("sunspots", "weights in ±0.1"): functools.partial(_sunspots, weight_range=0.1),
    ("sunspots", "weights in ±2"): functools.partial(_sunspots, weight_range=2),
    ("lorenz", "as stated"): tasks.lorenz,
    ("lorenz", "error not divided by the range"): lambda: curves.problem_for("fitted", "lorenz"),
    **{("lorenz", f"hidden units: {n}"): functools.partial(tasks.lorenz, n) for n in (1, 2, 8)},
    ("lorenz", "weights in ±0.5"): functools.partial(tasks.lorenz, weight_range=0.5),
    ("lorenz", "weights in ±1"): functools.partial(tasks.lorenz, weight_range=1),
    ("lorenz", "transient left out"): functools.partial(tasks.lorenz, skipped=500),
}


def _over_print(name: str, problem: tasks.Problem, method: str, optimizer: Any) -> dict[str, Any]:
    """Our median over the paper's, at each of the five points that were read off its figure."""
    points = curves.printed().query("task == @name and method == @method")
    losses = curves.losses_after(
        points.propagations.to_numpy(), problem, method, optimizer, _TRIALS
    )
    ratios = problem.to_percent * np.median(losses, axis=0) / points.printed
    return dict(zip(("first", "second", "third", "fourth", "last"), ratios, strict=True))


def _setting(name: str, setting: str) -> dict[str, Any]:
    """For iRprop+ alone, so that the other six methods can check the choice."""
    optimizer = curves.optimizer_for("iRprop+", curves.TASKS[name])
    ratios = _over_print(name, SETTINGS[name, setting](), "iRprop+", optimizer)
    return {"task": name, "setting": setting, **ratios}


def _quickprop(name: str, plain_secant: bool) -> dict[str, Any]:
    """At the paper's own rate, on the fitted reading of the task."""
    optimizer = quickprop(_PRINTED_EPSILONS[name], plain_secant=plain_secant)
    ratios = _over_print(name, curves.problem_for("fitted", name), "Quickprop", optimizer)
    return {"task": name, "rule": "plain secant" if plain_secant else "Fahlman's", **ratios}


_SPIRALS: dict[str, dict[str, Any]] = {
    "as assumed": {},
    "0.1 added to the output unit's slope": {"slope_offset": 0.1},
    "units tanh(x / 2)": {"activation": lambda x: jax.nn.tanh(x / 2)},
    "weights in ±0.5": {"weight_range": 0.5},
    "solved at the right sign": {"margin": 0},
}


def _spirals(setting: str) -> dict[str, Any]:
    epochs = textbook.spirals(*textbook.PUBLISHED, _TRIALS, **_SPIRALS[setting])
    return {"setting": setting, "solved": epochs.notna().mean(), "epochs": epochs.mean()}


def run() -> dict[str, pd.DataFrame]:
    rules = [(name, plain) for name in curves.TASKS for plain in (False, True)]
    return {
        "assumptions/tasks": pd.DataFrame(store.parts(_setting, SETTINGS)),
        "assumptions/quickprop": pd.DataFrame(store.parts(_quickprop, rules)),
        "assumptions/spirals": pd.DataFrame(store.parts(_spirals, [(it,) for it in _SPIRALS])),
    }
