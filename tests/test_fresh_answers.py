"""An answer follows the input of its own call, and needs no new program for new numbers."""

import functools
import gc
import types
import weakref

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_rprop as rp
from optax_rprop._tracing import traced
from tests import helpers
from tests.helpers import DRIVERS, rosenbrock

pytestmark = pytest.mark.integration
FLOAT = jax.ShapeDtypeStruct((), jnp.float32)


class Model:
    """Holds the penalty in several ways. Every loss below is (w - 1)^2 + lam w^2."""

    def __init__(self):
        self.table, self.array = {}, np.zeros(3)

    def set(self, lam):
        self.lam = self.table["lam"] = self.array[:] = helpers.SETTINGS.lam = lam
        self.on_device = jnp.asarray(np.full(3, lam, np.float32))

    def loss(self, w):
        return (w - 1) ** 2 + self.lam * w**2

    __call__ = loss


def penalised(penalty):
    return lambda w: (w - 1) ** 2 + penalty(w)


def in_a_rule(model):
    """Only the derivative knows the penalty."""
    penalty = jax.custom_jvp(lambda w: 0 * w)
    penalty.defjvp(lambda x, dx: (0 * x[0], 2 * model.lam * x[0] * dx[0]))
    return penalised(penalty)


def with_gradient(value_and_slope):
    penalty = jax.custom_vjp(lambda w: value_and_slope(w)[0])
    penalty.defvjp(value_and_slope, lambda slope, weight: (slope * weight,))
    return penalised(penalty)


def on_the_host(model):
    def value_and_slope(w):
        lam = np.float32(model.lam)  # a new callback for each penalty, and all print alike
        return jax.pure_callback(lambda w: (lam * np.square(w), 2 * lam * w), (FLOAT, FLOAT), w)

    return with_gradient(value_and_slope)


def in_a_while_loop(model):
    def value_and_slope(w):
        slope = jax.lax.while_loop(
            lambda it: it[0] < 2, lambda it: (it[0] + 1, it[1] + model.lam * w), (0, 0 * w)
        )[1]
        return slope * w / 2, slope

    return with_gradient(value_and_slope)


def scanned(model, w):
    return jax.lax.scan(lambda total, x: (total + model.lam * x * w**2, x), 0 * w, jnp.ones(2) / 2)


LOSSES = {
    "method": lambda m: m.loss,
    "object": lambda m: m,
    "partial": lambda m: functools.partial(Model.loss, m),
    "dict": lambda m: penalised(lambda w: m.table["lam"] * w**2),
    "NumPy array": lambda m: penalised(lambda w: jnp.mean(m.array * w**2)),
    "JAX array": lambda m: penalised(lambda w: jnp.mean(m.on_device * w**2)),
    "other module": lambda m: penalised(helpers.penalty),
    "derivative rule": in_a_rule,
    "host callback": on_the_host,
    "jit": lambda m: penalised(lambda w: jax.jit(lambda w: jnp.mean(m.array * w**2))(w)),
    "checkpoint": lambda m: penalised(lambda w: jax.checkpoint(lambda w: m.lam * w**2)(w)),
    "scan": lambda m: penalised(lambda w: scanned(m, w)[0]),
    "cond": lambda m: penalised(lambda w: jax.lax.cond(w < 9, lambda: m.lam * w**2, lambda: w)),
    "while": in_a_while_loop,
}


@pytest.mark.parametrize(
    ("name", "driver"),
    [
        *((name, "minimize") for name in LOSSES),
        ("method", "multistart"),
        ("host callback", "multistart"),
    ],
)
def test_a_changed_penalty_is_seen_without_compiling(name, driver, compilations):
    model = Model()
    loss = LOSSES[name](model)
    gc.disable()  # JAX remembers its copy of a NumPy array until the last trace of it is freed
    try:
        for lam, expected in [(0, 1), (1, 0.5), (9, 0.1)]:
            model.set(lam)
            compilations.clear()
            result = DRIVERS[driver](loss, 0.7, rp.irprop_minus(), max_steps=90, stop_early=False)
            assert_allclose(result.state.params, expected, atol=1e-4)
    finally:
        gc.enable()
    assert not compilations


def test_the_count_of_compilations_sees_one(compilations):
    rp.minimize(lambda w: jnp.sum(w**6), np.ones(17), rp.irprop_minus(), max_steps=1)
    assert compilations


def test_a_changed_validation_loss_and_schedule_are_seen(compilations):
    settings = types.SimpleNamespace()
    optimizer = optax.sgd(lambda count: settings.rate + 0.0 * count)

    def validation_loss(x):
        return (x - settings.goal) ** 2

    for settings.rate, settings.goal in [(1.0, 3.0), (0.5, 1.5), (2.0, 8.0)]:
        compilations.clear()
        result = rp.minimize(lambda x: -x, 0.0, optimizer, validation_loss=validation_loss)
        assert result.params == settings.goal
        assert np.asarray(result.history)[1] == -settings.rate
    assert not compilations


def test_new_data_limits_and_seeds_do_not_compile(compilations):
    def loss(x, goal, weight, seed):
        return weight * jnp.sum((x - goal) ** 2.0) + jax.random.uniform(jax.random.key(seed))

    goal = np.ones(2)
    for goal[:], upper, steps in [(1, 5.0, 500), (7, 6.0, 900)]:
        compilations.clear()
        options = {"args": (goal, upper, steps), "bounds": (0, upper), "max_steps": steps}
        result = rp.minimize(loss, np.zeros(2), rp.irprop_plus(steps / 1e4), **options)
    assert not compilations
    assert_array_equal(result.params, 6)
    assert_allclose(result.loss, loss(6.0, goal, upper, steps), rtol=1e-6)


def test_an_argument_edited_in_place_is_seen_while_jax_holds_a_copy():
    goal = np.ones(2)
    holder = jax.jit(lambda x: x * goal)
    holder(1.0)
    goal[:] = 5
    result = rp.minimize(lambda x, y: jnp.sum((x - y) ** 2), np.zeros(2), args=(goal,))
    assert_allclose(result.params, 5, rtol=1e-5)


def test_a_constant_that_stays_in_the_program_is_compared():
    def fit(lam):
        def loss(w):
            solution = jax.scipy.sparse.linalg.cg(lambda v: (1 + lam) * v, jnp.ones(1))[0]
            return (w - solution[0]) ** 2

        return rp.minimize(loss, 0.7, rp.irprop_minus(), max_steps=90, stop_early=False).params

    assert_allclose([fit(1.0), fit(9.0)], [0.5, 0.1], atol=1e-4)


@pytest.mark.parametrize("through", ["closure", "args", "callback", "Flax"])
def test_a_fit_keeps_no_data_alive_and_compiles_once(through, compilations):
    def fit(goal):
        data = np.full((1000, 1), goal, np.float32)

        def loss(w, given=None):
            if through == "callback":
                return (w - jax.pure_callback(lambda: data.mean(), FLOAT)) ** 2
            if through == "Flax":
                weights = {"params": {"kernel": jnp.ones((1, 1)), "bias": -w[None]}}
                return jnp.mean(nn.Dense(1).apply(weights, data) ** 2)
            return jnp.mean((w - (data if given is None else given)) ** 2)

        result = rp.minimize(loss, 0.5, args=(data,) if through == "args" else ())
        assert_allclose(np.asarray(result.params), goal, rtol=1e-4)
        return result, weakref.ref(data)

    fit(1.0)
    compilations.clear()
    kept = [fit(goal) for goal in (2.0, 3.0)]
    gc.collect()
    assert not compilations
    assert [data() for _, data in kept] == [None, None]
    assert not [array for array in jax.live_arrays() if array.shape == (1000, 1)]


def test_the_cache_lets_old_programs_go(monkeypatch):
    monkeypatch.setattr(traced, "_compiled", functools.lru_cache(2)(traced._compiled.__wrapped__))

    def executables_after(power):
        rp.minimize(lambda x: x**power, 1.0, rp.irprop_minus(), max_steps=1)
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert executables_after(2) >= executables_after(3) >= executables_after(4)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("max_steps", [5, 500], ids=["unfinished", "finished"])
def test_a_state_follows_new_data_and_wider_bounds(driver, max_steps):
    def fit(goal, upper, **options):
        def loss(w, y):
            return jnp.sum((w - y) ** 2)

        return DRIVERS[driver](loss, np.zeros(2), args=(goal,), bounds=(-9, upper), **options)

    first = fit(1.0, 9, max_steps=max_steps)
    second = fit(5.0, 9, state=first.state)
    assert_allclose(second.params, 5, rtol=1e-5)
    assert np.all(second.converged & (second.steps > first.steps))
    held = fit(5.0, 0.01, max_steps=max_steps)
    assert_allclose(fit(5.0, 9, state=held.state).params, 5, rtol=1e-5)


def test_a_state_follows_a_change_that_leaves_its_loss_as_it_was():
    def loss(w, pull):
        return w**2 - pull * w

    first = rp.minimize(loss, 0.0, args=(0.0,))
    assert_allclose(rp.minimize(loss, 0.0, args=(4.0,), state=first.state).params, 2, rtol=1e-5)


def test_a_state_leaves_an_optimum_at_zero():
    def loss(w, y):
        return jnp.sum(np.array([1, 3, 7]) * (w - y) ** 2)

    first = rp.minimize(loss, np.ones(3), args=(0.0,), max_steps=9).state
    remains = jnp.array([-3e-23, 2e-24, 0])
    state = first._replace(best=first.best._replace(params=remains))
    assert_allclose(rp.minimize(loss, np.ones(3), args=(5.0,), state=state).params, 5, rtol=1e-5)


def test_a_state_follows_a_repaired_loss():
    failed = rp.minimize(lambda w, y: (w - y) ** 2, 0.5, args=(np.nan,))
    repaired = rp.minimize(lambda w, y: (w - y) ** 2, 0.5, args=(2.0,), state=failed.state)
    assert (str(failed.status), str(repaired.status)) == ("not_finite", "converged")


@pytest.mark.parametrize("optimizer", [None, rp.irprop_plus(), optax.lbfgs()])
def test_a_finished_state_stays_as_it_is(optimizer):
    first = rp.minimize(rosenbrock, np.array([-1.2, 1.0]), optimizer)
    again = rp.minimize(rosenbrock, np.array([-1.2, 1.0]), optimizer, state=first.state)
    chex.assert_trees_all_equal(again.state, first.state)


@pytest.mark.all_devices
@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.set_mesh(jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu"))),
        lambda: jax.default_device(jax.devices("cpu")[1]),
        jax.disable_jit,
    ],
    ids=["rbg", "threefry", "mesh", "device", "disable_jit"],
)
def test_the_callers_settings_hold_in_every_worker(setting):
    def loss(x):
        return (x - jax.random.normal(jax.random.key(0), (3,))[1]) ** 2

    limits = {"max_steps": 60, "stop_early": False}
    with setting():
        result = rp.multistart(loss, np.arange(6.0), rp.irprop_minus(), chunk_size=2, **limits)
        assert_allclose(result.params, jax.random.normal(jax.random.key(0), (3,))[1], atol=1e-4)
