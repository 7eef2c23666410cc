"""What a run does after a test for a minimum: it stops, or goes on from the lowest point known."""

import jax
import jax.numpy as jnp

from optax_rprop._default.applied import report_overridden
from optax_rprop._driver import optimizers
from optax_rprop._driver.minimum.probes import Neighbourhood
from optax_rprop._driver.minimum.verdict import Verdict, examine
from optax_rprop._driver.problem import Problem
from optax_rprop._driver.termination import Termination, is_minimum
from optax_rprop._run.state import Code, Finding, RunState
from optax_rprop._support.batching import count_in_batch
from optax_rprop._support.packing import RealVector
from optax_rprop._support.trees import PyTree, select

_MOST_PROBES = 300  # for the parabola, after a stall.
_FEWEST_PROBES, _STEPS_PER_PROBE = 40, 4  # Before one, they must not outweigh the run.
_PAUSE = 3  # steps per evaluation of a failed test, so that such tests cost at most a quarter,
_PAUSE_SHARE = 8  # and this share of the run, so that they come ever more seldom


def _test(problem: Problem, state: RunState, rtol: jax.Array, point: jax.Array) -> Verdict:
    """A point that passed with `suspects` among its parameters must pass again."""
    stalled = state.test.stalled
    left = state.budget.last_evaluation - state.loss_evaluations
    affordable = jnp.clip(state.steps // _STEPS_PER_PROBE, _FEWEST_PROBES, _MOST_PROBES)
    probes = jnp.where(stalled, _MOST_PROBES, affordable)

    def attempt(old: tuple[jax.Array, Verdict]) -> tuple[jax.Array, Verdict]:
        wanted, last = old
        most = jnp.where(wanted, left - last.evaluations, 0)
        around = Neighbourhood(problem, state, rtol, most, last.suspects)
        can_wait = ~stalled & (rtol < around.least_rtol)
        new = examine(around, jnp.minimum(probes, most), can_wait)
        is_second, spent = is_minimum(last.finding), last.evaluations + new.evaluations
        # Short probes may drown in rounding, and a freed parameter may need its bound after all.
        # So a lower loss counts, and a spent budget. A valley does if the first fitted badly.
        counts = (new.finding == Finding.lower_loss) | (new.finding == Finding.nothing)
        counts |= (new.finding == Finding.curved_valley) & last.shortened
        new = select(is_second & ~counts, last, new)
        again = ~is_second & is_minimum(new.finding) & jnp.any(new.suspects)
        return again, new._replace(evaluations=spent)

    nobody = jnp.zeros_like(point, bool)
    none = Verdict(jnp.int32(Finding.nothing), point, jnp.int32(0), nobody, jnp.array(False))
    return jax.lax.while_loop(lambda it: it[0], attempt, (state.code == Code.testing, none))[1]


def conclude(problem: Problem, termination: Termination, state: RunState) -> RunState:
    """Tests a start that waits for it, and leaves any other as it is."""
    waits, stalled, space = state.code == Code.testing, state.test.stalled, RealVector(state.params)
    best = space.flatten(state.best.params)
    finding, point, spent, *_ = _test(problem, state, termination.rtol, best)

    # At a minimum, one last step takes Newton's: that doubles the digits.
    found = is_minimum(finding)
    polishes = found & jnp.any(point != best) & (state.steps < state.budget.last_step)
    jumps = (polishes | (finding == Finding.lower_loss)) & problem.may_jump
    # A stalled optimiser has nothing left to lose, and a line search would answer from memory.
    restarts = jumps & ((stalled & ~found) | bool(optimizers.searches(state.opt_state)))

    def jump() -> tuple[PyTree, PyTree]:
        params = space.unflatten(point)
        kept = select(jumps, params, state.params)
        opt_state = report_overridden(state.opt_state, jnp.where(jumps, point.size, 0))
        return kept, select(restarts, problem.init(params), opt_state)

    # Without the branch, XLA copies the whole verdict into the kernel of every leaf.
    params, opt_state = jax.lax.cond(
        count_in_batch(jumps) > 0, jump, lambda: (state.params, state.opt_state)
    )
    due = state.steps + jnp.where(found, jumps, _PAUSE * spent + state.steps // _PAUSE_SHARE + 1)
    new = state._replace(
        params=params,
        opt_state=opt_state,
        test=state.test._replace(finding=finding, due=due, rtol=termination.rtol),
        loss_evaluations=state.loss_evaluations + spent,
        grad_evaluations=state.grad_evaluations + spent,
    )
    gives_up = stalled & ~jumps & ~found & (finding != Finding.nothing)
    code = jnp.where(gives_up, jnp.int32(Code.stalled), termination.code(new))
    return new._replace(
        code=jnp.where(waits, code, state.code), test=select(waits, new.test, state.test)
    )
