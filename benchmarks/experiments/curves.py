"""Figures 4 to 7: training error against propagations."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax
import pandas as pd
import scipy.stats

from benchmarks import methods, peers, store
from benchmarks.problems import data, tasks
from optax_rprop import baselines, rotated_rprop


class Task(NamedTuple):
    figure: int
    build: Callable[[], tasks.Problem]
    propagations: int
    initial_step_size: float


TASKS = {
    "diabetes1": Task(4, tasks.diabetes1, 2000, 0.5),
    "cancer1": Task(5, tasks.cancer1, 2000, 0.5),
    "sunspots": Task(6, tasks.sunspots, 1000, 0.5),
    "lorenz": Task(7, tasks.lorenz, 1000, 0.0125),
}
# The stated reading follows the paper's text. The fitted one was chosen to match its figures:
# it makes these two swaps, and does not divide the error by the squared range of the targets.
READINGS = ("stated", "fitted")
_FITTED = {"sunspots": "sunspots in [0, 1]", "Quickprop": "Quickprop, plain secant"}
_TASKS = TASKS | {
    _FITTED["sunspots"]: TASKS["sunspots"]._replace(build=functools.partial(tasks.sunspots, 0, 1))
}
# The paper lists this grid without 0.01, the rate that it then uses for Lorenz.
_EPSILONS = [1e-5, 1e-4, 1e-3, 0.01, 0.1, 0.5, 1, 2, 3, 4, 5]
_TUNED: dict[str, tuple[Callable[..., Any], list[float]]] = {
    "Quickprop": (baselines.quickprop, _EPSILONS),
    _FITTED["Quickprop"]: (functools.partial(baselines.quickprop, plain_secant=True), _EPSILONS),
    "Adam": (optax.adam, [1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3]),
}
_TUNING_TRIALS = 10  # for each rate, as in the paper


class _Runs(NamedTuple):
    """Of one method on one task."""

    propagations: Any
    losses: data.Array  # a row per trial
    rate: float | None  # the best one, if the method has any


def problem_for(reading: str, name: str) -> tasks.Problem:
    if reading == "stated":
        return TASKS[name].build()
    return dataclasses.replace(_TASKS[_FITTED.get(name, name)].build(), to_percent=100)


def printed() -> pd.DataFrame:
    table = pd.read_csv(data.DATA / "figures_4_to_7.csv")
    return table.rename(columns={"median_error_percentage": "printed"})


def optimizer_for(method: str, task: Task) -> Any:
    if method in methods.VARIANTS:
        return methods.VARIANTS[method](task.initial_step_size, min_step_size=0.0)
    return {
        "CG": baselines.conjugate_gradient,
        "BFGS": baselines.bfgs,
        "optax.rprop": functools.partial(optax.rprop, task.initial_step_size, min_step_size=0.0),
        "optax.lbfgs": optax.lbfgs,
        methods.ROTATED: rotated_rprop,
    }[method]()


def losses_after(
    grid: Any, problem: tasks.Problem, method: str, optimizer: Any, trials: int
) -> data.Array:
    """Each trial's loss after each number of propagations in `grid`."""
    starts, budget = problem.starts(trials), int(grid[-1])
    if method == "SciPy BFGS":
        losses = list(map(np.fmin.accumulate, peers.scipy_bfgs(problem, starts, budget // 2)))
        costs = [2 * np.arange(1, len(run) + 1) for run in losses]
    else:
        direct = method in ("CG", "BFGS")  # their searches take no gradients
        limit = budget if direct else budget // 2
        result = methods.train(problem, starts, optimizer, max_evaluations=limit)
        losses, counts = list(np.asarray(result.history)), np.asarray(result.evaluation_history)
        grads = np.arange(1, counts.shape[1] + 1) if direct else counts
        costs = list(np.where(counts > 0, counts + grads, np.inf))
    latest = [np.maximum(np.searchsorted(cost, grid, "right") - 1, 0) for cost in costs]
    found = np.array([run[i] for run, i in zip(losses, latest, strict=True)])
    return np.nan_to_num(found, nan=np.inf, posinf=np.inf)


def _train(name: str, method: str, trials: int, share: float) -> _Runs:
    task = _TASKS[name]
    problem, grid = task.build(), np.arange(0, int(task.propagations * share) + 1, 10)
    rate, optimizer = None, None
    if method in _TUNED:
        factory, rates = _TUNED[method]
        reached = methods.tune(problem, factory, rates, grid[-1] // 2, min(trials, _TUNING_TRIALS))
        optimizer = factory(rate := rates[reached.argmin()])
    elif method != "SciPy BFGS":
        optimizer = optimizer_for(method, task)
    return _Runs(grid, losses_after(grid, problem, method, optimizer, trials), rate)


def _lead(first: data.Array, second: data.Array) -> str:
    """Per grid point: `+` if the first is lower at the 5 % level, `-` if higher, else `.`."""
    test = scipy.stats.ranksums(first, second)
    return "".join(np.where(test.pvalue < 0.05, np.where(test.statistic < 0, "+", "-"), "."))


def _summarise(runs: dict[str, _Runs], to_percent: float) -> dict[str, pd.DataFrame]:
    """Of one task: the runs of each method."""
    errors = {method: to_percent * run.losses for method, run in runs.items()}
    columns = {method: np.median(trial, axis=0) for method, trial in errors.items()}
    columns |= {f"{m} mean": errors[m].mean(axis=0) for m in ("iRprop+", "BFGS") if m in errors}
    pairs = itertools.combinations([m for m in runs if m in methods.PAPER], 2)
    leads = [(a, b, _lead(errors[a], errors[b])) for a, b in pairs]
    rates = [(method, run.rate) for method, run in runs.items() if run.rate]
    return {
        "curves": pd.DataFrame({"propagations": next(iter(runs.values())).propagations, **columns}),
        "leads": pd.DataFrame(leads, columns=["first", "second", "lead"]),
        "rates": pd.DataFrame(rates, columns=["method", "rate"]),
    }


def run(
    names: Sequence[str] = tuple(TASKS),
    compared: Sequence[str] = tuple(methods.PAPER),
    readings: Sequence[str] = READINGS,
    trials: int = 100,
    share: float = 1.0,
) -> dict[str, pd.DataFrame]:
    """Trains every method from the same starts, for `share` of the paper's propagations."""

    def call(reading: str, *task_and_method: str) -> tuple[Any, ...]:
        swaps = _FITTED if reading == "fitted" else {}
        return *(swaps.get(it, it) for it in task_and_method), trials, share

    # First, so that missing data fails before the work.
    problems = {key: problem_for(*key) for key in itertools.product(readings, names)}
    calls = dict.fromkeys(itertools.starmap(call, itertools.product(readings, names, compared)))
    runs = dict(zip(calls, store.parts(_train, calls), strict=True))
    summaries = {
        (reading, name): _summarise(
            {method: runs[call(reading, name, method)] for method in compared},
            problem.to_percent,
        )
        for (reading, name), problem in problems.items()
    }
    return {
        title: pd.concat(
            {key: it[title] for key, it in summaries.items()}, names=["reading", "task"]
        )
        .reset_index(["reading", "task"])
        .reset_index(drop=True)
        for title in ("curves", "leads", "rates")
    }


def available() -> list[str]:
    """The tasks whose data is at hand. For each other one, says how to get it."""
    names = []
    for name, task in TASKS.items():
        try:
            task.build()
            names.append(name)
        except data.MissingDataError as error:
            print(f"{name} is left out. {error}")
    return names


def today() -> dict[str, pd.DataFrame]:
    return {"today": run(compared=methods.TODAY, readings=["stated"])["curves"]}


def beside_print(curves: pd.DataFrame) -> pd.DataFrame:
    """The final medians: the paper's, and ours under each reading with its ratio to that."""
    final = curves.groupby(["reading", "task"]).tail(1)
    ours = final.melt(["reading", "task", "propagations"], var_name="method")
    keys = ["task", "method", "propagations"]
    wide = ours.pivot(index=keys, columns="reading", values="value").reset_index()
    table = printed()[[*keys, "printed"]].merge(wide)
    readings = list(curves.reading.unique())
    ratios = table[readings].div(table.printed, axis=0).add_suffix(" / printed")
    return table[["task", "method", "printed", *readings]].join(ratios)
