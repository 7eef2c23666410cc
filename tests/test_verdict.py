"""When a run stops, and what it says of its point."""

import json
import pickle
import re
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import optax_rprop as rp
from tests.helpers import rosenbrock

START = np.array([-1.2, 1.0], np.float32)
RNG = np.random.default_rng(0)
T = np.linspace(0, 10, 40)
LABELS = np.arange(90) % 3
POINTS = RNG.normal(size=(90, 2)) + np.eye(3, 2)[LABELS]


def softmax_regression(w):
    logits = POINTS @ w[:4].reshape(2, 2) @ np.eye(2, 3) + w[4:7]  # one direction is flat
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def peak(w):
    return jnp.mean((w[0] * jnp.exp(-((T - w[1]) ** 2)) + w[2] - 3 * np.exp(-((T - 5) ** 2))) ** 2)


# Each has eight parameters, mostly unused, so that one program serves them all.
MINIMA = {
    "flat direction": (softmax_regression, [0], None),
    "flat curve": (lambda w: jnp.sum((w[0] * w[1] * T - 6 * T + np.cos(T)) ** 2), [1, 2], None),
    "unused": (lambda w: (w[0] - 3) ** 2, [1, 7], [3, 7]),
    "frozen": (lambda w: (w[0] - jax.lax.stop_gradient(w[1])) ** 2 + 1, [1, 7], [7, 7]),
    "times zero": (lambda w: jnp.sum((w[0] + w[1] * (0 * T) - T) ** 2), [1, 7], [5, 7]),
    "at the start": (lambda w: (w[0] - 1) ** 2 + 2, [1], [1]),
    "at zero": (lambda w: w[0] ** 2 + (w[0] + w[1]) ** 2, [-1.2, 1], [0, 0]),
    "quartic": (lambda w: (w[0] - 1) ** 4 + 1, [3], None),
    "Huber": (lambda w: optax.huber_loss(w[0] + w[1] * T, T**2 / 3).sum(), [0], None),
    "past an inflection": (lambda w: w[0] ** 4 / 4 + w[0] ** 3 / 3, [1], [-1]),
    "from an inflection": (lambda w: w[0] ** 4 / 4 + w[0] ** 3 / 3, [0], [-1]),
    "from a saddle": (lambda w: (w[0] * w[1] - 1) ** 2, [0, 0], None),
    "from a soft saddle": (lambda w: (w[0] - 300) ** 2 + (w[1] ** 2 - 1) ** 2, [1, 0], None),
}
OTHERS = {
    "cube": (lambda w: w[0] ** 3, [1], "no minimum"),
    "slope": (lambda w: w[0], [1], "no minimum"),
    "hyperbola": (lambda w: 1 + 1 / w[0], [1], "no minimum"),
    "exponential": (lambda w: 1 + jnp.exp(-w[0]), [1], "no minimum"),
    "separable": (lambda w: jnp.mean(jax.nn.softplus(-w[0] * (T + 1))), [0], "no minimum"),
    "plateau": (lambda w: 2 - jnp.exp(-(w[0] ** 2)), [50], "never left its start.*flat"),
    "partial plateau": (peak, [1, 30, 0.5], "flat"),
    "rounded": (lambda w: (jnp.round(w[0]) - 3) ** 2, [1], "never left its start"),
    "bad start": (lambda w: jnp.log(w[0]), [-1], "not finite at the start"),
}
CASES = {**MINIMA, **OTHERS}


def run(name):
    def loss(w, case):
        return jax.lax.switch(case, [it[0] for it in CASES.values()], w)

    start = np.zeros(8, np.float32)
    start[: len(CASES[name][1])] = CASES[name][1]
    return rp.minimize(loss, start, args=(np.int32(list(CASES).index(name)),)), start


@pytest.mark.parametrize("name", MINIMA)
def test_an_ordinary_minimum_is_converged(name):
    (loss, _, expected), (result, _) = MINIMA[name], run(name)
    assert result.status == "converged", result.message
    assert "no effect" in result.message
    if expected is not None:
        assert_allclose(result.params[: len(expected)], expected, atol=1e-4)
    nearby = result.params + 1e-2 * np.random.default_rng(0).normal(size=(200, 8))
    assert (
        name == "frozen" or jax.jit(jax.vmap(loss))(nearby).min() > result.loss * (1 - 1e-4) - 1e-5
    )


@pytest.mark.parametrize("name", OTHERS)
def test_no_minimum_is_never_converged_and_the_message_says_why(name):
    result, _ = run(name)
    assert not result.converged
    assert re.search(OTHERS[name][2], result.message)


def test_crossed_bounds_under_jit_and_a_batch_of_messages():
    def fit(lower):
        return rp.minimize(lambda x: (x - 3) ** 2, 0.0, rp.irprop_minus(), bounds=(lower, 2))

    result = jax.jit(jax.vmap(fit))(np.array([0.0, 5.0, 1.0]))
    assert result.status.tolist() == ["converged", "stalled", "converged"]
    assert result.message.splitlines() == [
        "2 of 3: The run reached a local minimum.",
        "1 of 3: A lower bound is above its upper bound: correct `bounds`.",
    ]
    status = result[0].status
    assert (
        json.dumps({"status": status, str(status): 1}) == '{"status": "converged", "converged": 1}'
    )
    assert pickle.loads(pickle.dumps(status)) == jax.jit(lambda it: it)(status) == "converged"


@pytest.mark.parametrize(
    ("optimizer", "expected", "converged"),
    [
        (optax.selective_transform(rp.irprop_plus(), freeze_mask=(False, True)), (-1, 1), True),
        (rp.with_bounds(rp.irprop_plus(), 0, 9), (0, 0), True),
        (optax.chain(rp.irprop_minus(), optax.keep_params_nonnegative()), (0, 0), False),
        (optax.set_to_zero(), (1, 1), False),
    ],
    ids=["frozen", "bounded", "projected", "idle"],
)
def test_the_optimisers_own_limits_are_kept(optimizer, expected, converged):
    result = rp.minimize(lambda w: (w[0] + 1) ** 2 + (w[1] + 1) ** 2, (1.0, 1.0), optimizer)
    assert_allclose(result.params, expected, atol=1e-3)
    assert result.converged == converged


def decay(p, y):
    return jnp.sum((p[0] * jnp.exp(-p[1] * T) + p[2] - y) ** 2)


def test_random_fits_stop_promptly_at_scipys_answer():
    rng = np.random.default_rng(0)
    truth = rng.uniform([1, 0.2, -1], [10, 2, 1], (40, 3))
    data = truth[:, :1] * np.exp(-truth[:, 1:2] * T) + truth[:, 2:] + rng.normal(0, 0.05, (40, 40))
    starts, ratios = truth * rng.uniform(0.3, 3, truth.shape), []
    for start, y, guess in zip(starts, data, truth, strict=True):
        result = rp.minimize(decay, start, args=(y,))
        exact = scipy.optimize.least_squares(
            lambda p, y=y: p[0] * np.exp(-p[1] * T) + p[2] - y, guess, xtol=1e-14, ftol=1e-14
        )
        assert result.converged
        assert_allclose(result.params, exact.x, rtol=3e-4, atol=3e-4)  # √eps
        answer = np.argmax(result.history < result.loss * (1 + 2e-5))
        ratios.append(result.loss_evaluations / result.evaluation_history[answer])
    assert np.median(ratios) < 1.7


def test_a_probe_that_is_lower_by_rounding_does_not_displace_newtons_point():
    precise = []
    for seed in range(40):
        x = np.random.default_rng(seed).normal(5, 16, 6).astype(np.float32)
        result = rp.minimize(lambda w, x: jnp.mean((w - x) ** 2), 0.0, rp.irprop_minus(), args=(x,))
        precise.append(abs(result.params - x.mean()) < 5e-5)
    assert np.mean(precise) > 0.7  # elsewhere, rounding favoured an earlier step


def test_a_stall_among_many_kinks_is_not_converged():
    """iRprop+ never gets within the tolerance of the least absolute deviations here."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 20)) * np.geomspace(0.1, 10, 20)
    data = rng.normal(size=(20, 20)) @ x.T + rng.standard_t(2, (20, 200))
    result = rp.multistart(
        lambda w, y: jnp.sum(jnp.abs(x @ w - y)), np.ones((20, 20)), rp.irprop_plus(), each=(data,)
    )
    duals = [scipy.optimize.linprog(-y, A_eq=x.T, b_eq=np.zeros(20), bounds=(-1, 1)) for y in data]
    assert np.all(result.loss > -1.000024 * np.array([dual.fun for dual in duals]))
    assert np.sum(result.converged) <= 1  # the test is made from a few probes


def test_a_step_on_which_all_signs_change_starts_no_test():
    def valley(w):
        return 1e4 * (w[0] - w[1]) ** 2 + (w[0] + w[1] - 9) ** 2

    result = rp.minimize(valley, np.array([0.07, 0], np.float32), rp.irprop_minus(), max_steps=30)
    assert np.any(np.diff(result.history) == 0)
    assert result.loss_evaluations == result.steps == 30


def test_rtol_stops_sooner_and_a_tighter_one_goes_on():
    scales = np.geomspace(1, 1e3, 60)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(60, 60)))[0]

    def fit(**options):
        return rp.minimize(
            lambda w: 5 + jnp.sum(scales * jnp.log(jnp.cosh(rotation @ w))), np.ones(60), **options
        )

    whole = fit()
    for rtol in (0.1, 1e-2, 1e-3):
        early = fit(rtol=rtol)
        assert early.converged
        assert early.loss <= 5 * (1 + rtol)
        assert early.steps < whole.steps
    assert fit(rtol=1e-3, state=early.state).steps == early.steps
    assert_allclose(fit(state=early.state).loss, 5, rtol=2e-6)


@pytest.mark.parametrize("driver", [rp.minimize, rp.multistart])
def test_max_seconds_has_its_status_and_resumes_to_the_same_result(driver):
    def loss(w):
        jax.debug.callback(lambda: time.sleep(0.002))
        return rosenbrock(w)

    def fit(**options):
        start = START if driver is rp.minimize else np.stack([START, -START, 2 * START])
        return driver(loss, start, rp.irprop_minus(), max_steps=12, **options)

    result = fit(max_seconds=1e-9)
    assert np.all(result.status == "max_seconds")
    assert "state=result.state" in result.message
    for _ in range(36):
        if np.any(result.status == "max_seconds"):
            result = fit(max_seconds=1e-9, state=result.state)
    chex.assert_trees_all_equal(result.state, fit(max_seconds=100).state)
    assert_array_equal(result.steps, 12)
