"""The drivers fit the data as given, or refuse it with the argument's name."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import optax_rprop as rp
from optax_rprop._support.conversion import check_data

X = np.arange(20.0)
Y = 2 * X + 1
EPOCH_SECONDS = 1.7e9 + 10 * X
MASKED = np.ma.masked_equal(np.where(X % 10 == 3, -999, Y), -999)


def line_loss(p, x, y):
    return jnp.sum((p[0] * (x - x[0]) + p[1] - y) ** 2)


CALLS = {
    "minimize": lambda x, y: rp.minimize(line_loss, np.ones(2), args=(x, y)),
    "multistart": lambda x, y: rp.multistart(line_loss, np.ones((1, 2)), each=(x[None], y[None])),
    "uncertainty": lambda x, y: rp.uncertainty(line_loss, np.ones(2), args=(x, y)),
    "jit": lambda x, y: jax.jit(lambda p: rp.minimize(line_loss, p, args=(x, y)))(np.ones(2)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, MASKED, r"\[1\]` is a masked array with 2 masked entries.*filled"),
        (np.int64(1000 * EPOCH_SECONDS), Y, r"\[0\]` is int64.*overflows.*Subtract an offset"),
        (np.uint64(X + 2**32), Y, r"\[0\]` is uint64.*overflows"),
        (EPOCH_SECONDS, Y, r"\[0\]` is float64.*Subtract an offset.*64-bit"),
        (X, 1e40 * Y, r"\[1\]` is float64.*overflows"),
        (X, 1e-50 * Y, r"\[1\]` is float64.*underflows"),
    ],
    ids=["mask", "int64", "uint64", "resolution", "overflow", "underflow"],
)
def test_drivers_refuse_data_that_conversion_would_change(call, x, y, message):
    with pytest.raises(ValueError, match=("each" if call == "multistart" else "args") + message):
        CALLS[call](x, y)


@pytest.mark.parametrize("x", [EPOCH_SECONDS, np.int64(EPOCH_SECONDS) * 1000], ids=["float", "int"])
def test_minimize_fits_timestamps_in_64_bit_mode(x, x64):
    slope, intercept = CALLS["minimize"](x, Y).params
    assert_allclose([slope * (x[1] - x[0]), intercept], [2, 1], rtol=1e-6)


@pytest.mark.parametrize(
    "data",
    [
        np.c_[EPOCH_SECONDS, Y],
        np.c_[EPOCH_SECONDS, Y].T,
        np.r_[EPOCH_SECONDS, np.nan],
        1.7e9 + 10 * np.arange(100_000),
        np.random.default_rng(0).permutation(EPOCH_SECONDS),
        2_460_000.5 + X / 24,
        1j * EPOCH_SECONDS,
        np.stack([EPOCH_SECONDS, 1.7e9 + 86400 * X]),
        np.c_[EPOCH_SECONDS, np.linspace(1e5, 2e6, 20)],
        np.r_[EPOCH_SECONDS, EPOCH_SECONDS + 86400],
        47.6 + 1e-6 * X,
    ],
)
def test_check_data_refuses_lost_differences(data):
    with pytest.raises(ValueError, match="cannot resolve"):
        check_data("args", (data,))


@pytest.mark.parametrize(
    "data",
    [
        np.linspace(6562, 6564, 200),
        np.random.default_rng(0).normal(1000, 1, (300, 300)),
        1 + np.outer([1, 2, 3], np.exp(-(np.linspace(-30, 30, 99) ** 2))),
        np.array([0.1 + 0.2, 0.3]),
        np.array([np.nan, np.inf, 0.1]),
        np.full((2, 2), np.nan),
        np.float64(1.7e9 + 1),
        np.int64(EPOCH_SECONDS),
        np.ma.masked_equal(Y, -999),
        np.zeros((0, 3)),
        np.gradient(np.linspace(6500, 6600, 1000)),
        np.c_[6500 + X / 10, 6500.1 + X / 10],
        2e6 / (1 + np.exp(-np.linspace(-5, 95, 50))),
        1.7e9 + 86400 * X,
    ],
)
def test_check_data_accepts_data_that_float32_resolves(data):
    assert check_data("args", (data,)) is None


def test_check_data_ignores_differences_between_independent_fits():
    assert check_data("each", (np.outer(1 + 1e-9 * X, Y),), first_axis=1) is None


@pytest.mark.parametrize(
    "convert",
    [pd.Series, pd.Index, lambda x: pd.Series(x, dtype="Float64"), np.ma.masked_invalid],
    ids=["series", "index", "nullable", "masked_array_without_mask"],
)
def test_minimize_fits_array_like_args(convert):
    assert_allclose(CALLS["minimize"](convert(X), convert(Y)).params, [2, 1], rtol=1e-4)


def test_drivers_take_dataframes_as_arrays():
    frame = pd.DataFrame({"x": X.astype(int), "y": Y, "is_valid": X >= 0})

    def loss(p, table):
        return line_loss(p, table[:, 0], table[:, 1])

    assert_allclose(rp.minimize(loss, pd.Series([1.0, 1.0]), args=(frame,)).params, [2, 1], 1e-4)
    covariance = np.linalg.inv(2 * np.vander(X, 2).T @ np.vander(X, 2))
    assert_allclose(rp.uncertainty(loss, np.r_[2.0, 1], args=(frame,)).covariance, covariance, 1e-2)
    each = (pd.DataFrame([Y, 2 * Y]),)
    result = rp.multistart(line_loss, np.ones((2, 2)), args=(pd.Series(X),), each=each)
    assert_allclose(result.params, [[2, 1], [4, 2]], rtol=1e-4)


def test_minimize_explains_column_access_on_converted_dataframe():
    def loss(p, table):
        return line_loss(p, table["x"], table["y"])

    frame = pd.DataFrame({"x": X, "y": Y})
    with pytest.raises(TypeError, match=r"`args\[0\]` as arrays.*dict\(frame\)"):
        rp.minimize(loss, np.ones(2), args=(frame,))
    assert_allclose(rp.minimize(loss, np.ones(2), args=(dict(frame),)).params, [2, 1], rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": np.zeros(0)}, r"`params` has no entries.*\(0,\)"),
        ({"params": {"w": np.ma.masked_equal([1.0, 2], 2)}}, r"`params\['w'\]` is a masked"),
        ({"params": 1e40}, "`params` is float64.*overflows"),
        ({"bounds": (np.ma.masked_equal([1.0, 2], 2), 9)}, r"`bounds\[0\]` is a masked"),
        ({"bounds": (1.7e9, 1.7e9 + 10)}, "too close for float32"),
        ({"bounds": (1e40, None)}, "`lower` is float64.*overflows"),
        ({"fixed": np.ma.array([True, False], mask=[True, False])}, "`fixed` is a masked"),
    ],
)
@pytest.mark.parametrize("driver", [rp.minimize, rp.uncertainty])
def test_drivers_refuse_starts_and_bounds_that_conversion_would_change(driver, options, message):
    with pytest.raises(ValueError, match=message):
        driver(jnp.sum, **{"params": np.ones(2)} | options)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((np.array([10**10, -(10**10)]), None), [1e10, -1]),
        ((1e-300, 1e300), [np.finfo(np.float32).tiny] * 2),
        ((pd.Series([2, 3]), None), [2, 3]),
    ],
    ids=["int64", "underflow", "series"],
)
def test_bounds_keep_their_values(bounds, expected):
    result = rp.minimize(jnp.sum, -np.ones(2), bounds=bounds, max_steps=1, stop_early=False)
    assert_allclose(result.params, expected, rtol=1e-6)


def test_positive_lower_bound_excludes_zero_for_float32_params_in_64_bit_mode(x64):
    result = rp.minimize(jnp.sum, np.float32(-1), bounds=(1e-300, 1), max_steps=1, stop_early=False)
    assert result.params == np.finfo(np.float32).tiny


def test_minimize_passes_other_objects_in_args_unchanged():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Data:
        target: np.ndarray
        scale: float

        def __post_init__(self):
            assert self.scale > 0

    def loss(w, data, labels, groups):
        return data.scale * (w - data.target.sum() - len(labels.names) - len(groups.iloc[1])) ** 2

    labels = pd.MultiIndex.from_tuples([("a", 1), ("b", 2)])
    args = Data(np.ones(2), 0.5), labels, pd.Series([np.ones(2), np.ones(3)])
    assert_allclose(rp.minimize(loss, 1.0, args=args, max_steps=20, stop_early=False).params, 7)


def make_adagrad(initial_state):
    def update(grads, state, params=None):
        state = state + grads**2
        return -0.1 * grads / jnp.sqrt(state + 1e-8), state

    return optax.GradientTransformation(lambda _: initial_state, update)


@pytest.mark.parametrize("initial_state", [0, 0.0, np.zeros(2, int), jnp.zeros(2, jnp.float16)])
def test_minimize_widens_optimizer_state_like_plain_loop(initial_state):
    def loss(w):
        return jnp.sum((w - jnp.array([0.3, 0.4])) ** 2)

    optimizer, params = make_adagrad(initial_state), jnp.zeros(2)
    result = rp.minimize(loss, params, optimizer, max_steps=10, stop_early=False)
    state = optimizer.init(params)
    for _ in range(10):
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        params += updates
    assert_allclose(result.state.params, params, rtol=1e-5)


@pytest.mark.parametrize(
    ("initial_state", "update_state", "message"),
    [
        (None, lambda state, grads: grads, "structure"),
        (np.zeros(0), jnp.append, "shape or dtype of state"),
        (np.array([2**40]), lambda state, grads: state, r"optimizer.init\(params\)` is int64"),
    ],
    ids=["structure", "shape", "int64"],
)
def test_minimize_refuses_optimizer_state_without_fixed_type(initial_state, update_state, message):
    optimizer = optax.GradientTransformation(
        lambda _: initial_state, lambda grads, state, _: (-grads, update_state(state, grads))
    )
    with pytest.raises((TypeError, ValueError), match=message):
        rp.minimize(jnp.sum, np.ones(2), optimizer)


@pytest.mark.parametrize("reduce", [jnp.nansum, jnp.sum])
def test_message_names_argument_with_nan(reduce):
    def loss(p, x, data):
        return reduce((p[0] * x + p[1] - data["y"]) ** 2)

    y = np.where(X == 3, np.nan, Y)
    message = rp.minimize(loss, np.ones(2), args=(X, {"y": y})).message
    assert "NaN in `args[1]['y']`." in message
    result = rp.multistart(loss, np.ones((2, 2)), args=(X,), each=({"y": np.stack([Y, y])},))
    assert result.status.tolist() == ["converged", "not_finite"]
    assert "NaN in `each[0]['y']`." in result[1].message
    assert "NaN" not in result[0].message
