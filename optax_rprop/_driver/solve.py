"""From a problem to its result: inside the caller's transformation, or from the host."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optax_rprop._driver import batches, engine
from optax_rprop._driver.monitor import Monitor
from optax_rprop._driver.problem import Problem
from optax_rprop._driver.termination import Termination
from optax_rprop._driver.worker import Worker
from optax_rprop._migrate import migrate
from optax_rprop._run.result import Result
from optax_rprop._run.state import Code, RunState
from optax_rprop._support import checks, devices, memory, models, processes, ragged, rows
from optax_rprop._support.batching import count_in_batch, on_batch_size
from optax_rprop._support.conversion import list_named_leaves
from optax_rprop._support.settings import without_debugging
from optax_rprop._support.trees import everywhere, nbytes
from optax_rprop._tracing.program import under_transformation
from optax_rprop._tracing.traced import compiled

_ALL_PASSES = 2**31 - 2**8  # more than any budget, with room for a block in an int32


def solve(
    problem: Problem, termination: Termination, state: Any, monitor: Monitor, chunk_size: Any = None
) -> Result:
    with without_debugging(), devices.follow_inputs(problem):
        result = _compute_result(problem, termination, state, monitor, chunk_size)
    if (error := monitor.error) is None:
        return result
    note = (
        "The exception's `partial_result` holds the completed steps. "
        "To resume, repeat the call with `state=error.partial_result.state`."
    )
    # Assignment and `add_note` would raise for an exception that is a frozen dataclass.
    vars(error).update(partial_result=result, __notes__=[*getattr(error, "__notes__", ()), note])
    raise error


def _compute_result(
    problem: Problem, termination: Termination, state: Any, monitor: Monitor, chunk_size: Any
) -> Result:
    checks.check_optional_counts(chunk_size=chunk_size)
    if problem.validate is None:
        termination = dataclasses.replace(termination, patience=None)
    if state is not None:
        state = _restored(problem, termination, state.state if isinstance(state, Result) else state)
    if not under_transformation():
        # Host callbacks in the loss are known only for as long as `problem` lives.
        return jax.block_until_ready(_from_host(problem, termination, state, monitor, chunk_size))
    room = termination.max_steps if monitor.history else 0
    width = problem.count and batches.chunk_width(problem, termination, 1, chunk_size)
    program = compiled(_whole_call, problem, room, width)
    state, history = program(problem.shared(), termination, (problem.each, problem.start, state))
    return Result(history[0], history[1], state, problem.rest)


def _restored(problem: Problem, termination: Termination, saved: Any) -> RunState:
    worker = Worker(problem.shared(), termination)
    rowwise: Any = jax.vmap if problem.count else lambda function: function
    state = migrate(saved, jax.eval_shape(rowwise(worker.open), problem.each, problem.start))
    if under_transformation():
        return state
    best = state.best.params
    if problem.fixed is not None and not everywhere(
        lambda held, x, y: ~(abs(x - y) > 0) | ~held, problem.fixed, best, problem.start
    ):
        raise ValueError(
            "A fixed parameter has one value in `params`, and another in `state`. "
            "Drop `state` to use the first, or pass `result.params` to use the second."
        )
    if problem.box is not None and not everywhere(
        lambda x, y: ~(abs(x - y) > 0), best, rowwise(problem.clip)(best)
    ):
        raise ValueError(
            "The best point of `state` is outside `bounds`. "
            "Widen those, or start afresh from `result.params`."
        )
    return state


def _whole_call(room: int, width: Any, problem: Problem, termination: Any, given: Any) -> Any:
    worker = Worker(problem, termination, room)

    def one(given: tuple[Any, ...]) -> tuple[RunState, engine.History]:
        def to_next_test(old: Any) -> Any:
            state, history = worker.advance(given[0], old[0], _ALL_PASSES, 0, (first, old[1]))
            return worker.conclude(given[0], state) if termination.stop_early else state, history

        def unfinished(now: Any) -> jax.Array:
            return count_in_batch(now[0].code == Code.running) > 0

        state = worker.open(*given)
        first, history = state.steps, engine.empty_history(room, state)
        state, history = jax.lax.while_loop(unfinished, to_next_test, (state, history))
        return state._replace(budget=jax.tree.map(jnp.zeros_like, state.budget)), history

    def check(batch: int) -> None:
        advice = "Pass `history=False`, or lower `max_steps`."
        memory.check_fits(f"A history of {room:,} steps", batch * nbytes(history), advice)

    chunk = None if width == 1 else width
    state, history = jax.lax.map(one, given, batch_size=chunk) if width else one(given)
    return state._replace(code=on_batch_size(check, state.code)), history


def _from_host(
    problem: Problem, termination: Termination, state: Any, monitor: Monitor, chunk_size: Any
) -> Result:
    given, count = (problem.each, problem.start, state), problem.count or 1
    shares = problem.count and processes.spans_processes(problem.start)
    if problem.count:
        advice = "Fit fewer starts in one call, or use `irprop_plus()`, whose state is small."
        memory.check_fits(f"The state of {count:,} starts", count * problem.state_bytes, advice)
        given = rows.to_host(processes.localize(given))
    if shares:
        given = rows.take(given, mine := processes.share(count))
        problem = dataclasses.replace(problem, count=len(mine))
    monitor.begin(problem, termination.max_steps)
    state = batches.Batch(problem, termination, monitor, chunk_size).run(given)
    lengths, entries = monitor.entries(state)
    if shares:
        state, lengths = processes.gather_shares((state, lengths), count)
        entries = [processes.gather_uneven(x)[: lengths.sum()] for x in entries]
    if problem.count:
        entries = list(map(ragged.padded, entries, [lengths] * 2, engine.PADDING))
    nan_arguments = _find_nan_arguments(problem, np.asarray(state.code) == Code.not_finite)
    return models.to_device(Result(entries[0], entries[1], state, problem.rest, nan_arguments))


def _find_nan_arguments(problem: Problem, has_failed: NDArray[np.bool_]) -> tuple[str, ...]:
    """Returns the names of the arrays that gave a NaN to a start that `has_failed`."""
    if not has_failed.any():
        return ()
    failed_rows = rows.take(rows.to_host(processes.localize(problem.each)), has_failed)
    arrays = [*(problem.args or {}).items(), *list_named_leaves("each", failed_rows)]
    return tuple(
        name
        for name, array in arrays
        if jnp.issubdtype(array.dtype, jnp.inexact) and jnp.isnan(array).any()
    )
