"""An exception in the user's code leaves the completed work in `error.partial_result`."""

import dataclasses
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import optax_rprop as rp
from tests.helpers import rosenbrock

pytestmark = pytest.mark.integration
STARTS = np.random.default_rng(0).uniform(-1, 1, (50, 2)).astype(np.float32)


class SimulatorError(Exception):
    pass


def make_simulator_loss(failing_call=None):
    """Returns Rosenbrock's function, computed on the host, which raises at `failing_call`."""
    calls = itertools.count(1)

    def run_simulator(params):
        if next(calls) == failing_call:
            raise SimulatorError("diverged")
        x, y = np.asarray(params)
        grad = [-400 * x * (y - x**2) - 2 * (1 - x), 200 * (y - x**2)]
        return np.float32(rosenbrock((x, y))), np.float32(grad)

    def value_and_grad(params):
        return jax.pure_callback(
            run_simulator, (jax.ShapeDtypeStruct((), jnp.float32), params), params
        )

    loss = jax.custom_vjp(lambda params: value_and_grad(params)[0])
    loss.defvjp(value_and_grad, lambda grad, cotangent: (cotangent * grad,))
    return loss


def catch_partial_result(driver, *args, **options):
    with pytest.raises(SimulatorError, match=r"(?s)diverged.*partial_result") as caught:
        driver(*args, **options)
    return caught.value.partial_result


@pytest.mark.parametrize("failing_call", [1, 12])
def test_minimize_keeps_every_step_before_simulator_error(failing_call):
    expected = rp.minimize(make_simulator_loss(), STARTS[0])
    partial = catch_partial_result(rp.minimize, make_simulator_loss(failing_call), STARTS[0])
    assert (partial.status, partial.steps) == ("interrupted", failing_call - 1)
    assert_array_equal(partial.history, expected.history[: failing_call - 1])
    resumed = rp.minimize(make_simulator_loss(), STARTS[0], state=partial.state)
    chex.assert_trees_all_equal(resumed.state, expected.state)


def test_minimize_attaches_partial_result_to_frozen_exception():
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    def raise_error(result):
        raise FrozenError(3)

    with pytest.raises(FrozenError) as caught:
        rp.minimize(rosenbrock, STARTS[0], callback=raise_error, callback_every=5)
    assert caught.value.partial_result.steps == 5


def test_minimize_resumes_after_simulator_error_in_convergence_check():
    expected = rp.minimize(make_simulator_loss(), STARTS[0])
    loss = make_simulator_loss(failing_call=int(expected.loss_evaluations) - 2)
    partial = catch_partial_result(rp.minimize, loss, STARTS[0])
    assert partial.steps >= expected.steps - 2
    resumed = rp.minimize(make_simulator_loss(), STARTS[0], state=partial.state)
    chex.assert_trees_all_equal(resumed.state, expected.state)


@pytest.mark.parametrize("chunk_size", [None, 50])
def test_multistart_keeps_all_starts_after_two_simulator_errors(chunk_size):
    options = {"max_steps": 10, "chunk_size": chunk_size}
    expected = rp.multistart(make_simulator_loss(), STARTS, **options)
    partial = catch_partial_result(rp.multistart, make_simulator_loss(305), STARTS, **options)
    assert partial.steps.sum() >= 300
    # The second error occurs while the saved state is being compared with the loss.
    options["state"] = partial.state
    again = catch_partial_result(rp.multistart, make_simulator_loss(3), STARTS, **options)
    assert_array_equal(again.steps, partial.steps)
    resumed = rp.multistart(make_simulator_loss(), STARTS, **options | {"state": again.state})
    chex.assert_trees_all_equal(resumed.state, expected.state)


@pytest.mark.parametrize(
    ("driver", "start", "options"),
    [(rp.minimize, STARTS[0], {}), (rp.multistart, STARTS, {"chunk_size": 8})],
    ids=["minimize", "multistart"],
)
def test_drivers_keep_steps_before_callback_error(driver, start, options):
    def raise_after_ten_steps(result):
        if np.max(result.steps) >= 10:
            raise SimulatorError("diverged")

    callback = {"callback": raise_after_ten_steps, "callback_every": 5}
    partial = catch_partial_result(driver, rosenbrock, start, **callback, **options)
    assert np.max(partial.steps) >= 10
    resumed = driver(rosenbrock, start, state=partial.state, **options)
    chex.assert_trees_all_equal(resumed.state, driver(rosenbrock, start, **options).state)
