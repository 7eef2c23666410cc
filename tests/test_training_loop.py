"""`rotated_rprop` in a user's loop: without `value=`, on a drifting loss, and within a chain."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_less

import optax_rprop as rp
from benchmarks.problems.networks import Ordinary

STEP_COUNT = 1000
PROGRESS = np.linspace(0, 1, STEP_COUNT, dtype=np.float32)
ONES, ZEROS = np.ones_like(PROGRESS), np.zeros_like(PROGRESS)

_rng = np.random.default_rng(0)
MATRICES = _rng.normal(size=(2, 12, 8)).astype(np.float32)
TARGETS = _rng.normal(size=(2, 12)).astype(np.float32)
FEATURES = (_rng.normal(size=(60, 8)) * np.geomspace(0.3, 5, 8)).astype(np.float32)
LABELS = np.sign(_rng.normal(size=60) + FEATURES[:, 3]).astype(np.float32)


def sum_residuals(penalty, params, weight, shift):
    first, second = jnp.sum(MATRICES * params, axis=-1) - TARGETS
    return jnp.sum(penalty(first - shift)) + weight * jnp.sum(penalty(second))


def compute_logistic_loss(params, weight, shift):
    margins = LABELS * (jnp.sum(FEATURES * params, axis=-1) + shift)
    return jnp.sum(jax.nn.softplus(-margins)) + weight * jnp.sum(params**2)


def compute_network_loss(params, weight, shift):
    hidden = jnp.tanh(FEATURES[:, :1] * params[:3] + params[3:6])
    output = hidden[:, 0] * params[6] + hidden[:, 1] * params[7] + hidden[:, 2]
    errors = output - jnp.sin(4 * FEATURES[:, 0] + shift) - 0.3 * LABELS
    return jnp.sum(errors**2) + 0.1 * weight * jnp.sum(params**2)


# Each with the largest ratio to iRprop+'s final loss. On smooth convex losses, runs differ only in
# their lag behind a moving minimum. On the others they end at different kinks or local minima.
LOSSES = {
    "least_squares": (functools.partial(sum_residuals, jnp.square), 1.1),
    "logistic": (compute_logistic_loss, 1.1),
    "absolute": (functools.partial(sum_residuals, jnp.abs), 3),
    "network": (compute_network_loss, 3),
}
# The `weight` and the `shift` at each step.
DRIFTS = {
    "none": (ONES, ZEROS),
    "rising_weight": (100 ** (2 * PROGRESS - 1), ZEROS),
    "falling_weight": (100 ** (1 - 2 * PROGRESS), ZEROS),
    "linear_ramp": (0.01 + 10 * PROGRESS, ZEROS),
    "moving_target": (ONES, 2 * PROGRESS),
    "oscillating_target": (ONES, np.sin(20 * PROGRESS) / 2),
}
# At each step: the factor on the update, its largest norm, and whether three entries are frozen.
MODIFICATIONS = {
    "none": (ONES, np.inf * ONES, ZEROS),
    "frozen": (ONES, np.inf * ONES, ONES),
    "released": (ONES, np.inf * ONES, ONES * (PROGRESS < 0.3)),
    "halved": (ONES / 2, np.inf * ONES, ZEROS),
    "scaled_down": (ONES / 100, np.inf * ONES, ZEROS),
    "decaying": (0.51 + 0.49 * np.cos(np.pi * PROGRESS), np.inf * ONES, ZEROS),
    "clipped": (ONES, 0.03 * ONES, ZEROS),
}


def run_training_loop(
    optimizer, loss, params, schedule, passes_value=True, modify=lambda updates, _: updates
):
    """Returns the final parameters and the losses. `loss` takes each row of `schedule` too."""

    def take_step(carry, row):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, row)
        extra_args = {"value": value} if passes_value else {}
        updates, state = optimizer.update(grads, state, params, **extra_args)
        return (optax.apply_updates(params, modify(updates, row)), state), value

    (params, _), losses = jax.lax.scan(take_step, (params, optimizer.init(params)), schedule)
    return params, losses


def modify_updates(updates, row):
    factor, max_norm, is_frozen = row[2:]
    updates *= factor * (1 - is_frozen * (np.arange(8) % 3 == 0))
    return updates * jnp.minimum(1, max_norm / jnp.linalg.norm(updates))


@pytest.mark.parametrize("passes_value", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_rotated_rprop_ends_near_irprop_plus_under_drift_and_modified_updates(name, passes_value):
    loss, max_ratio = LOSSES[name]
    cases = list(itertools.product(DRIFTS, MODIFICATIONS, range(3)))
    schedules = np.float32([np.transpose(DRIFTS[d] + MODIFICATIONS[m]) for d, m, _ in cases])
    starts = np.random.default_rng(1).normal(size=(len(cases), 8)).astype(np.float32)

    def compute_final_losses(optimizer, passes_value):
        def run_case(start, schedule):
            def scheduled_loss(params, row):
                return loss(params, row[0], row[1])

            return run_training_loop(
                optimizer, scheduled_loss, start, schedule, passes_value, modify_updates
            )

        return np.asarray(jax.jit(jax.vmap(run_case))(starts, schedules)[1])[:, -10:]

    ours = compute_final_losses(rp.rotated_rprop(), passes_value)
    ratios = np.median(ours / compute_final_losses(rp.irprop_plus(), True), axis=1)
    assert not {case: x for case, x in zip(cases, ratios, strict=True) if not x < max_ratio}


@pytest.mark.parametrize("drift", ["rising_weight", "linear_ramp", "moving_target"])
def test_rotated_rprop_reaches_minimum_of_last_annealed_loss(drift):
    weights, shifts = DRIFTS[drift]
    scales = np.sqrt([1, weights[-1]])[:, None]
    matrix, target = (
        MATRICES * scales[..., None],
        (TARGETS + np.array([[shifts[-1]], [0]])) * scales,
    )
    minimum = np.linalg.lstsq(matrix.reshape(-1, 8), target.ravel())[1][0]

    def loss(params, row):
        return sum_residuals(jnp.square, params, *row)

    losses = run_training_loop(rp.rotated_rprop(), loss, jnp.zeros(8), (weights, shifts))[1]
    assert_allclose(losses[-1], minimum, rtol=0.01)


@pytest.mark.parametrize("wrapper", ["none", "bounds", "minimize"])
def test_rotated_rprop_before_freeze_reaches_constrained_minimum(wrapper):
    def loss(p, _=None):
        return (p["a"] + p["b"] - 3) ** 2 + (p["b"] - 2 * p["c"]) ** 2 + (p["a"] + p["c"] + 4) ** 2

    optimizer = optax.chain(rp.rotated_rprop(), optax.freeze({"a": True, "b": False, "c": False}))
    optimizer = rp.with_bounds(optimizer, -2, 2) if wrapper == "bounds" else optimizer
    start = {"a": jnp.ones(()), "b": jnp.zeros(()), "c": jnp.zeros(())}
    if wrapper == "minimize":
        params = rp.minimize(loss, start, optimizer).params
    else:
        params = run_training_loop(optimizer, loss, start, jnp.zeros(40))[0]
    assert_allclose([params[name] for name in "abc"], [1, 0, -1], atol=1e-3)


def test_rotated_rprop_without_value_solves_poisson_equation_from_every_start(x64):
    network = Ordinary((16, 16, 1))
    x, y = jnp.asarray(np.random.default_rng(0).uniform(size=(2, 128)))

    def differentiate(function):
        return lambda t: jax.jvp(function, (t,), (jnp.ones_like(t),))[1]

    def loss(params, _):
        def evaluate_solution(x, y):
            return x * (1 - x) * y * (1 - y) * network.apply(params, jnp.stack([x, y], -1))[:, 0]

        laplacian = differentiate(differentiate(lambda x: evaluate_solution(x, y)))(x)
        laplacian += differentiate(differentiate(lambda y: evaluate_solution(x, y)))(y)
        return jnp.mean(
            (laplacian + 5 * np.pi**2 * jnp.sin(np.pi * x) * jnp.sin(2 * np.pi * y)) ** 2
        )

    @jax.jit
    def compute_losses(key):
        start = optax.tree.cast(network.init(key, jnp.zeros((1, 2))), float)
        return run_training_loop(
            rp.rotated_rprop(), loss, start, jnp.zeros(400), passes_value=False
        )[1]

    assert_array_less(
        [compute_losses(key)[-1] for key in jax.random.split(jax.random.key(0), 24)], 1
    )


def test_multistart_keeps_lennard_jones_atoms_in_one_cluster():
    first, second = np.triu_indices(13, 1)

    def compute_energy(positions):
        squared_distances = jnp.sum((positions[first] - positions[second]) ** 2, axis=-1)
        return 4 * jnp.sum(squared_distances**-6 - squared_distances**-3)

    starts = np.random.default_rng(0).uniform(-1.3, 1.3, (64, 13, 3))
    positions = np.asarray(rp.multistart(compute_energy, starts).params)
    distances = np.linalg.norm(positions[:, :, None] - positions[:, None], axis=-1)
    nearest_neighbour_distances = np.sort(distances, axis=-1)[..., 1]
    assert np.sum(nearest_neighbour_distances.max(axis=1) > 2) <= 3


def test_multistart_fits_sigmoid_without_ending_on_plateau():
    rng, x = np.random.default_rng(0), np.arange(27.0)
    clean = 1.1 / (1 + np.exp(15.5 - x))
    y = clean + rng.normal(0, 0.03, x.shape)

    def loss(p):
        return jnp.sum((p[0] / (1 + jnp.exp(-p[1] - p[2] * x)) - y) ** 2)

    result = rp.multistart(loss, rng.uniform(0.75, 1.25, (60, 3)))
    assert_array_less(result.loss, np.sum((clean - y) ** 2))
