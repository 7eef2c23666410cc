"""What the user sees of a call and can do to it: history, progress bar, callback and Ctrl-C."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from optax_rprop._driver.problem import Problem
from optax_rprop._run.result import Result
from optax_rprop._run.state import Code, RunState
from optax_rprop._support import checks, ragged, rows
from optax_rprop._support.interrupts import Interrupts
from optax_rprop._tracing.program import under_transformation


class Monitor(contextlib.ExitStack):
    def __init__(
        self, history: bool, progress: bool, callback: Any, every: int, seconds: Any
    ) -> None:
        super().__init__()
        checks.check_count("callback_every", every)
        if seconds is not None:
            checks.check_scalar("max_seconds", seconds, lambda x: x > 0, "above 0")
        self.history, self.progress, self.report_to = history, progress, callback
        self.every, self.halted = int(every) if callback else 2**30, threading.Event()
        self.interrupts, self.lock = Interrupts(), threading.Lock()
        if not under_transformation():
            self.enter_context(self.interrupts)
        elif progress or callback or seconds is not None:
            raise ValueError(
                "`progress`, `callback` and `max_seconds` cannot run under `jit` or `vmap`. "
                "Remove the outer transformation: the run is compiled anyway."
            )
        self.deadline = time.perf_counter() + float(seconds or np.inf)
        self.stepped = False
        self.error: BaseException | None = None

    def begin(self, problem: Problem, max_steps: int) -> None:
        self.problem, self.pieces, self.steps = problem, ragged.Pieces(problem.count or 1), 0
        self.stopped, self.interrupts.work_at_stake = set[int](), True
        if self.progress:
            from tqdm.auto import tqdm  # slow to import, and seldom wanted

            unit = "start" if problem.count else "step"
            self.bar = self.enter_context(tqdm(total=problem.count or max_steps, unit=unit))

    @property
    def is_late(self) -> bool:
        """Never before the first steps, so that calls that resume each other get on."""
        return self.stepped and time.perf_counter() >= self.deadline

    @property
    def is_interrupted(self) -> bool:
        return self.halted.is_set() or self.interrupts.pressed

    @contextlib.contextmanager
    def defer_exception(self) -> Iterator[None]:
        """Stores the first exception in `error` and halts all workers, which keep their states."""
        try:
            yield
        except BaseException as exception:
            # XLA reports the exception of a host callback as a `JaxRuntimeError`.
            causes = [it.error for it in self.problem.host_callbacks if it.error is not None]
            if self.error is None:
                self.error = causes[0] if causes else exception
            self.halted.set()

    def count_running(self, starts: Any, code: Any) -> int:
        """Of a chunk. The bar counts the others."""
        if self.progress and self.problem.count:
            with self.lock:
                self.stopped.update(starts[(code != Code.running) & (starts < self.problem.count)])
                self.bar.update(len(self.stopped) - self.bar.n)
        return int(np.sum(code == Code.running))

    def record(self, starts: Any, state: RunState, taken: Any, history: Any) -> None:
        """A chunk's `starts` have each `taken` more steps."""
        with self.lock:
            self.pieces.add(starts, taken * bool(self.history), jax.device_get(history))
            self.steps, self.stepped = self.steps + int(taken[0]), True  # those of `minimize`
            if self.progress and not self.problem.count:
                self.bar.set_postfix(loss=float(state.best.loss), refresh=False)
                self.bar.update(int(taken[0]))
            due = self.report_to and (self.problem.count or not self.steps % self.every)
            due = due and self.error is None
            if due and self.interrupts.call(self.report_to, self._so_far(starts, state)):
                self.halted.set()

    def entries(self, state: RunState) -> tuple[Any, list[Any]]:
        """The length of each start's history, and their entries one start after another."""
        return self.pieces.lengths, self.pieces.values([state.best.loss.dtype, np.int32])

    def _so_far(self, starts: Any, state: RunState) -> Result:
        if not self.problem.count:
            losses, evaluations = jax.device_put(self.entries(state)[1])
            return Result(losses, evaluations, state, self.problem.rest)
        state = rows.from_host(rows.fetch(state, starts < self.problem.count))
        empty: Any = np.zeros((len(state.steps), 0))
        return Result(empty, empty, state, self.problem.rest)
