"""What `rotated_rprop` remembers. docs/rotated.md defines the symbols."""

from typing import NamedTuple

import jax

from optax_rprop._default.axes import Axes
from optax_rprop._default.secants import Secants
from optax_rprop._support.trees import PyTree

RETURNED = -1  # as `rejections`: the last update went back to the anchor


class RotatedState(NamedTuple):
    """State of `rotated_rprop`. The anchor is the last point that was accepted.

    All but `prev_params` are packed: the leaves below 65,536 entries are joined
    into one vector, in the order of their shapes, and the larger ones follow it.

    Attributes:
        calls: Calls of `update` so far.
        step_sizes: Δ, Rprop's step sizes along the learned axes.
        signs: The sign rule's flags along them, as in `RpropState.prev_grads`.
        responses: R, the running size of the gradient's change along them.
        axes: The learned bases of matrix and tensor parameters.
        secants: The learned conjugate directions.
        prev_params: The anchor.
        prev_grads: The gradient at the anchor.
        prev_loss: The `value` at the anchor, or 0 without one.
        prev_updates: The step last proposed from the anchor.
        grad_unit: The gradient magnitude in which `secants.gains` is expressed.
        rejections: Rejected steps in a row, or -1 after going back to the anchor.
        due: Whether the next step takes new bases first.
        value_noise: The last measured change of `value` that the gradients did not explain.
        overridden_count: How many entries of the last step `with_bounds` or a driver replaced.
    """

    calls: jax.Array
    step_sizes: PyTree
    signs: PyTree
    responses: PyTree
    axes: Axes
    secants: Secants
    prev_params: PyTree
    prev_grads: PyTree
    prev_loss: jax.Array
    prev_updates: PyTree
    grad_unit: jax.Array
    rejections: jax.Array
    due: jax.Array
    value_noise: jax.Array
    overridden_count: jax.Array
