import _thread
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_rprop as rp
from tests.helpers import VARIANTS, rosenbrock

pytestmark = pytest.mark.integration
START = np.array([-1.2, 1.0], np.float32)


def test_returns_the_best_point_with_its_own_loss_and_aux():
    result = rp.minimize(
        lambda w: (w**2, 2 * w), 0.03, rp.rprop_plus(), max_evaluations=2, has_aux=True
    )
    assert_allclose([result.params, result.loss, result.aux], [0.03, 9e-4, 0.06], rtol=1e-6)
    assert_allclose(result.history, [9e-4, 4.9e-3], rtol=1e-5)
    assert result.status == "max_evaluations"


@pytest.mark.parametrize("optimizer", [None, rp.irprop_plus(), rp.irprop_minus()])
@pytest.mark.parametrize("offset", [0.0, 1e4])
def test_a_zero_update_is_not_convergence(optimizer, offset):
    result = rp.minimize(lambda x, c: (x - 1) ** 2 + c, 0.95, optimizer, args=(offset,))
    assert_allclose(result.params, 1, atol=1e-4)
    assert result.converged


def test_budgets_targets_and_printing():
    result = rp.minimize(rosenbrock, START, max_steps=3)
    assert not result.converged
    assert "status=max_steps" in repr(result)
    assert result.steps == len(result.history) == 3
    result = rp.minimize(rosenbrock, START, target_loss=0.1)
    assert result.status == "target_reached"
    assert result.history[-1] <= 0.1 < result.history[:-1].min()
    assert rp.minimize(rosenbrock, START, max_steps=2000, stop_early=False).steps == 2000


@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e20])
def test_defaults_need_no_scaling(magnitude):
    optimum, t = jnp.array([1e-8, 1e6]), jnp.linspace(0, 1500, 40)
    result = rp.minimize(
        lambda p: magnitude * jnp.sum((p / optimum - 1) ** 2), jnp.array([3e-8, 2e5])
    )
    assert_allclose(result.params, optimum, rtol=1e-4)
    assert result.converged

    def decay(p):
        return magnitude * jnp.mean((p[0] * jnp.exp(-p[1] * t) - 2000 * jnp.exp(-0.002 * t)) ** 2)

    assert_allclose(rp.minimize(decay, jnp.array([900, 0.005])).params, [2000, 0.002], rtol=1e-4)


@pytest.mark.parametrize("name", [*VARIANTS, None])
def test_a_kink_is_not_convergence(name):
    def loss(w):
        return 2 * jnp.abs(w[0] - w[1]) + 0.5 * jnp.abs(w[0] + w[1])

    result = rp.minimize(loss, jnp.array([3.0, 2.0]), name and VARIANTS[name]())
    assert result.loss < 1e-4 or result.status == "stalled"


def test_the_floor_of_a_narrow_valley_is_not_convergence():
    def loss(w):
        return 1e8 * (w[0] - w[1]) ** 2 + (w[0] + w[1]) ** 2

    result = rp.minimize(loss, jnp.array([3.0, 2.0]), rp.irprop_plus())
    assert result.loss < 1e-6 or not result.converged


def test_tiny_steps_that_grow_are_no_stall():
    result = rp.minimize(lambda x: (x - 5) ** 2, 1.0, rp.irprop_plus(1e-15, min_step_size=0.0))
    assert_allclose(result.params, 5, rtol=1e-5)


def test_values_that_are_not_finite():
    result = rp.minimize(lambda w: jnp.sum(w**2) + jnp.sqrt(0 * w[0]), jnp.ones(2))
    assert (str(result.status), result.loss) == ("not_finite", 2)
    result = rp.minimize(jnp.log, -1.0)
    assert (str(result.status), result.params) == ("not_finite", -1)


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs(), rp.baselines.bfgs()])
def test_evaluations_are_counted(optimizer):
    calls = []

    def loss(w):
        jax.debug.callback(lambda _: calls.append(1), w)
        return rosenbrock(w)

    result = rp.minimize(loss, START, optimizer)
    assert result.converged
    assert result.loss_evaluations == len(calls)


@pytest.mark.parametrize("optimizer", [None, rp.irprop_plus(), optax.lbfgs()])
def test_resumes_bit_for_bit(optimizer):
    first = rp.minimize(rosenbrock, START, optimizer, max_steps=7)
    second = rp.minimize(rosenbrock, START, optimizer, max_steps=13, state=first.state)
    whole = rp.minimize(rosenbrock, START, optimizer, max_steps=20)
    chex.assert_trees_all_equal(second.state, whole.state)
    assert_array_equal(np.append(first.history, second.history), whole.history)


def test_validation_picks_the_point_and_stops():
    result = rp.minimize(
        lambda x: (x - 10) ** 2,
        0.0,
        rp.irprop_plus(),
        validation_loss=lambda x: (x - 1) ** 2,
        patience=5,
    )
    assert result.status == "validation_stalled"
    assert_allclose([result.params, result.loss], [0.992992, 9.007008**2], rtol=1e-5)
    assert result.steps == 7 + 5


def test_under_jit_and_vmap():
    def solve(goal):
        return rp.minimize(lambda x: (x - goal) ** 2, 0.5, rp.irprop_plus(), max_steps=500)

    goals = jnp.array([1.0, -3.0])
    for result in (jax.vmap(solve)(goals), jax.jit(jax.vmap(solve))(goals)):
        assert_allclose(result.params, goals, rtol=1e-5)
        assert np.all(result.status == "converged")
        assert_array_equal(np.isfinite(result.history).sum(axis=1), result.steps)
    grid = jax.tree.map(lambda x: x[None], result)
    assert grid.best().params == result.best().params


@pytest.mark.parametrize("lapack", [False, True])
def test_a_parameter_can_be_profiled_out_under_grad(lapack):
    def loss(w, y):
        root = jnp.linalg.cholesky(jnp.eye(1) + w**2)[0, 0] if lapack else jnp.hypot(1, w)
        return (w - y) ** 2 + root**2

    def profile(y):
        return loss(jax.lax.stop_gradient(rp.minimize(loss, 0.1, args=(y,)).params), y)

    assert_allclose(jax.grad(profile)(3.0), 3, rtol=1e-4)


def test_callback_progress_and_interrupt(capsys):
    seen = []

    def watch(result):
        seen.append(int(result.steps))
        return result.steps == 20

    result = rp.minimize(rosenbrock, START, callback=watch, callback_every=10, progress=True)
    assert (seen, str(result.status)) == ([10, 20], "interrupted")
    assert "20/5000" in capsys.readouterr().err
    pressed = rp.minimize(
        rosenbrock, START, callback=lambda _: _thread.interrupt_main(), callback_every=20
    )
    chex.assert_trees_all_equal(pressed.state, result.state)


def test_complex_parameters_and_a_start_outside_the_box():
    assert_allclose(rp.minimize(lambda z: jnp.abs(z - 2j) ** 2, 1 + 1j).params, 2j, atol=1e-5)
    assert rp.minimize(lambda x: x**2, 9.0, bounds=(1, 2)).history[0] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": lambda w: w}, "scalar"),
        ({"loss": lambda w: (w[0], w)}, "has_aux=True"),
        ({"has_aux": True}, "pair"),
        ({"bounds": (1, 0)}, "above"),
        ({"params": jnp.arange(2)}, "Cast it"),
        ({"optimizer": rp.irprop_plus}, "Call the factory"),
        ({"args": np.ones(2)}, r"args=\(data,\)"),
        ({"max_steps": 0}, "max_steps"),
        ({"max_seconds": 0}, "max_seconds"),
        ({"rtol": -1}, "rtol"),
        ({"rtol": 0.1, "stop_early": False}, "Drop it"),
        ({"maxiter": 3}, "unexpected keyword argument .maxiter"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rp.minimize(**{"loss": rosenbrock, "params": START, **arguments})


@pytest.mark.parametrize(
    ("loss", "start", "optimizer", "optimum"),
    [
        (
            lambda x: (x.astype(float) - 12) ** 2 + 10,
            np.array(10, jnp.bfloat16),
            optax.adam(1e-2),
            12,
        ),
        (lambda x: (x / 1e-7 - 1) ** 2, 0.0, rp.irprop_plus(), 1e-7),
    ],
    ids=["steps that rounding undoes", "steps that are too long"],
)
def test_a_run_that_is_stuck_goes_on_from_a_lower_probe(loss, start, optimizer, optimum):
    result = rp.minimize(loss, start, optimizer)
    assert_allclose(float(result.params), optimum, rtol=1e-4)
    assert result.converged


def test_the_test_for_a_minimum_keeps_to_the_budget():
    whole = rp.minimize(rosenbrock, START)
    budget = int(whole.loss_evaluations) - 2
    cut = rp.minimize(rosenbrock, START, max_evaluations=budget)
    assert cut.steps < cut.loss_evaluations == budget
    assert cut.status == "max_evaluations"
    assert rp.minimize(rosenbrock, START, state=cut.state).converged


@pytest.mark.parametrize("side", [1, -1])
def test_a_bound_without_slope_is_told_from_a_saddle(side):
    def loss(w, curvature):
        return curvature * w[0] ** 2 + (w[1] - 1) ** 2

    options = {"bounds": tuple(sorted([0, 2 * side])), "optimizer": rp.irprop_plus()}
    fit = functools.partial(rp.minimize, lambda w, c: loss(side * w, c), np.zeros(2), **options)
    bowl, saddle = fit(args=(1.0,)), fit(args=(-1.0,))
    assert bowl.converged & saddle.converged
    assert_allclose([bowl.params[0], saddle.params[0]], [0, 2 * side], atol=1e-6)


def test_a_kink_under_a_large_loss_is_not_convergence():
    def loss(w):
        return 1e4 + 2 * jnp.abs(w[0] - w[1]) + 0.5 * jnp.abs(w[0] + w[1])

    result = rp.minimize(loss, jnp.array([3.0, 2.0]), rp.irprop_plus())
    assert result.status == "stalled"
    assert "kink" in result.message


def test_a_narrow_feature_far_from_zero_converges():
    t = np.linspace(6540, 6590, 200)

    def line(p):
        return p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3]

    y = line([5, 6563, 2, 1]) + np.random.default_rng(0).normal(0, 0.1, 200)
    start = np.array([4, 6563.6, 2.5, 0.6])
    result = rp.minimize(lambda p: jnp.sum((line(p) - y) ** 2), start)
    assert result.converged
    assert_allclose(result.params, [5, 6563, 2, 1], atol=0.1)


def test_an_optimum_at_zero_converges():
    assert rp.minimize(lambda x: x**2, 1.0, rp.irprop_plus()).converged


@pytest.mark.parametrize("bounds", [None, (3, 9)])
def test_a_state_from_another_run_is_refused(bounds):
    state = rp.minimize(jnp.square, 5.0, rp.irprop_minus(), bounds=(0, 9), max_steps=20).state
    with pytest.raises(ValueError, match="start afresh"):
        rp.minimize(jnp.square, 5.0, rp.irprop_minus(), bounds=bounds, state=state)


def test_open_leaves_and_half_precision_bounds():
    start, lower = {"a": np.float16(1), "b": 1.0}, {"a": 1e-8, "b": None}
    result = rp.minimize(
        lambda p: p["a"] + (p["b"] + 1) ** 2, start, rp.irprop_minus(), bounds=(lower, None)
    )
    assert 1e-8 <= float(result.params["a"]) < 1e-4
    assert_allclose(result.params["b"], -1, atol=1e-3)
