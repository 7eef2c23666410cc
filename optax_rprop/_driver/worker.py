"""The compiled engine, for one start or for a chunk of them."""

import dataclasses
import math
from typing import Any

import jax

from optax_rprop._driver import engine
from optax_rprop._driver.minimum import conclusion
from optax_rprop._driver.problem import Problem
from optax_rprop._driver.termination import Termination
from optax_rprop._run.state import RunState
from optax_rprop._support.trees import PyTree
from optax_rprop._tracing.traced import compiled

_OUTSIDE_THE_LOOP = 5e-4  # of the work: a test for a minimum has few steps, and no optimiser


def _apply(function: Any, width: int, static: Any, task: Any, shared: Any, *rows: PyTree) -> Any:
    def one(each: PyTree, *args: PyTree) -> Any:
        return function(*static, dataclasses.replace(task[0], each=each), task[1], *args, *shared)

    return (jax.vmap(one) if width > 1 else one)(*rows)


@dataclasses.dataclass
class Worker:
    """If `width` is above 1, arguments and results have a leading row per start."""

    problem: Problem  # its shared part
    termination: Termination
    room: int = 0  # for history, per start and call of `advance`
    width: int = 1
    starts: int = 1  # of the whole call

    def _call(self, function: Any, *rows: PyTree, static: Any = (), shared: Any = ()) -> Any:
        work = self.starts * _OUTSIDE_THE_LOOP
        if function is engine.advance:
            work = 1 if self.width == 1 else math.inf
        program = compiled(_apply, self.problem, function, self.width, static, work=work)
        return program((self.problem, self.termination), shared, *rows)

    def open(self, each: PyTree, start: PyTree, state: RunState | None = None) -> RunState:
        """The state in which this call begins."""
        if state is None:
            return self._call(engine.begin, each, start)
        # By the loop's own program, so that an unchanged problem gives the same bits.
        now = self.advance(each, self.open(each, state.best.params), 1)[0].best
        return self._call(engine.resume, each, state, now)

    def advance(
        self, each: PyTree, state: RunState, steps: int, rest: int = 0, earlier: Any = None
    ) -> Any:
        rows = each, state, earlier
        return self._call(engine.advance, *rows, static=(self.room,), shared=(steps, rest))

    def conclude(self, each: PyTree, state: RunState) -> RunState:
        return self._call(conclusion.conclude, each, state)
