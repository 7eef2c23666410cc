"""Section 4 of the paper: Table 1, the sweeps of eta, and 100 dimensions."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from benchmarks import methods, store
from benchmarks.problems import data, tasks
from optax_rprop import multistart, rotated_rprop

RATIOS = (3, 4, 5, 10, 50, 100, 500, 1000)
# From this ratio on, trials differ by up to millions of steps, and a wide chunk would idle.
_LONG_RUNS, _CHUNK = 500, 8


def _observed(inner: Any) -> optax.GradientTransformationExtraArgs:
    """The optimiser, keeping the sums behind Table 1's columns."""

    def init(weights: Any) -> Any:
        return inner.init(weights), jnp.array(jnp.nan), (jnp.zeros(()),) * 5

    def update(grads: Any, state: Any, params: Any = None, *, value: Any, **_: Any) -> Any:
        inner_state, last, sums = state
        gain = jnp.where(jnp.isnan(last), 0, last - value)
        norm = jnp.where(jnp.isnan(last), 0, optax.tree.norm(inner_state.step_sizes))
        terms = gain > 0, gain < 0, jnp.maximum(gain, 0), jnp.maximum(-gain, 0), norm
        moves, inner_state = inner.update(grads, inner_state, params, value=value)
        return moves, (inner_state, value, optax.tree.add(sums, terms))

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


@functools.cache
def _trials(ratio: float, size: int, count: int) -> tuple[jax.Array, jax.Array]:
    """The starts and the axes, which are the same for every method."""
    keys = jax.random.split(jax.random.key(0), count)
    starts = jax.random.uniform(jax.random.key(1), (count, size), minval=-1)
    return starts, _axes(keys, size, ratio)


@functools.partial(jax.jit, static_argnums=1)
def _axes(keys: jax.Array, size: int, ratio: float) -> jax.Array:
    return jax.lax.map(lambda key: tasks.paraboloid_axes(key, size, ratio), keys)


def _descend(
    method: str, ratio: float, size: int, trials: int, eta_minus: float = 0.5, eta_plus: float = 1.2
) -> dict[str, Any]:
    """Runs until the error is below 1e-6, and pools all steps of all trials."""
    optimizer = rotated_rprop()
    if method != methods.ROTATED:
        optimizer = methods.VARIANTS[method](0.0125, eta_minus, eta_plus, min_step_size=0.0)
    with jax.enable_x64(True):
        starts, axes = _trials(ratio, size, trials)
        result = multistart(
            tasks.paraboloid,
            starts,
            _observed(optimizer),
            each=(axes,),
            target_loss=1e-6,
            max_steps=10**8,
            stop_early=False,
            history=False,
            chunk_size=_CHUNK if ratio >= _LONG_RUNS else None,
        )
        if not np.all(methods.finished(result).status == "target_reached"):
            raise RuntimeError(f"Some trials never reached the target: {result}")
    steps = np.sum(np.asarray(result.steps, np.int64) - 1)
    better, worse, gain, setback, norm = np.sum(jax.device_get(result.state.opt_state[2]), axis=1)  # type: ignore[index]
    return {
        "variant": method,
        "a": ratio,
        "eta_minus": eta_minus,
        "eta_plus": eta_plus,
        "trials": trials,
        "steps": steps / trials,
        "PI": better / steps,
        "PW": worse / steps,
        "AI": gain / better,
        "AW": setback / max(worse, 1),
        "delta_E": (gain - setback) / steps,
        "mean_step_norm": norm / steps,
    }


def printed() -> pd.DataFrame:
    return pd.read_csv(data.DATA / "table1.csv")


def table1(ratios: Sequence[int] = RATIOS, trials: int = 100) -> dict[str, pd.DataFrame]:
    """Rows that are cheap get ten times the trials: a mean of 100 is uncertain by about 10 %."""
    pairs = itertools.product(ratios, [*methods.VARIANTS, methods.ROTATED])
    calls = [(method, a, 2, trials * (10 if a <= 100 else 1)) for a, method in pairs]
    table = pd.DataFrame(store.parts(_descend, calls))
    return {"table1": table.drop(columns=["eta_minus", "eta_plus"])}


def beside_print(table: pd.DataFrame) -> pd.DataFrame:
    """Table 1, with each printed value in brackets."""
    ours = table.set_index(["a", "variant"])
    paper = printed().set_index(["a", "variant"])
    paper = paper[paper.index.isin(ours.index)]
    cells = ours.loc[paper.index, paper.columns].map("{:.3g}".format) + paper.map(
        " ({:.3g})".format
    )
    return cells.reset_index()


def sweeps(trials: int = 100) -> dict[str, pd.DataFrame]:
    etas = [(0.5, plus / 100) for plus in range(105, 161, 5)]
    etas += [(minus / 100, 1.2) for minus in range(40, 81, 5) if minus != 50]
    calls = [(method, 10, 2, trials, *pair) for method in methods.VARIANTS for pair in etas]
    table = pd.DataFrame(store.parts(_descend, calls))
    return {"sweeps": table[["variant", "eta_minus", "eta_plus", "steps"]]}


def hundred(ratios: Sequence[int] = (2, 3, 10, 20), trials: int = 100) -> dict[str, pd.DataFrame]:
    calls = [(method, a, 100, trials) for method in methods.VARIANTS for a in ratios]
    return {"hundred": pd.DataFrame(store.parts(_descend, calls))[["variant", "a", "steps"]]}
