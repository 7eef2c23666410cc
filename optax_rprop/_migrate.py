"""Restores saved states. Only this module knows earlier formats and earlier module paths."""

import collections
import itertools
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_rprop._default import axes
from optax_rprop._default.rotated_state import RotatedState
from optax_rprop._default.secants import Secants, enlarge
from optax_rprop._rprop import bounds, momentum, variants
from optax_rprop._run.result import Result
from optax_rprop._run.state import Best, Budget, MinimumTest, RunState, Watch
from optax_rprop._run.status import Status
from optax_rprop._support.packing import Packing, split
from optax_rprop._support.rows import is_key
from optax_rprop._support.trees import PyTree, children, with_children

_ADVICE = (
    "It is from a run with other parameter shapes, bounds, `has_aux` or optimiser. "
    "Repeat those, or start afresh from its parameters."
)

# Version 1, where it differs from today's.
_Axes1 = collections.namedtuple("_Axes1", "bases covariances coupling")
_Secants1 = collections.namedtuple("_Secants1", "directions changes gains newest")
_Rotated1 = collections.namedtuple(
    "_Rotated1",
    "calls step_sizes signs responses axes secants prev_params prev_grads prev_loss prev_updates "
    "grad_unit setbacks",
)
_Best1 = collections.namedtuple("_Best1", "params loss aux score step")
_Run1 = collections.namedtuple(
    "_Run1", "params opt_state start best watch steps loss_evaluations grad_evaluations code"
)
# Version 2, where it differs from today's.
_Rotated2 = collections.namedtuple(
    "_Rotated2",
    "calls step_sizes signs responses axes secants prev_params prev_grads prev_loss prev_updates "
    "grad_unit rejections due value_trusted",
)


def migrate(saved: Any, like: PyTree) -> PyTree:
    """Brings a state that any release saved into today's form.

    Args:
        saved: The state as Orbax or `flax.serialization.msgpack_restore` reads it
            without a target: nested dicts and lists of arrays.
        like: A state of today with the same parameter shapes and optimiser, such
            as `optimizer.init(params)` or `result.state`, or any pytree that holds
            some. Only its structure, shapes and dtypes are read. A `RotatedState`
            in it may have more `memory` than the saved one.

    Returns:
        The saved values, in the form of `like`.

    Examples:
        >>> from optax_rprop import irprop_minus
        >>> saved = {"step_sizes": np.float32([0.2, 0.05]), "prev_grads": np.int8([1, 2])}
        >>> print(migrate(saved, irprop_minus().init(jnp.zeros(2))).step_sizes)
        [0.2  0.05]
    """
    restored = _restore(saved, like, "state")
    pairs = zip(jax.tree.leaves_with_path(like), jax.tree.leaves(restored), strict=True)
    fitted = [_fit(new, old, "state" + jax.tree_util.keystr(path)) for (path, old), new in pairs]
    return jax.tree.unflatten(jax.tree.structure(like), fitted)


def _fit(saved: Any, like: Any, path: str) -> Any:
    if not hasattr(like, "dtype") or is_key(like):
        return saved
    dtype = getattr(saved, "dtype", like.dtype)
    if np.shape(saved) != like.shape:
        raise ValueError(
            f"The saved {path} has shape {np.shape(saved)}, not {like.shape}. {_ADVICE}"
        )
    if dtype != like.dtype and not np.can_cast(dtype, like.dtype):
        raise ValueError(
            f"The saved {path} is {dtype}, which {like.dtype} would round. "
            "Restore it with the dtypes and in the 32- or 64-bit mode in which it was saved."
        )
    return (
        saved
        if isinstance(saved, jax.Array) and dtype == like.dtype
        else jnp.asarray(saved, like.dtype)
    )


def _restore(saved: Any, like: PyTree, path: str) -> PyTree:
    """The saved leaves, in the structure of `like`."""
    wanted, found = children(like), children(saved)
    if (wanted is None) != (found is None):
        raise ValueError(f"The saved {path} has another structure. {_ADVICE}")
    if wanted is None or found is None:
        return saved
    if isinstance(like, RotatedState) and "due" not in found and "axes" in found:
        return _restore(_upgrade_rotated(_restore(saved, _rotated_1(like), path)), like, path)
    if isinstance(like, RotatedState) and "value_trusted" in found:
        like_2 = _Rotated2._make([*like[: len(_Rotated2._fields) - 1], 0])
        return _upgrade_rotated_2(_restore(saved, like_2, path))
    if isinstance(like, RunState) and "budget" not in found and "watch" in found:
        return _upgrade_run(_restore(saved, _run_1(like), path))
    # Formats differ in whether they keep what holds no arrays.
    for name in sorted(wanted.keys() ^ found.keys()):
        if jax.tree.leaves(wanted.get(name, found.get(name))):
            fault = "lacks" if name in wanted else "has an unexpected"
            raise ValueError(f"The saved {path} {fault} `{name}`. {_ADVICE}")
    parts = [_restore(found.get(name), it, f"{path}.{name}") for name, it in wanted.items()]
    node = with_children(like, parts)
    return _with_rows(node, like.gains.shape[-1]) if isinstance(like, Secants) else node


def _with_rows(saved: Secants, rows: int) -> Secants:
    """A run may go on with more `memory` than it had."""
    if np.shape(saved.gains)[-1] >= rows:
        return saved
    if np.ndim(saved.stored):
        return jax.vmap(lambda one: _with_rows(one, rows))(saved)
    return enlarge(saved, rows)


def _rotated_1(like: RotatedState) -> Any:
    """The structure that version 1 gave this state."""
    tree, secants = like.prev_params, _Secants1(like.prev_params, like.prev_params, 0, 0)
    return _Rotated1(0, tree, tree, tree, _Axes1(0, 0, 0), secants, tree, tree, 0, tree, 0, 0)


def _run_1(like: RunState) -> Any:
    return _Run1(*like._replace(best=_Best1(*like.best[:5]))[:9])  # type: ignore[arg-type]


def _unknown_grads(params: PyTree, steps: Any) -> PyTree:
    if np.ndim(steps):
        return jax.vmap(_unknown_grads)(params, steps)
    return [jnp.full_like(x, jnp.nan) for x in Packing(params).pack(params)]


def _upgrade_run(old: Any) -> RunState:
    """Version 1 kept no gradient at the best point, no budget and no finding."""
    zero: Any = np.zeros(np.shape(old.steps), np.int32)
    unknown = _unknown_grads(old.best.params, old.steps)
    best, budget = Best(*old.best, unknown, zero), Budget(zero, zero, zero, zero)  # type: ignore[call-arg]
    no, rtol = zero != 0, jnp.zeros_like(old.best.score)
    test = MinimumTest(zero, rtol, zero, no, no, [jnp.zeros_like(x, bool) for x in unknown])
    return RunState(*old._replace(best=best), budget, test)  # type: ignore[call-arg]


def _upgrade_rotated(old: Any) -> RotatedState:
    """Version 1 kept every field by leaf, and all bases joined in one vector."""
    if np.ndim(old.calls):
        return jax.vmap(_upgrade_rotated)(old)
    layout = Packing(old.prev_params)
    packed = {
        name: layout.pack(getattr(old, name))
        for name in ("step_sizes", "signs", "responses", "prev_grads", "prev_updates")
    }
    directions, changes = map(jax.vmap(layout.pack), old.secants[:2])
    rows = len(old.secants.gains)  # its ring counts as full: the unused rows hold zeros
    secants = enlarge(
        Secants(directions, changes, old.secants.gains, rows + old.secants.newest + 1), rows
    )
    bases = _upgrade_axes(old.axes, layout, list(map(np.shape, jax.tree.leaves(old.prev_params))))
    fields = old._replace(axes=bases, secants=secants, **packed)
    return _upgrade_rotated_2(_Rotated2._make([*fields, jnp.array(False), jnp.array(True)]))


def _upgrade_rotated_2(state: _Rotated2) -> RotatedState:
    """Version 2 kept a flag in place of `value_noise`. Infinite noise is measured again at once."""
    noise = jnp.where(state.value_trusted, jnp.zeros_like(state.prev_loss), jnp.inf)
    return RotatedState._make([*state[:-1], noise, jnp.zeros_like(state.rejections)])


def _upgrade_axes(old: Any, layout: Packing, shapes: list[tuple[int, ...]]) -> axes.Axes:
    if not np.ndim(old.bases):
        return [None] * len(layout.stacks)
    # `longest_axis` was not saved, but only one choice of axes fills the vector.
    for longest in sorted({length for shape in shapes for length in shape}):
        places = [
            (i, a) for i, shape in enumerate(shapes) for a in axes.rotated_axes(shape, longest)
        ]
        squares = [(shapes[i][axis],) * 2 for i, axis in places]
        if sum(map(math.prod, squares)) == old.bases.size:
            break
    else:
        raise ValueError(f"The saved bases do not fit the parameters. {_ADVICE}")
    tables = [dict(zip(places, split(joined, squares), strict=True)) for joined in old[:2]]

    def stacked(count: int, shape: tuple[int, ...]) -> axes.Bases | None:
        leaves = [next(order) for _ in range(count)]
        vectors, covariances = (
            {
                str(a): jnp.stack([table[i, a] for i in leaves])
                for a in axes.rotated_axes(shape, longest)
            }
            for table in tables
        )
        return axes.Bases(vectors, covariances, old.coupling[np.array(leaves)]) if vectors else None

    order = itertools.chain(*layout.joined, layout.apart)
    return [stacked(*stack) for stack in layout.stacks]


def _unpickled(kind: Any, upgrade: Callable[[Any], Any]) -> type:
    """A class for `pickle` to find. What it builds is today's state."""
    return type(kind.__name__, (), {"__new__": lambda _, *fields: upgrade(kind(*fields))})


# A pickle names the module of each class.
_MOVED: dict[str, dict[str, type]] = {
    "_axes": {"Axes": _Axes1},
    "_bounds": {"BoundsState": bounds.BoundsState},
    "_default.state": {"RotatedState": _unpickled(_Rotated2, _upgrade_rotated_2)},
    "_momentum": {"MomentumState": momentum.MomentumState},
    "_result": {
        "Best": _Best1,
        "Result": Result,
        "RunState": _unpickled(_Run1, _upgrade_run),
        "Status": Status,
        "Watch": Watch,
    },
    "_rotated": {"RotatedState": _unpickled(_Rotated1, _upgrade_rotated)},
    "_rotated_step": {"RotatedState": _unpickled(_Rotated1, _upgrade_rotated)},
    "_secants": {"Secants": _Secants1},
    "_variants": {"RpropState": variants.RpropState},
}
for _name, _classes in _MOVED.items():
    _module = sys.modules[f"optax_rprop.{_name}"] = types.ModuleType(f"optax_rprop.{_name}")
    vars(_module).update(_classes)
