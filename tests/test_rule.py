import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import optax_rprop as rp
from tests.helpers import RPROPS, VARIANTS, feed, fit

variants = pytest.mark.parametrize("name", VARIANTS)
rprops = pytest.mark.parametrize("name", RPROPS)


def reference(name, grads, losses, size, eta_minus, eta_plus, floor, cap):
    """Equations 3 and 5 to 7 of the paper, for one weight."""
    stored, update, last_loss, updates = 0.0, 0.0, np.inf, []
    for grad, loss in zip(grads, losses, strict=True):
        if stored * grad > 0:
            size = min(size * eta_plus, cap)
        elif stored * grad < 0:
            size = max(size * eta_minus, floor)
        if stored * grad < 0 and name != "rprop_minus":
            reverts = name == "rprop_plus" or (name == "irprop_plus" and loss > last_loss)
            update, stored = (-update if reverts else 0.0), 0.0
        else:
            update, stored = -np.sign(grad) * size, grad
        last_loss = loss
        updates.append(update)
    return updates


def random_grads(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(-2, 3, (150, 12)) + np.arange(12) // 4, rng.integers(0, 3, 150) * 1.0


@variants
@pytest.mark.parametrize("settings", [(0.1, 0.5, 1.2, 1e-6, 50), (0.3, 0.7, 1.5, 0.05, 1.0)])
def test_equals_the_papers_equations(name, settings, x64):
    grads, losses = random_grads(0)
    updates, _ = feed(VARIANTS[name](*settings), grads, losses, jnp.float64)
    np.testing.assert_array_equal(
        updates.T, [reference(name, g, losses, *settings) for g in grads.T]
    )


def test_irprop_minus_equals_torch(x64):
    import torch  # slow to import

    grads, _ = random_grads(1)
    weights = torch.zeros(12, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Rprop([weights], lr=0.1)
    for grad, expected in zip(
        grads, feed(rp.irprop_minus(), grads, dtype=float)[0].cumsum(0), strict=True
    ):
        weights.grad = torch.tensor(grad, dtype=torch.float64)
        optimizer.step()
        assert_allclose(weights.detach(), expected, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "losses", "expected"),
    [
        ("rprop_plus", None, [-0.1, -0.12, 0.12, 0.06, 0.072]),
        ("irprop_plus", [5, 4, 4.5, 3, 2], [-0.1, -0.12, 0.12, 0.06, 0.072]),
        ("rprop_minus", None, [-0.1, -0.12, 0.06, 0.072, 0.0864]),
        ("irprop_minus", None, [-0.1, -0.12, 0, 0.06, 0.072]),
        ("irprop_plus", [5, 4, 3, 2, 1], [-0.1, -0.12, 0, 0.06, 0.072]),
        ("irprop_plus", [5, 4, 4, 2, 1], [-0.1, -0.12, 0, 0.06, 0.072]),
    ],
)
def test_a_sign_change(name, losses, expected):
    assert_allclose(feed(VARIANTS[name](), [1, 1, -1, -1, -1], losses)[0], expected, rtol=1e-6)


@variants
def test_zero_tiny_and_huge_gradients(name):
    optimizer = VARIANTS[name]()
    assert_allclose(feed(optimizer, [1, 0, 1])[0], [-0.1, 0, -0.1])
    for grad, dtype in [(1e-25, jnp.float32), (1e-4, jnp.float16), (1e30, jnp.float32)]:
        assert_allclose(feed(optimizer, [grad] * 3, dtype=dtype)[0], [-0.1, -0.12, -0.144], 1e-3)


@variants
def test_no_step_exceeds_the_cap(name):
    assert_allclose(
        feed(VARIANTS[name](max_step_size=1e-3), [1, 1, 0, 1])[0], [-1e-3, -1e-3, 0, -1e-3]
    )
    scheduled = optax.inject_hyperparams(VARIANTS[name])(max_step_size=lambda t: 0.1 ** (t + 1))
    assert_allclose(feed(scheduled, [1, 0, 1])[0], [-0.1, 0, -1e-3], rtol=1e-5)


@variants
def test_each_entry_has_its_own_sizes(name):
    optimizer = VARIANTS[name](
        {"a": 1e-4, "b": jnp.array([1.0, 2.0])},
        min_step_size={"a": 9e-5, "b": jnp.array([0.8, 0.1])},
        max_step_size={"a": 1.1e-4, "b": jnp.array([5.0, 2.1])},
    )
    ones = {"a": jnp.ones(()), "b": jnp.ones(2)}
    state = optimizer.init(ones)
    for sign, expected in [(1, [1e-4, 1, 2]), (1, [1.1e-4, 1.2, 2.1]), (-1, [9e-5, 0.8, 1.05])]:
        _, state = optimizer.update(optax.tree.scale(sign, ones), state, value=0.0)
        assert_allclose(np.hstack(jax.tree.leaves(state.step_sizes)), expected, rtol=1e-6)


@pytest.mark.parametrize("name", [*VARIANTS, "rotated_rprop"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("inject", [False, True])
def test_half_precision_keeps_step_sizes_positive(name, dtype, inject):
    factory = optax.inject_hyperparams(RPROPS[name]) if inject else RPROPS[name]
    optimizer = factory(min_step_size=1e-10) if name in VARIANTS else factory()
    _, state = feed(optimizer, [1, -1] * 100, dtype=dtype)
    first = optimizer.init(jnp.zeros((), dtype))
    if inject:
        state, first = state.inner_state, first.inner_state
    assert np.hstack(jax.tree.leaves(state.step_sizes)) > 0
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, first)


@rprops
def test_complex_parameters(name):
    end = fit(RPROPS[name](), lambda z: jnp.abs(z - (1 + 2j)) ** 2, jnp.array(0.3 + 5j), 150)
    assert_allclose(end, 1 + 2j, atol=1e-4)


@pytest.mark.parametrize(("dtype", "rise"), [(jnp.float32, 1e-12), (jnp.float16, 1e-6)])
def test_a_small_rise_is_not_rounded_away(dtype, rise):
    with jax.enable_x64(dtype == jnp.float32):
        optimizer = rp.irprop_plus()

        def body(state, pair):
            return optimizer.update(pair[0], state, value=pair[1])[::-1]

        inputs = jnp.array([1, -1], dtype), jnp.array([1, 1 + rise])
        _, updates = jax.lax.scan(body, optimizer.init(jnp.zeros((), dtype)), inputs)
    assert_allclose(updates, [-0.1, 0.1], rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eta_plus": 0.9}, "eta_plus.*above 1"),
        ({"eta_minus": 1.5}, "eta_minus.*between 0 and 1"),
        ({"initial_step_size": -1}, "initial_step_size.*above 0"),
        ({"initial_step_size": np.nan}, "initial_step_size"),
        ({"initial_step_size": None}, "initial_step_size"),
        ({"min_step_size": 2, "max_step_size": {"w": 1}}, "min_step_size.*max_step_size"),
        ({"initial_step_size": optax.constant_schedule(1)}, "initial_step_size.*inject_hyper"),
        ({"initial_step_size": {"other": 1}}, "initial_step_size.*structure"),
        ({"initial_step_size": np.ones(3)}, "initial_step_size.*shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rp.irprop_plus(**arguments).init({"w": jnp.ones(2)})


def test_bad_calls():
    optimizer, x = rp.irprop_plus(), jnp.ones(2)
    with pytest.raises(TypeError, match=r"\['count'\].*float"):
        optimizer.init({"count": jnp.arange(2)})
    with pytest.raises(ValueError, match=r"value.*scalar"):
        optimizer.update(x, optimizer.init(x), value=x)
    with pytest.raises(TypeError, match="value=loss"):
        optimizer.update(x, optimizer.init(x))


@rprops
def test_recovers_from_leaving_the_domain(name):
    optimizer = RPROPS[name]()
    assert_allclose(fit(optimizer, lambda x: x - jnp.log(x), jnp.array(10.0), 150), 1, atol=2e-3)
    end = fit(optimizer, lambda s: jnp.sum((jnp.sqrt(s) - 0.05) ** 2), jnp.array([1.0, 2.0]), 200)
    assert_allclose(end, 0.0025, rtol=2e-3)


@variants
def test_a_retreat_undoes_the_step_and_shrinks_it(name):
    optimizer, expected = VARIANTS[name](), [-0.1, -0.12, 0.12, -0.06]
    assert_allclose(feed(optimizer, [1, 1, np.nan, 1])[0], expected, rtol=1e-6)
    assert_allclose(feed(optimizer, [1, 1, 1, 1], [3, 2, np.inf, 2])[0], expected, rtol=1e-6)
    assert_allclose(feed(optimizer, [1, 1], [np.inf, np.inf])[0], expected[:2], rtol=1e-6)


@rprops
def test_a_nan_that_cannot_be_taken_back_shows(name):
    optimizer = RPROPS[name]()
    assert np.isnan(feed(optimizer, [[np.nan, 1]])[0][0]).tolist() == [True, False]
    updates, _ = feed(optimizer, [1, np.nan, np.nan])
    assert_allclose(updates, [updates[0], -updates[0], np.nan])
    assert updates[0] < 0


@variants
def test_updates_in_place_with_a_small_state(name):
    optimizer, x = VARIANTS[name](), jnp.ones(100_000)

    def step(params, state, grads, value):
        updates, state = optimizer.update(grads, state, value=value)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(x)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(x, state, x, 1.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size / 10
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) // x.size == (
        9 if "plus" in name else 5
    )
