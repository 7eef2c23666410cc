"""When new bases are taken: inside a step, or by the training loop between its steps.

Inside a step, the branch to the eigendecompositions would make a GPU wait for the
host. A loop that calls `apply` says so with `update(..., caller_refreshes=True)`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_rprop._default import axes
from optax_rprop._default.rotated_state import RotatedState
from optax_rprop._support.batching import count_in_batch
from optax_rprop._support.packing import Packing
from optax_rprop._support.trees import PyTree, auto_sharded, map_nodes, nodes, select

_PERIOD = 10  # steps between new bases, whose eigendecompositions cost several steps
_EARLY_REFRESHES = 3  # the first bases are worth having at once


def is_scheduled(state: RotatedState) -> jax.Array:
    """Whether new bases are due after this call."""
    scheduled = (state.calls <= _EARLY_REFRESHES) | (state.calls % _PERIOD == 0)
    return scheduled & (state.calls > 0) & any(state.axes)


def take_new_bases(state: RotatedState, wanted: jax.typing.ArrayLike = True) -> RotatedState:
    """If they are due and `wanted`."""
    if not any(state.axes):
        return state
    due = state.due & wanted
    old = state.axes, state.step_sizes, state.responses, state.signs

    def turn(old: Any, params: PyTree) -> Any:
        return select(due, axes.turn(Packing(params), old[0], due, *old[1:]), old)

    new = jax.lax.cond(
        count_in_batch(due) > 0, auto_sharded(turn, old), lambda old, _: old, old, state.prev_params
    )
    fields = dict(zip(("axes", "step_sizes", "responses", "signs"), new, strict=True))
    return state._replace(due=state.due & ~due, **fields)


def _rotating(state: optax.OptState) -> list[RotatedState]:
    found = [node for node in nodes(state, RotatedState) if any(node.axes)]
    # A state that a wrapper has batched is left to refresh itself.
    return [] if any(node.due.ndim for node in found) else found


def period(state: optax.OptState) -> int | None:
    """The most steps between two refreshes, if anything in `state` needs them."""
    return _PERIOD if _rotating(state) else None


def is_due(state: optax.OptState) -> jax.Array:
    return jnp.any(jnp.array([node.due for node in _rotating(state)], bool))


def apply(state: optax.OptState, wanted: jax.Array) -> optax.OptState:
    if not _rotating(state):
        return state
    return map_nodes(lambda node: take_new_bases(node, wanted), state, RotatedState)
