"""The rewritten trace computes what plain JAX does, on random programs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from optax_rprop._support import devices
from optax_rprop._tracing.traced import trace

ROWS = 70


@jax.custom_vjp
def steeper(x):
    return x


steeper.defvjp(lambda x: (x, None), lambda _, g: (g * jnp.arange(g.shape[1]),))


def wave(x):
    z = jnp.exp(1j * x) @ (np.eye(x.shape[1]) * (1 + 2j))
    return jnp.abs(z.conj() + 3) + z.real * z.imag


def through_three_axes(rng, x, w):
    cube = jnp.tanh(x[:, :, None] * w[0, :3] + x[:, None, :1])
    order = rng.permutation(3)
    names = "".join("rck"[axis] for axis in order)
    left, right = cube.transpose(order), jnp.cos(cube)
    return [
        lambda: jnp.einsum(f"{names},kd->rd", left, w[:3, :4]),
        lambda: jnp.einsum(f"{names},rck->rc", left, right),
        lambda: jnp.einsum(f"{names},rdk->rcd", left, right).mean(rng.integers(1, 3)),
        lambda: jnp.einsum(f"{names},rck->k", left, right) * x[:, :1] / ROWS,
        lambda: jnp.cos(left).max(names.index("k")).reshape(ROWS, -1),
    ][rng.integers(5)]()


def dense(rng, x, w):
    precision = [None, ("highest", "float32")][rng.integers(2)]
    return jnp.matmul(x, w[: x.shape[1], : rng.integers(1, 8)], precision=precision)


def recurrence(x, w):
    def tick(h, gain):
        h = jnp.tanh(gain * h @ w[: x.shape[1], : x.shape[1]])
        return h, h

    return jax.lax.scan(tick, x, w[0, :2])[1].sum(0)


# Each takes and returns a matrix of `ROWS` rows.
LAYERS = [
    dense,
    through_three_axes,
    through_three_axes,
    lambda rng, x, w: jax.vmap(lambda row: w[:5, : len(row)] @ row + w[0, :5])(x),
    lambda rng, x, w: rng.choice([jax.nn.relu, jax.nn.gelu, jax.nn.softplus, jax.nn.softmax])(x),
    lambda rng, x, w: jax.nn.standardize(x + np.arange(x.shape[1]), 0),
    lambda rng, x, w: jnp.where(x > w[0, 0], jnp.clip(x, -1, 1) ** 3, w[1, : x.shape[1]]),
    lambda rng, x, w: jnp.concatenate([x[:, ::2], np.ones((ROWS, 1)), x[:, :1] ** 2], 1),
    lambda rng, x, w: jnp.concatenate(jnp.split(x, [9])[::-1]),
    lambda rng, x, w: jnp.pad(x[3:, :4], ((1, 2), (0, 1)), constant_values=w[0, 0]),
    lambda rng, x, w: (x @ x.T / ROWS) @ jnp.sin(x),
    lambda rng, x, w: x * jnp.sum(x[:, :1].T @ x) / ROWS**2 + x.prod(1, keepdims=True) / 9,
    lambda rng, x, w: jnp.cumsum(x[rng.permutation(ROWS)], 1),
    lambda rng, x, w: jax.checkpoint(lambda x: jnp.sin(x @ w[: x.shape[1], :3]))(x),
    lambda rng, x, w: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    lambda rng, x, w: jax.vmap(jax.jacfwd(lambda row: jnp.tanh(row @ w[: len(row), :2])))(x)[:, 0],
    lambda rng, x, w: steeper(x),
    lambda rng, x, w: wave(x),
    lambda rng, x, w: recurrence(x, w),
]
# Operations without a layout rule. Each maps a matrix to a vector of `ROWS` entries.
SHAPE_OPERATIONS = {
    "unstack": lambda x, c: sum(c[i] * column for i, column in enumerate(jnp.unstack(x, axis=1))),
    "iterate": lambda x, c: sum(c[i] * column for i, column in enumerate(x.T)),
    "index": lambda x, c: sum(c[i] * x[:, i] for i in range(x.shape[1])),
    "stack": lambda x, c: jnp.stack([c[0] * x[:, -1], x[:, 0] ** 2, x[:, 1]], 1).sum(1),
    "gather": lambda x, c: (x[:, np.roll(np.arange(x.shape[1]), 1)] * x).sum(1),
    "take": lambda x, c: jnp.take_along_axis(x, np.arange(ROWS)[:, None] % x.shape[1], 1)[:, 0],
    "scatter": lambda x, c: (x.at[:, 0].set(c[0] * x[:, -1]) * x).sum(1),
    "dynamic_slice": lambda x, c: jax.lax.dynamic_index_in_dim(x, c.argmax() % 2, 1, False),
    "reshape": lambda x, c: (x.reshape(-1, ROWS).T * x).sum(1),
    "flip": lambda x, c: (x[::-1, ::-1] * x).sum(1),
    "roll": lambda x, c: (jnp.roll(x, 1, (0, 1)) * x).sum(1),
    "tile": lambda x, c: jnp.tile(x, (1, 2))[:, 1:].prod(1),
    "sort": lambda x, c: (jnp.sort(x, 1) * x).sum(1),
}
LAYERS += [
    lambda rng, x, w, operation=operation: x * operation(x[:, :8], w[0])[:, None] / 4 + x[:, :1]
    for operation in map(SHAPE_OPERATIONS.get, ("unstack", "gather", "scatter", "reshape", "flip"))
]


def call_traced(traced, *args):
    """Passes the constants of `traced` as arguments under `jit`, as the drivers do."""
    return traced(*args)


def random_loss(seed):
    def loss(w, x):
        rng = np.random.default_rng(seed)
        x = x @ w[:3, :4]
        for layer in (seed // 2, *rng.integers(len(LAYERS), size=3)):
            x = LAYERS[layer](rng, jnp.tanh(x), w)
        return jnp.mean(x * np.cos(np.arange(x.size)).reshape(x.shape)), x

    return jax.value_and_grad(loss, (0, 1), has_aux=True)


@pytest.mark.parametrize("seed", range(2 * len(LAYERS)))
def test_random_programs_keep_their_values_and_gradients(seed, x64):
    rng, function = np.random.default_rng(seed), random_loss(seed)
    w, x = rng.normal(size=(2, 8, 8)), rng.normal(size=(ROWS, 3))
    rewritten = trace(function, w[0], x)[0]
    expected = jax.vmap(function, (0, None))(w, x)  # Eager, since XLA can miscompile either form.
    run = jax.vmap(call_traced, (None, 0, None)) if seed % 2 else call_traced
    w, expected = (w, expected) if seed % 2 else jax.tree.map(lambda it: it[0], (w, expected))
    chex.assert_trees_all_close(jax.jit(run)(rewritten, w, x), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", SHAPE_OPERATIONS)
def test_layout_matches_eager_gradient_around_shape_operation(name):
    def loss(w, x, weights):
        return jnp.mean((SHAPE_OPERATIONS[name](jnp.tanh(x @ w), weights) - x[:, 0]) ** 2)

    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in ((3, 5), (ROWS, 3), (5,))]
    with jax.default_matmul_precision("highest"):
        expected = jax.grad(loss)(*map(jnp.asarray, inputs))
    found = jax.jit(call_traced)(trace(jax.grad(loss), *inputs)[0], *inputs)
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_patterns(kind, x64):
    def loss(w, x):
        return jnp.mean(jax.nn.logsumexp(jnp.tanh(x @ w + w[0]) @ w.T - x, axis=1))

    rng, function = np.random.default_rng(0), jax.value_and_grad(loss)
    w, x = rng.normal(size=(3, 5)), rng.normal(size=(ROWS, 3))
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,), devices=jax.devices("cpu"))
    placed = jax.device_put(
        (w, x), tuple(jax.NamedSharding(mesh, jax.P(it)) for it in (None, "rows"))
    )
    found = jax.jit(lambda *args: trace(function, *args)[0](*args))(*placed)
    chex.assert_trees_all_close(jax.device_get(found), function(w, x), rtol=1e-9)


@pytest.mark.parametrize(
    ("rows", "units", "shape"), [(ROWS, 5, (5, ROWS)), (9, 5, (9, 5)), (ROWS, 60, (ROWS, 60))]
)
def test_only_tall_and_narrow_layers_are_transposed(rows, units, shape, monkeypatch):
    monkeypatch.setattr(devices, "is_cpu", lambda: True)
    w, x = np.ones((3, units), np.float32), np.ones((rows, 3), np.float32)
    rewritten = trace(jax.grad(lambda w: jnp.tanh(x @ w + 1).sum()), w)[0]
    (tanh,) = (it for it in jax.make_jaxpr(rewritten)(w).eqns if it.primitive.name == "tanh")
    assert tanh.outvars[0].aval.shape == shape
