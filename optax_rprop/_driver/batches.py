"""Runs chunks of starts on cores or devices, and gives a finished start's place to the next."""

import functools
import time
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from optax_rprop._driver.engine import History
from optax_rprop._driver.monitor import Monitor
from optax_rprop._driver.problem import Problem
from optax_rprop._driver.termination import Termination
from optax_rprop._driver.worker import Worker
from optax_rprop._run.state import Code, RunState
from optax_rprop._support import devices, memory, models, processes, rows, threads
from optax_rprop._support.trees import PyTree

_SECONDS = 0.2  # between the host's turns, so that an interrupt is answered in time
_HISTORY_ENTRIES = 2**19  # of a chunk's turn: they are filled and copied, used or not
# Operations per step of a chunk, and starts in it: enough to hide the cost of starting
# each kernel, and on a CPU few enough to stay in the cache.
_CPU_LIMITS, _ACCELERATOR_LIMITS = (2.5e7, 1024), (4e9, 65_536)
_FEWEST_ON_CPU = 12  # below this, one start fills the vector units and several spill the cache
# When starts stop unevenly, the longest keeps its chunk busy. So a worker gets many chunks,
_REFILLS, _FEWEST_REFILLED = 16, 16
_LEAST_WORK = 4e6  # unless a step has fewer operations than this, and the host's turns dominate


def chunk_width(problem: Problem, termination: Termination, workers: int, chosen: Any) -> int:
    """How many starts to advance together."""
    cost, count, on_cpu = problem.cost, problem.count or 1, devices.is_cpu()
    if chosen or count == 1 or cost.callbacks:
        return min(chosen or 1, count)
    work, most = _CPU_LIMITS if on_cpu else _ACCELERATOR_LIMITS
    fitting = memory.budget() / (cost.bytes + problem.state_bytes)
    per_start = cost.operations + problem.state_bytes
    width = max(1, int(min(work / per_start, most, fitting)))
    if on_cpu and (cost.lapack or width < _FEWEST_ON_CPU):
        return 1
    if on_cpu and (termination.stop_early or termination.target_loss is not None):
        least = max(_FEWEST_REFILLED, int(_LEAST_WORK / per_start))
        width = min(width, max(least, count // (_REFILLS * workers)))
    chunks = workers * -(-count // (width * workers))  # so that every worker gets as many
    return -(-count // chunks)


def _devices(problem: Problem) -> list[Any]:
    """One per worker. `None` is wherever JAX would run the problem."""
    if rows.uses_mesh(problem.shared()):
        return [None]  # sharded data keeps its devices busy, and may not fit on one
    if jax.default_device.value is None and jax.local_device_count() > 1:
        return jax.local_devices()
    return [None] * (devices.count_cores() if problem.count and devices.is_cpu() else 1)


class Batch:
    """One call's starts. Start i always takes place i % width of a chunk.

    Rounding may depend on that place, and so it depends on neither timing nor interrupts.
    A start numbered `count` or more stands for an empty place.
    """

    def __init__(self, problem: Problem, limits: Termination, monitor: Monitor, size: Any) -> None:
        self.monitor, self.count, self.stacked = monitor, problem.count or 1, bool(problem.count)
        task, targets = (problem.shared(), limits), _devices(problem)
        self.width = width = chunk_width(problem, limits, len(targets), size)
        self.devices = targets[: -(-self.count // width)] if self.count > width else [None]
        room = int(np.clip(_HISTORY_ENTRIES // width, 32, 1000)) if monitor.history else 0
        placed = {device: models.to_device(task, device) for device in set(self.devices)}
        self.workers = {
            device: Worker(it[0], it[1], room, width, self.count) for device, it in placed.items()
        }
        self.spans_processes = processes.spans_processes(task)
        self.waiting, self.pace = np.arange(width) + self.count, 4  # the next start of each place
        self.host_callbacks = problem.host_callbacks
        if self.host_callbacks:
            self.pace = 1

    def run(self, given: tuple[Any, ...]) -> RunState:
        """`given` holds the arguments of `Worker.open`."""
        worker = self.workers[self.devices[0]]
        if not self.stacked or self.count == self.width > 1:  # one chunk stays on its device
            each, *rest = models.to_device(rows.from_host(given))
            state = self._drive(
                worker, np.arange(self.count), each, self._init_or_resume(worker, each, *rest)
            )
        else:
            state = rows.from_host(self._share_out(worker, given))
        code: Any = np.asarray(state.code)
        is_aborted = self.monitor.interrupts.pressed or self.monitor.error is not None
        if not (is_aborted or np.any(code == Code.running)):
            return state._replace(budget=jax.tree.map(lambda _: 0 * code, state.budget))
        reason = Code.interrupted if self.monitor.is_interrupted else Code.max_seconds
        code = np.where(code == Code.running, np.int32(reason), code)
        return state._replace(code=code)

    def _init_or_resume(
        self, worker: Worker, each: PyTree, start: PyTree, saved: RunState | None
    ) -> RunState:
        """Returns the first state of a chunk, or `saved` if the loss raises in resuming it."""
        if saved is None:
            return worker.open(each, start)
        if self.monitor.error is None:
            with self.monitor.defer_exception():
                return jax.block_until_ready(worker.open(each, start, saved))
        return saved

    def _share_out(self, first: Worker, given: tuple[Any, ...]) -> PyTree:
        """Returns the table on the host in which the states wait."""
        table = None
        for starts in np.arange(self.width) + np.arange(0, self.count, self.width)[:, None]:
            opened = rows.fetch(
                self._init_or_resume(first, *rows.load(given, starts)), starts < self.count
            )
            table = table or rows.empty(self.count, opened)
            rows.put(table, starts[starts < self.count], opened)
        self.waiting -= self.count
        refills = [functools.partial(self._refill, it, given[0], table) for it in self.devices]
        threads.run_all(refills, on_error=self.monitor.halted.set)
        return table

    def _refill(self, device: Any, each: PyTree, table: PyTree) -> None:
        starts, free = np.zeros(self.width, int), np.ones(self.width, bool)
        while not self._halts():
            with self.monitor.lock:
                starts = np.where(free, self.waiting, starts)
                self.waiting += self.width * free
            if not (used := starts < self.count).any():
                return
            data, state = rows.load((each, table), starts)
            code = np.where(used.reshape(state.code.shape), state.code, np.int32(Code.interrupted))
            chunk = models.to_device(data, device), state._replace(code=code)
            # `jit` takes NumPy arrays sooner than `device_put`, but compiles again for a device's.
            chunk = jax.device_put(chunk, device) if device else chunk
            state = self._drive(self.workers[device], starts, *chunk)
            rows.put(table, starts[used], rows.fetch(state, used))
            free = np.ravel(state.code) != Code.running

    def _halts(self) -> bool:
        """Processes that share the data must make the same calls, so they agree on the pace too."""
        interrupted, late = self.monitor.is_interrupted, self.monitor.is_late
        if self.spans_processes:
            everyone = processes.gather(np.array([[interrupted, late, self.pace]], np.int32))
            (interrupted, late), self.pace = everyone[:, :2].any(axis=0), int(everyone[:, 2].min())
        if interrupted:
            self.monitor.halted.set()
        return interrupted or late

    def _drive(self, worker: Worker, starts: Any, each: PyTree, state: RunState) -> RunState:
        """Advances a chunk to its end or, while others wait, until half of it has stopped.

        An exception halts the call like an interrupt, and the last complete state is returned.
        """
        taken, every = 0, self.monitor.every
        running = self.monitor.count_running(starts, np.ravel(state.code))
        rest = running // 2 if (self.waiting < self.count).any() else 0
        while running > rest and not self._halts():
            with self.monitor.defer_exception():
                turn = min(self.pace, every - taken % every)
                state, step_counts, history = self._dispatch_steps(worker, each, state, turn, rest)
                taken += int(step_counts.max())
                running = self.monitor.count_running(starts, np.ravel(state.code))
                self.monitor.record(starts, state, step_counts, history)
        return state

    def _dispatch_steps(
        self, worker: Worker, each: PyTree, state: RunState, max_steps: int, min_running_count: int
    ) -> tuple[RunState, NDArray[np.int32], History]:
        """Returns the new state, the steps that each start took, and their history."""
        began, steps_before = time.perf_counter(), np.ravel(state.steps)
        state, history = worker.advance(each, state, max_steps, min_running_count)
        steps, code = map(np.ravel, jax.device_get((state.steps, state.code)))
        now, step_counts = time.perf_counter(), steps - steps_before
        seconds = min(_SECONDS, self.monitor.deadline - now)
        in_time = seconds * int(step_counts.max()) / max(now - began, 1e-6)
        self.pace = int(np.clip(in_time, 1, min(64 * self.pace, worker.room or 2**30)))
        # An exception discards all steps of its dispatch, and host code may raise at any step.
        if any(callback.was_called for callback in self.host_callbacks):
            self.pace = 1
        if np.any(code == Code.testing):
            state = jax.block_until_ready(worker.conclude(each, state))
        return state, step_counts, history
