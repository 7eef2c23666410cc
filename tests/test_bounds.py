import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import optax_rprop as rp
from tests.helpers import OPTIMIZERS, RPROPS, fit, path


@pytest.mark.parametrize("name", [*OPTIMIZERS, "lbfgs"])
def test_the_loss_is_only_evaluated_in_the_box(name):
    seen = []

    def loss(w):
        jax.debug.callback(seen.append, w)
        return (w[0] + 1) ** 2 + 10 * (w[1] - w[0] - 0.5) ** 2

    optimizer = {**OPTIMIZERS, "lbfgs": optax.lbfgs}[name]()
    result = rp.minimize(loss, jnp.array([0.9, 0.1]), optimizer, bounds=(0, 1), max_steps=400)
    assert_allclose(result.params, [0, 0.5], atol=1e-3)
    assert 0 <= np.min(seen) <= np.max(seen) <= 1
    assert result.converged


@pytest.mark.parametrize("name", RPROPS)
def test_agrees_with_scipy_on_random_quadratics(name, x64):
    rng = np.random.default_rng(0)
    matrices, targets = rng.normal(size=(20, 12, 6)), rng.normal(0, 3, (20, 12))
    lower, upper = (
        np.array([-0.3, -np.inf, 0, -1, 0.2, -np.inf]),
        np.array([0.3, 0, 1, 1, 0.2, np.inf]),
    )
    optimizer, start = rp.with_bounds(RPROPS[name](), lower, upper), np.clip(0.1, lower, upper)

    def loss(w, a, b):
        return ((a @ w - b) ** 2).sum()

    paths = jax.vmap(lambda a, b: path(optimizer, lambda w: loss(w, a, b), start, 600))(
        matrices, targets
    )
    assert np.all((lower <= paths) & (paths <= upper))
    for end, a, b in zip(paths[:, -1], matrices, targets, strict=True):
        box = scipy.optimize.Bounds(lower, upper)
        expected = scipy.optimize.minimize(loss, start, (a, b), "L-BFGS-B", bounds=box, tol=1e-14)
        assert_allclose(end, expected.x, atol=1e-3)


def test_rounding_never_leaves_the_box():
    x = jnp.asarray(np.random.default_rng(0).uniform(0.01, 90, 5000), jnp.float32)
    optimizer = rp.with_bounds(optax.sgd(1e3), 1e-3, None)
    updates, _ = optimizer.update(jnp.ones_like(x), optimizer.init(x), x)
    assert np.float32(1e-3) <= np.min(x + updates) <= np.max(x + updates) < 1.01e-3


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_a_far_start_enters_a_narrow_box_in_mixed_precision(dtypes):
    x, grads = jnp.array([3, 5, -7], dtypes[0]), jnp.array([1, 1, -1], dtypes[1])
    optimizer = rp.with_bounds(optax.sgd(1.0), 0.01, 0.02)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(x), x)
    moved = np.float32(optax.apply_updates(x, updates))
    assert np.all((np.float32(0.01) <= moved) & (moved <= np.float32(0.02)))
    assert_allclose(moved, [0.02, 0.02, 0.01], rtol=0.01)


def test_limits_may_be_ints_beyond_32_bits():
    optimizer = rp.with_bounds(rp.irprop_minus(max_step_size=10**10), 0, 10**10)
    updates, _ = optimizer.update(jnp.ones(2), optimizer.init(jnp.ones(2)), jnp.ones(2))
    assert_allclose(updates, -0.1)
    limits = {"bounds": (-(10**10), 1), "target_loss": -(10**10), "patience": 10**10}
    assert rp.minimize(lambda x: (x - 2) ** 2, 0.0, rp.irprop_minus(), **limits).params == 1


@pytest.mark.parametrize("name", RPROPS)
def test_a_bound_on_which_the_loss_is_infinite(name):
    def loss(p):
        return -0.02 * jnp.log(p) - 0.98 * jnp.log1p(-p)

    assert_allclose(
        fit(rp.with_bounds(RPROPS[name](), 0, 1), loss, jnp.array(0.9), 150), 0.02, 5e-3
    )


def test_bad_bounds():
    with pytest.raises(ValueError, match=r"lower.*above.*upper"):
        rp.with_bounds(rp.irprop_minus(), {"a": 2.0}, 1.0)
    optimizer = rp.with_bounds(rp.irprop_minus(), 0, 1)
    with pytest.raises(TypeError, match="needs the parameters"):
        optimizer.update(1.0, optimizer.init(1.0))
