"""The state of one start. All of it is checkpoint format: see `_migrate`."""

import enum
from typing import NamedTuple

import jax
import optax

from optax_rprop._support.trees import PyTree


class Code(enum.IntEnum):
    """Why a start stopped, as `Status` prints it."""

    running = 0
    converged = 1
    stalled = 2
    target_reached = 3
    max_steps = 4
    max_evaluations = 5
    validation_stalled = 6
    not_finite = 7
    interrupted = 8
    max_seconds = 9
    testing = 10  # it waits for the test for a minimum, which comes before anyone sees it


class Finding(enum.IntEnum):
    """What the last test for a minimum found. `status` has a sentence for each."""

    nothing = 0
    minimum = 1
    lower_loss = 2
    plateau = 3
    endless_slope = 4
    kink = 5
    domain_edge = 6
    unresolved = 7
    no_move = 8
    crossed_bounds = 9
    minimum_of_some = 10  # the other parameters have no effect
    curved_valley = 11


class Best(NamedTuple):
    params: PyTree
    loss: jax.Array
    aux: PyTree
    score: jax.Array  # the validation loss if there is one, and otherwise the loss
    step: jax.Array
    # These two tell a resumed run whether the loss and the bounds are still the same.
    grads: list[jax.Array]  # packed
    blocked: jax.Array  # how many entries a bound holds


class Watch(NamedTuple):
    """What the stall test remembers."""

    first_loss: jax.Array
    loss: jax.Array  # at the last gain that was more than rounding
    step: jax.Array  # of that gain
    activity: jax.Array  # the largest first-order change of the loss, in this window of steps
    last_activity: jax.Array  # and in the window before
    moving: jax.Array  # whether a step in this window was more than rounding


class MinimumTest(NamedTuple):
    """What the test for a minimum needs, and what it last found."""

    finding: jax.Array
    rtol: jax.Array  # to which it was made
    due: jax.Array  # the steps before the next test or, at a minimum, before the end
    calm: jax.Array  # whether the last step promised little
    stalled: jax.Array  # whether the run has stalled, so that a failed test ends it
    moved: list[jax.Array]  # packed: whether the optimiser has ever tried to move each entry


class Budget(NamedTuple):
    """What a call was allowed. It is zero once the call has ended without an interrupt."""

    max_steps: jax.Array
    max_evaluations: jax.Array
    last_step: jax.Array  # the counts at which those are spent
    last_evaluation: jax.Array


class RunState(NamedTuple):
    """Everything a run needs to go on: pass it back as `state=`."""

    params: PyTree  # the next point to evaluate
    opt_state: optax.OptState
    start: PyTree
    best: Best
    watch: Watch
    steps: jax.Array
    loss_evaluations: jax.Array
    grad_evaluations: jax.Array
    code: jax.Array
    budget: Budget
    test: MinimumTest
