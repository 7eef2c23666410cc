"""The race to a very low loss on networks, against the best method for each size."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd

from benchmarks import methods, peers, store
from benchmarks.problems.data import Array
from benchmarks.problems.deep import NETWORKS
from benchmarks.speed.timing import once
from optax_rprop import irprop_plus, minimize, rotated_rprop

_MARKS = (100, 300, 1000, 3000)  # the peer's evaluations, after which its loss is our target
_BUDGET = _MARKS[-1]
_SOAP_RATES = (0.003, 0.01, 0.03)


def _compare(fit: Any, theirs: Array, marks: Sequence[int], seconds: Any = None) -> pd.DataFrame:
    """If we miss a target in as many evaluations as the peer has, our loss becomes its target."""
    theirs = np.fmin.accumulate(theirs)
    ours = np.asarray(fit(target_loss=theirs[-1]).history)
    rows = []
    for mark in marks:
        target = max(theirs[min(mark, len(theirs)) - 1], np.nanmin(ours))
        spent = methods.evaluations_to(target, ours), methods.evaluations_to(target, theirs)
        if target > theirs[min(mark, len(theirs)) - 1]:
            spent = len(ours), spent[1]
        clock = np.nan
        if seconds is not None:
            call = functools.partial(fit, target_loss=theirs[mark - 1])
            clock = seconds[int(spent[1]) - 1] / once(call)
        rows.append({"mark": mark, "loss": target, "ratio": spent[1] / spent[0], "clock": clock})
    return pd.DataFrame(rows)


def _prepare(name: str, seed: int) -> tuple[Any, Any, Any]:
    """The loss, a start, and a function that fits from there."""
    problem = NETWORKS[name].build()
    loss, start = jax.jit(problem.loss), methods.rows(problem.starts(seed + 1))[seed]
    start = jax.tree.map(lambda x: x.astype(float), start)

    def fit(optimizer: Any = None, **options: Any) -> Any:
        options |= {"max_steps": _BUDGET, "max_evaluations": _BUDGET, "stop_early": False}
        return methods.finished(minimize(loss, start, optimizer, **options))

    return loss, start, fit


def _lbfgs(fit: Any) -> Array:
    result = fit(optax.lbfgs(memory_size=100))
    costs = np.diff(result.evaluation_history, prepend=0)
    return np.repeat(np.asarray(result.history), costs)[:_BUDGET]


def _soap(loss: Any, start: Any) -> dict[str, Array]:
    run = functools.partial(peers.soap, jax.jit(jax.value_and_grad(loss)), start)
    return {f"SOAP, rate {rate}": run(rate, _BUDGET, decays=True) for rate in _SOAP_RATES}


def _race(name: str, seed: int) -> pd.DataFrame:
    entry = NETWORKS[name]
    with jax.enable_x64(entry.float64):
        loss, start, fit = _prepare(name, seed)
        if entry.kind == "small":
            losses, seconds = peers.self_scaled_broyden(loss, start, _BUDGET, timed=seed == 0)
            table = _compare(fit, losses, _MARKS, None if seed else seconds)
            table["peer"] = "self-scaled Broyden"
        else:
            runs = {"L-BFGS": _lbfgs(fit), **_soap(loss, start)}
            best = min(runs, key=lambda peer: np.nanmin(runs[peer]))
            table = _compare(fit, runs[best], _MARKS[-1:]).assign(peer=best)
    jax.clear_caches()
    size = optax.tree.size(start)
    facts = {"network": name, "kind": entry.kind, "held_out": entry.held_out, "size": size}
    return table.assign(**facts, seed=seed)[[*facts, "seed", *table]]


def run(names: Sequence[str] = tuple(NETWORKS)) -> dict[str, pd.DataFrame]:
    """Two starts of each small network, of which the first is timed, and one of each large."""
    calls = [(it, seed) for it in names for seed in range(2 if NETWORKS[it].kind == "small" else 1)]
    return {"depth": pd.concat(store.parts(_race, calls))}


def _curves(name: str) -> pd.DataFrame:
    with jax.enable_x64(NETWORKS[name].float64):
        loss, start, fit = _prepare(name, 0)
        runs = {
            methods.ROTATED: fit().history,
            f"{methods.ROTATED} without axes": fit(rotated_rprop(without="axes")).history,
            "iRprop+": fit(irprop_plus()).history,
            "self-scaled Broyden": peers.self_scaled_broyden(loss, start, _BUDGET, timed=False)[0],
            "SOAP": min(_soap(loss, start).values(), key=np.nanmin),
            "optax.lbfgs": _lbfgs(fit),
        }
    table = pd.DataFrame({method: pd.Series(np.asarray(run)) for method, run in runs.items()})
    table = table.cummin().assign(network=name, evaluations=table.index + 1)
    return table[table.evaluations % 20 == 0]


def learning_curves() -> dict[str, pd.DataFrame]:
    """The lowest loss so far, on a typical held-out network and on the one where we do worst."""
    return {"race": pd.concat(store.parts(_curves, [("Burgers equation",), ("pendulum",)]))}
