"""How the time and the host's memory of `multistart` grow with ten times the work."""

import tracemalloc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import pandas as pd

from benchmarks import store
from benchmarks.problems.tasks import Problem
from benchmarks.speed.restarts import whole_call
from benchmarks.speed.timing import side_by_side

USUAL = {  # the work, before the named part of it grows
    "parameters": {"parameters": 3000, "starts": 200, "steps": 30},
    "starts": {"parameters": 4, "starts": 20_000, "steps": 100},
    "steps": {"parameters": 4, "starts": 16, "steps": 5000},
}


def _call(parameters: int, starts: int, steps: int) -> Callable[[], Any]:
    problem = Problem(
        lambda w: jnp.sum((w**2 - jnp.roll(w, 1)) ** 2),
        lambda key: jax.random.normal(key, (parameters,)),
    )
    return whole_call(problem, starts, steps)


def _peak_bytes(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _grow(part: str) -> dict[str, Any]:
    work = USUAL[part]
    calls = {"usual": _call(**work), "grown": _call(**work | {part: 10 * work[part]})}
    times = side_by_side(calls, rounds=3)
    return {
        "ten times the": part,
        **work,
        "time": times["grown"].best / times["usual"].best,
        "memory": _peak_bytes(calls["grown"]) / _peak_bytes(calls["usual"]),
    }


def run() -> dict[str, pd.DataFrame]:
    rows = store.parts(_grow, [(part,) for part in USUAL])
    return {store.on_platform("growth"): pd.DataFrame(rows)}
