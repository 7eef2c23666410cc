import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import optax_rprop as rp
from optax_rprop import baselines
from tests.helpers import OPTIMIZERS, feed, fit, path, rosenbrock

searching = pytest.mark.parametrize("factory", [baselines.conjugate_gradient, baselines.bfgs])


@pytest.mark.parametrize("centre", [-7.0, 1e-3, 0.4, 1.0, 3.0, 900.0])
def test_line_search_agrees_with_brent(centre, x64):
    def loss(t):
        return jnp.hypot(1, 3 * (t / centre - 1)) + 0.1 * t / centre

    found = baselines.line_search(loss, loss(0.0))
    expected = scipy.optimize.minimize_scalar(loss, (0, 1), method="brent", tol=2e-4)
    assert_allclose(found.step, expected.x, rtol=1e-3)
    assert found.evaluations <= 1.3 * expected.nfev


def test_line_search_backs_away_from_nan():
    found = baselines.line_search(lambda t: -jnp.log(0.2 - t) - 10 * t, -jnp.log(0.2))
    assert_allclose(found.step, 0.1, rtol=2e-3)


@searching
def test_a_quadratic_takes_as_many_steps_as_it_has_dimensions(factory, x64):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(9, 6)), rng.normal(size=9)
    end = fit(factory(), lambda w: jnp.sum((a @ w - b) ** 2), jnp.zeros(6), 6)
    assert_allclose(end, np.linalg.lstsq(a, b)[0], atol=1e-5)


@pytest.mark.parametrize(("name", "method"), [("conjugate_gradient", "CG"), ("bfgs", "BFGS")])
def test_finds_scipys_minimum(name, method, x64):
    def loss(w):
        return rosenbrock(w) + jnp.sum(jnp.cosh(w))

    expected = scipy.optimize.minimize(loss, [-1.2, 1], method=method, jac=jax.grad(loss))
    assert_allclose(fit(OPTIMIZERS[name](), loss, jnp.array([-1.2, 1]), 60), expected.x, atol=1e-4)


def test_quickprop_by_hand():
    # A gradient step, a capped jump plus a gradient step, a secant step, an equal gradient.
    updates, _ = feed(baselines.quickprop(0.1), [1, 0.9, -0.3, 0, 0])
    assert_allclose(updates, [-0.1, -0.175 - 0.09, 0.265 / 4, 0, 0], rtol=1e-5)


@pytest.mark.parametrize(("plain_secant", "jump"), [(False, -0.175), (True, 0.15)])
def test_quickprop_where_the_slope_has_grown(plain_secant, jump):
    updates, _ = feed(baselines.quickprop(0.1, plain_secant=plain_secant), [1, 3])
    assert_allclose(updates, [-0.1, jump - 0.3], rtol=1e-5)


@pytest.mark.parametrize("name", ["quickprop", "conjugate_gradient", "bfgs"])
def test_stays_finite_long_after_convergence(name):
    points = path(
        OPTIMIZERS[name](), lambda w: w[0] ** 2 + (w[0] + 2 * w[1]) ** 2, jnp.ones(2), 1500
    )
    assert np.abs(points[500:]).max() < 1e-4


def test_bfgs_refuses_a_huge_matrix():
    with pytest.raises(ValueError, match=r"optax\.lbfgs"):
        baselines.bfgs().init(jnp.zeros(100_000))


@searching
def test_counts_under_vmap_equal_a_call_counter(factory, x64):
    starts, calls = jnp.array([[-1.2, 1.0], [2.0, 0.3]]), []

    def counted(w):
        jax.debug.callback(lambda _: calls.append(1), w)
        return rosenbrock(w)

    batch = jax.vmap(lambda w: rp.minimize(rosenbrock, w, factory(), max_steps=5))(starts)
    for row, start in enumerate(starts):
        calls.clear()
        jax.block_until_ready(fit(factory(), counted, start, 5))
        assert (batch.loss_evaluations[row], batch.grad_evaluations[row]) == (len(calls), 5)
