"""The two calls."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from optax_rprop._driver.monitor import Monitor
from optax_rprop._driver.problem import define
from optax_rprop._driver.solve import solve
from optax_rprop._driver.termination import Termination
from optax_rprop._run.result import Result
from optax_rprop._run.state import RunState
from optax_rprop._support.trees import PyTree


def minimize(
    loss: Callable[..., Any],
    params: PyTree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    args: tuple[Any, ...] = (),
    bounds: Any = None,
    fixed: PyTree = None,
    max_steps: int = 5000,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    target_loss: jax.typing.ArrayLike | None = None,
    rtol: jax.typing.ArrayLike | None = None,
    has_aux: bool = False,
    validation_loss: Callable[..., Any] | None = None,
    patience: int = 100,
    stop_early: bool = True,
    state: RunState | None = None,
    history: bool = True,
    progress: bool = False,
    callback: Callable[[Result], Any] | None = None,
    callback_every: int = 100,
) -> Result:
    """Minimises `loss(params, *args)`, and returns the best point that was evaluated.

    The run is compiled, and works under the caller's `jit` and `vmap`. A step is
    one evaluation of loss and gradient, then one update. Ctrl-C returns the best
    point so far, with the status `interrupted`. An exception from `callback` or
    from host code in the loss carries that `Result` as its `partial_result`.

    Args:
        loss: Returns a real scalar. If that is not finite at the start, the
            start comes back with the status `not_finite`.
        params: The start: a pytree of real or complex numbers and arrays. Other
            leaves, and Python numbers in an Equinox module, are left as they are.
        optimizer: Any Optax optimiser; `rotated_rprop()` by default.
        args: More arguments for `loss`, of any kind. NumPy arrays and numeric pandas
            objects become JAX arrays, and are refused if that would change the data.
        bounds: `(lower, upper)`, each a number or shaped like the parameters, where
            `None` is open and a dict may leave out keys. Or a dict of pairs, or
            either of SciPy's forms. A start outside is clipped.
        fixed: Booleans, shaped like one side of `bounds`. A leaf or an entry with
            `True` stays at its start.
        max_steps: The most steps for this call.
        max_evaluations: The most loss evaluations for this call. A line search
            that has begun is finished.
        max_seconds: The most time for this call, compiling included. It takes a few
            steps at least, and finishes a test for a minimum that has begun.
        target_loss: Stop at this loss or below.
        rtol: Stop once the loss is within this share of its minimum, as far as the
            run can tell. By default it goes on to working precision.
        has_aux: Whether `loss` returns `(loss, aux)`.
        validation_loss: Called like `loss` at every step; it then decides the best point.
        patience: Stop after this many steps without a better validation loss.
        stop_early: `False` switches off stopping on convergence, a stall or validation.
        state: `result.state` of a run with the same optimiser, to go on from it.
            `params` then gives only the shapes.
        history: `False` keeps no history.
        progress: Show a progress bar.
        callback: Called with the `Result` so far. A true return value stops the run.
        callback_every: Steps between calls.

    Examples:
        >>> result = minimize(lambda x, goal: (x - goal) ** 2, 0.95, args=(1.0,))
        >>> print(f"{result.status} at {result.params:.4f}")
        converged at 1.0000
    """
    losses, data = (loss, validation_loss), (args, ())
    with Monitor(history, progress, callback, callback_every, max_seconds) as monitor:
        problem = define(losses, has_aux, optimizer, (bounds, fixed), params, data, stacked=False)
        limits = Termination.of(max_steps, max_evaluations, target_loss, patience, rtol, stop_early)
        return solve(problem, limits, state, monitor)


def multistart(
    loss: Callable[..., Any],
    stacked_params: PyTree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    args: tuple[Any, ...] = (),
    each: tuple[PyTree, ...] = (),
    bounds: Any = None,
    fixed: PyTree = None,
    max_steps: int = 5000,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    target_loss: jax.typing.ArrayLike | None = None,
    rtol: jax.typing.ArrayLike | None = None,
    has_aux: bool = False,
    validation_loss: Callable[..., Any] | None = None,
    patience: int = 100,
    stop_early: bool = True,
    state: RunState | None = None,
    history: bool = True,
    progress: bool = False,
    callback: Callable[[Result], Any] | None = None,
    callback_every: int = 100,
    chunk_size: int | None = None,
) -> Result:
    """Runs `minimize` from every row of `stacked_params`, on all cores or devices.

    Each core or device advances a chunk of starts together, and replaces those
    that finish. If `stacked_params` is sharded over several processes, each runs
    a share of the starts, and all receive the whole result.

    The arguments are those of `minimize`, except for these.

    Args:
        loss: Called as `loss(params, *args, *each)`: it sees one start at a time.
        stacked_params: A pytree whose arrays have one leading row per start.
        each: Data that differs between starts: its arrays have a row per start too.
        callback: Gets the `Result` of one chunk, without history, at least every
            `callback_every` steps.
        chunk_size: Starts per chunk. By default it follows from the cost of the loss.

    Returns:
        A `Result` with one row per start. `best()` picks the best, and `[i]` start i.

    Examples:
        >>> goals = jax.numpy.array([1.0, 2.0, 3.0])
        >>> result = multistart(lambda x, goal: (x - goal) ** 2, 0 * goals, each=(goals,))
        >>> print(f"{result[2].params:.3f}")
        3.000
    """
    with Monitor(
        history, progress, callback, callback_every, max_seconds
    ) as monitor:  # first, for Ctrl-C
        losses, data = (loss, validation_loss), (args, each)
        problem = define(
            losses, has_aux, optimizer, (bounds, fixed), stacked_params, data, stacked=True
        )
        limits = Termination.of(max_steps, max_evaluations, target_loss, patience, rtol, stop_early)
        return solve(problem, limits, state, monitor, chunk_size)
