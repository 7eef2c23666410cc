"""What users really bring: solvers, simulators, models, and other libraries' optimisers."""

import dataclasses

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import optax_rprop as rp
from tests.helpers import DRIVERS, rosenbrock

pytestmark = pytest.mark.integration
TIMES = np.linspace(0, 3, 8, dtype=np.float32)


def by_odeint(k):
    return odeint(lambda y, t, k: -k * y, 1.0, TIMES, k)


def by_diffrax(k):
    term, saveat = diffrax.ODETerm(lambda t, y, k: -k * y), diffrax.SaveAt(ts=TIMES)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 3, 0.1, 1.0, k, saveat=saveat).ys


def with_its_derivative(simulate):
    solution = jax.custom_vjp(simulate)
    solution.defvjp(lambda k: (simulate(k),) * 2, lambda y, weights: (-(TIMES * y) @ weights,))
    return solution


def looped(k):
    def halve(carry):
        return carry[0] + 1, carry[1] * jnp.exp(-k * TIMES / 2)

    return jax.lax.while_loop(lambda carry: carry[0] < 2, halve, (0, jnp.ones(8)))[1]


def in_numpy(k):
    return jax.pure_callback(lambda k: np.exp(-np.asarray(k) * TIMES), jax.typeof(TIMES), k)


SOLVERS = {
    "odeint": by_odeint,
    "diffrax": by_diffrax,
    "while_loop": with_its_derivative(looped),
    "pure_callback": with_its_derivative(in_numpy),
}


@pytest.mark.parametrize(
    ("solver", "driver"),
    [  # a recipe in the manual has diffrax with `multistart`
        *((solver, "minimize") for solver in SOLVERS),
        *((solver, "multistart") for solver in ("odeint", "pure_callback")),
        *((solver, "jit") for solver in ("while_loop", "pure_callback")),
    ],
)
def test_a_rate_is_fitted_through_a_solver(solver, driver):
    def loss(k):
        return jnp.sum((SOLVERS[solver](k) - np.exp(-0.7 * TIMES) - 0.01 * (TIMES == 0)) ** 2)

    if driver == "jit":
        result = jax.jit(lambda k: rp.multistart(loss, k, chunk_size=2))(np.array([0.3, 1.2]))
    else:
        result = DRIVERS[driver](loss, 0.3)
    assert_allclose(result.params, 0.7, rtol=1e-3)
    assert np.all(result.converged)


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()])
def test_a_loss_that_only_forward_mode_differentiates(optimizer):
    def loss(p):
        return jnp.sum((p["size"] * looped(p["k"]) - 2 * np.exp(-0.7 * TIMES)) ** 2), p["k"]

    result = rp.minimize(loss, {"k": 0.3, "size": 1}, optimizer, has_aux=True)
    assert_allclose([result.aux, result.params["size"]], [0.7, 2], rtol=1e-4)
    assert result.converged


@pytest.mark.parametrize("driver", DRIVERS)
def test_arguments_of_any_kind(driver):
    def loss(w, name, size, function, large, labels, settings):
        assert (name, large, labels[0]) == ("decay", 3 * 10**9, "a")
        return jnp.sum(function(w - jnp.ones(size) * (large / 10**9) * settings.factor))

    settings = dataclasses.make_dataclass("Settings", ["factor"])(2)
    args = "decay", 4, jnp.square, 3 * 10**9, np.array(["a", "b"]), settings
    assert_allclose(DRIVERS[driver](loss, 17, args=args).params, 6, rtol=1e-5)


class Scaled(eqx.Module):
    network: eqx.nn.MLP
    gain: float = 2.0
    repeats: int = 1

    def __call__(self, x):
        return self.gain * sum(jax.vmap(self.network)(x) for _ in range(self.repeats))


def scaled(key):
    return Scaled(eqx.nn.MLP(1, 1, 4, 1, jnp.tanh, key=key))


X = np.linspace(-1, 1, 20)[:, None]


def test_an_equinox_model_as_parameters():
    def loss(model):
        return jnp.mean((model(X) - X**2) ** 2)

    keys = jax.random.split(jax.random.key(0), 3)
    one = jax.jit(lambda key: rp.minimize(loss, scaled(key), max_steps=200))(keys[0])
    many = rp.multistart(loss, eqx.filter_vmap(scaled)(keys), max_steps=200)
    for result in (one, many.best()):
        assert (result.params.gain, result.params.repeats) == (2.0, 1)
        assert loss(result.params) < 1e-4


def test_an_equinox_model_as_an_argument_and_as_the_loss():
    class Miss(eqx.Module):
        model: Scaled

        def __call__(self, x):
            return jnp.sum((self.model(x) - self.model(np.full((1, 1), 0.3))) ** 2)

    miss, start = Miss(scaled(jax.random.key(1))), np.full((1, 1), 0.2)
    assert_allclose(rp.minimize(miss, start).params, 0.3, atol=1e-3)
    assert_allclose(rp.minimize(lambda x, f: f(x), start, args=(miss,)).params, 0.3, atol=1e-3)


def test_nnx_statistics_are_not_fitted():
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.std = nnx.Param(1.0), nnx.BatchStat(2.0)

    def loss(model):
        return (model.w / model.std - 3) ** 2

    model = Model()
    with pytest.raises(TypeError, match="std is a BatchStat") as refusal:
        rp.minimize(loss, model)
    recipe = "\n".join(line.strip() for line in str(refusal.value).splitlines()[1:])
    exec(recipe, {"nnx": nnx, "minimize": rp.minimize, "loss": loss, "model": model})
    assert_allclose([model.w.get_value(), model.std.get_value()], [6, 2], rtol=1e-5)


@pytest.mark.parametrize("chunk_size", [1, 2, 5])
def test_keys_in_aux_data_and_the_optimisers_state(chunk_size):
    def loss(x, key):
        return (x - jax.random.uniform(key)) ** 2, jax.random.fold_in(key, 1)

    keys = jax.random.split(jax.random.key(0), 5)
    optimizer = optax.chain(optax.add_noise(1e-12, 0.5, key=jax.random.key(1)), rp.irprop_minus())
    options = {"each": (keys,), "has_aux": True, "chunk_size": chunk_size, "max_steps": 40}
    first = rp.multistart(loss, np.ones(5), optimizer, callback=lambda _: False, **options)
    result = rp.multistart(loss, np.ones(5), optimizer, state=first.state, **options)
    assert_allclose(result.params, jax.vmap(jax.random.uniform)(keys), atol=1e-4)
    assert result[3].aux == jax.random.fold_in(keys[3], 1)


@pytest.mark.parametrize("driver", DRIVERS)
def test_debugging_aids_find_no_fault_in_a_sound_loss(driver):
    with jax.debug_nans(True), jax.numpy_dtype_promotion("strict"):
        start = np.array([[-1.2, 1.0], [0.5, 0.5]])
        result = (
            rp.multistart(rosenbrock, start)
            if driver == "multistart"
            else rp.minimize(rosenbrock, start[0])
        )
        assert_allclose(result.best().params, 1, atol=1e-3)


@pytest.mark.parametrize("chunk_size", [None, 32])
def test_a_validation_loss_that_calls_lapack_finishes(chunk_size):
    def validation_loss(w):
        matrix = jnp.eye(64) + jnp.outer(w, w)
        return jnp.linalg.cholesky(matrix).trace() + jnp.linalg.eigvalsh(2 * matrix).sum()

    starts = np.random.default_rng(0).normal(size=(64, 64))
    options = {"validation_loss": validation_loss, "max_steps": 12, "chunk_size": chunk_size}
    result = rp.multistart(lambda w: jnp.sum(w**2), starts, **options)
    assert np.all(result.loss < np.sum(starts**2, axis=1) / 4)


def test_a_complex_loss_with_a_backtracking_search():
    optimizer = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20))
    result = rp.minimize(lambda z: jnp.abs(z - 1j) ** 2, 2 + 3j, optimizer)
    assert_allclose(result.params, 1j, atol=1e-4)


def test_a_search_in_half_precision_does_not_round_the_loss():
    def loss(w):
        return jnp.sum((w.astype(jnp.float32) - 1) ** 2) + 1000.3

    result = rp.minimize(loss, jnp.full(2, 9, jnp.bfloat16), optax.lbfgs(), max_steps=20)
    assert result.loss == loss(result.params)
    assert_allclose(result.loss, 1000.3, atol=0.01)


def test_schedule_free_answers_with_its_evaluation_point():
    def loss(w):
        return jnp.sum((w - 1) ** 2)

    optimizer, params = optax.contrib.schedule_free_sgd(0.01), jnp.zeros(2)
    result, state = rp.minimize(loss, params, optimizer, max_steps=10), optimizer.init(params)
    for _ in range(9):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
    expected = optax.contrib.schedule_free_eval_params(state, params)
    assert_allclose(result.params, expected, rtol=1e-5)
    assert_allclose(result.loss, loss(expected), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("sam", optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1))),
        ("sam", optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True)),
        ("lookahead", optax.lookahead(optax.sgd(0.1), 5, 0.5)),
        ("sophia", optax.chain(optax.clip(1), optax.contrib.sophia(0.1))),
    ],
)
def test_an_optimiser_that_cannot_be_driven_is_refused_by_name(name, optimizer):
    with pytest.raises(ValueError, match=f"`{name}`.*your own loop"):
        rp.minimize(rosenbrock, np.zeros(2), optimizer)
