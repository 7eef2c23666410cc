"""`update` plus `apply_updates`, for every transformation, through every way to call it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from benchmarks import methods, store
from benchmarks.speed.stepper import Footprint, Stepper, copying, torch_rprop
from benchmarks.speed.timing import side_by_side
from optax_rprop import irprop_minus, irprop_plus, rotated_rprop, with_bounds, with_momentum
from optax_rprop.baselines import quickprop

_TORCH_SIZE = 16_000_000
_BANDWIDTH_SIZE = 100_000_000  # far beyond any cache


class Case(NamedTuple):
    mode: str  # jit, eager, scan or vmap
    size: int  # of each leaf
    leaves: int = 1
    dtype: str = "float32"
    others: bool = False  # whether `OTHERS` run too
    rows: int = 0  # if set, a leaf is a matrix, for `vmap` to split or `rotated_rprop` to rotate


CASES = (
    *(Case("jit", size) for size in (10, 3000, 20_000, 300_000, 10**7, _BANDWIDTH_SIZE)),
    *(
        Case("jit", size, others=True, rows=rows)
        for size, rows in ((700, 25), (40_000, 200), (1_600_000, 100), (_TORCH_SIZE, 250))
    ),
    *(Case("jit", 5_000_000, 1, dtype) for dtype in ("float64", "bfloat16")),
    *(Case(mode, size) for mode in ("eager", "scan") for size in (90, 20_000, 2_500_000)),
    *(Case("vmap", size, rows=10) for size in (90, 20_000, 2_500_000)),
    Case("jit", 130, 60),
    Case("jit", 70, 1000),
)


def _projected(optimizer: Any) -> Any:
    def update(grads: Any, state: Any, params: Any) -> Any:
        moves, state = optimizer.update(grads, state)
        return jax.tree.map(lambda x, move: jnp.clip(x + move, -9, 9) - x, params, moves), state

    return optax.GradientTransformation(optimizer.init, update)  # type: ignore[arg-type]


PEERS = {
    "optax.rprop": optax.rprop(0.1),
    "optax.rprop, clipped": _projected(optax.rprop(0.1)),
    "optax.rprop + trace": optax.chain(optax.rprop(0.1), optax.trace(0.7)),
    "optax.lbfgs, no search": optax.lbfgs(1e-3, linesearch=None),
    "optax.adam": optax.adam(1e-3),
}
OTHERS = {
    "with_bounds": (with_bounds(irprop_minus(), -9, 9), "optax.rprop, clipped"),
    "with_momentum": (with_momentum(irprop_plus()), "optax.rprop + trace"),
    methods.ROTATED: (rotated_rprop(), "optax.lbfgs, no search"),
    "quickprop": (quickprop(1e-3, max_growth=1.0), "optax.adam"),
}


def _steps(case: Case) -> int:
    """Enough to outlast the clock's noise, and the wait for a device."""
    parameters = 2e7 if jax.default_backend() == "cpu" else 2e9
    steps = 1 / (case.leaves * (case.size / parameters + 1e-3))
    return int(np.clip(steps, 3, 90 if case.mode == "eager" else 600))


def _measure(*fields: Any) -> pd.DataFrame:
    case = Case(*fields)
    count, steps = case.size * case.leaves, _steps(case)
    shape = (case.rows, case.size // case.rows) if case.rows else (case.size,)
    pairs = {name: (factory(), "optax.rprop") for name, factory in methods.VARIANTS.items()}
    pairs |= OTHERS if case.others else {}
    rivals = [(name, peer) for name, (_, peer) in pairs.items()]
    optimizers = {peer: PEERS[peer] for _, peer in rivals} | {k: v[0] for k, v in pairs.items()}
    with jax.enable_x64(case.dtype == "float64"):
        draw = functools.partial(np.random.default_rng(0).standard_normal, shape, np.float32)
        grads = [[jnp.asarray(draw(), case.dtype) for _ in range(case.leaves)] for _ in range(3)]
        steppers = {name: Stepper(it, case.mode, grads, steps) for name, it in optimizers.items()}
        calls: dict[str, Any] = dict(steppers)
        if case.size == _TORCH_SIZE:
            calls |= {f"torch {mode}": torch_rprop(grads, steps, mode) for mode in (False, True)}
        if case.size == _BANDWIDTH_SIZE:
            calls["copy"] = copying(grads[0][0], steps)
        times = side_by_side(calls, rounds=3 if count > 1e7 else 7)
        footprints = {name: stepper.footprint() for name, stepper in steppers.items()}
    if case.size == _TORCH_SIZE:
        times["torch.optim.Rprop"] = min(times["torch False"], times["torch True"])
        rivals += [(name, "torch.optim.Rprop") for name in methods.VARIANTS]
    bandwidth = 2 * grads[0][0].nbytes / times["copy"].best if "copy" in times else np.nan
    return pd.DataFrame(
        {
            **dict(zip(Case._fields[:4], case, strict=False)),
            "ours": name,
            "peer": peer,
            "ratio": times[peer].best / times[name].best,
            "microseconds": 1e6 * times[name].best / steps,
            "compile_ratio": times[peer].compiling / max(times[name].compiling, 1e-3),
            "bytes": footprints[name].held / count,
            "peer_bytes": footprints.get(peer, Footprint()).held / count,
            "kernels": footprints[name].kernels / case.leaves,
            "bandwidth_share": footprints[name].moved / times[name].best / bandwidth,
        }
        for name, peer in rivals
    )


def run(cases: Sequence[Case] = CASES) -> dict[str, pd.DataFrame]:
    """Bytes are per parameter, and kernels per leaf."""
    return {store.on_platform("updates"): pd.concat(store.parts(_measure, cases))}
