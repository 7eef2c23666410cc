"""What Optax and JAX expect of a transformation. Every optimiser is in this table."""

import functools

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.helpers import OPTIMIZERS, bowl, fit, step

pytestmark = pytest.mark.integration
close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-5)


@pytest.fixture(params=OPTIMIZERS)
def name(request):
    return request.param


@pytest.fixture
def optimizer(name):
    return OPTIMIZERS[name]()


def start():
    return {"w": jnp.array([[0.5, -1.0], [2.0, 3.0]]), "b": (jnp.array(4.0), None)}


@functools.cache
def expected(name):
    return fit(OPTIMIZERS[name](), bowl, start(), 3)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda it: optax.chain(optax.identity(), it),
        lambda it: optax.apply_if_finite(it, 3),
        lambda it: optax.partition({"all": it}, lambda p: jax.tree.map(lambda _: "all", p)),
    ],
    ids=["chain", "apply_if_finite", "partition"],
)
def test_wrappers_change_nothing(name, optimizer, wrap):
    close(fit(wrap(optimizer), bowl, start(), 3), expected(name))
    assert bowl(expected(name)) < bowl(start())


def test_inject_hyperparams(name):
    close(fit(optax.inject_hyperparams(OPTIMIZERS[name])(), bowl, start(), 3), expected(name))


def test_masked(optimizer):
    # `bowl` also serves as `value_fn` on the masked tree, where it lacks the frozen leaf's 0.
    params = {"w": start()["w"], "b": jnp.ones(())}
    end = fit(optax.masked(optimizer, {"w": True, "b": False}), bowl, params, 3)
    close(end["w"], fit(optimizer, bowl, params["w"], 3))


def test_multi_steps(name, optimizer):
    accumulating, params = optax.MultiSteps(optimizer, 2), start()
    close(fit(accumulating, bowl, params, 6), expected(name))


def test_map_params(optimizer):
    state = optimizer.init(start())
    marked = optax.tree.map_params(optimizer, lambda _: "param", state)
    assert jax.tree.structure(marked) == jax.tree.structure(state)
    assert "param" in jax.tree.leaves(marked)


def test_jit_traces_once_and_buffers_can_be_donated(name, optimizer):
    traces = []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params, state):
        traces.append(1)
        with jax.numpy_rank_promotion("raise"):
            return step(optimizer, bowl, params, state)

    params = jax.tree.map(lambda x: x.astype(jnp.float32), start())
    carry = params, optimizer.init(params)
    for _ in range(3):
        carry = train(*carry)
    assert len(traces) == 1
    close(carry[0], expected(name))


def test_vmap_over_starts_and_hyperparameters(name):
    starts = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), start())
    run = jax.vmap(lambda p, eta: fit(OPTIMIZERS[name](eta_plus=eta), bowl, p, 3))
    ends = run(starts, jnp.array([1.2, 1.5]))
    close(jax.tree.map(lambda x: x[0], ends), expected(name))


@pytest.mark.parametrize("wide", [False, True])
def test_mixed_dtypes_keep_their_types(optimizer, wide):
    with jax.enable_x64(wide):
        params = [jnp.zeros(2, dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.float32, float)]
        before = params, optimizer.init(params)
        chex.assert_trees_all_equal_shapes_and_dtypes(
            jax.eval_shape(optimizer.init, params), before[1]
        )
        after = jax.jit(functools.partial(step, optimizer, bowl))(*before)
        chex.assert_trees_all_equal_shapes_and_dtypes(after, before)
        assert bowl(after[0]) < bowl(params)


@pytest.mark.parametrize("empty", [{}, (), {"a": None}])
def test_empty_trees(optimizer, empty):
    assert optimizer.update(empty, optimizer.init(empty), empty, value=1.0)[0] == empty


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_state_is_sharded_like_the_parameters(optimizer, kind):
    whole = jnp.linspace(2, 3, 16 * 18).reshape(16, 18)
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        params = jax.device_put(whole, NamedSharding(mesh, PartitionSpec("rows")))
        first = optimizer.init(params)
        moved, state = jax.jit(functools.partial(step, optimizer, bowl))(params, first)
    for leaf in jax.tree.leaves((first, state)):
        assert leaf.shape != whole.shape or leaf.sharding.is_equivalent_to(params.sharding, 2)
    close(np.asarray(moved), np.asarray(fit(optimizer, bowl, whole, 1)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_large_leaf_is_not_packed_and_stays_sharded(kind):
    optimizer, whole = OPTIMIZERS["rotated_rprop"](), jnp.linspace(2, 3, 2**16).reshape(512, 128)
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        rows = NamedSharding(mesh, PartitionSpec("rows"))
        params = jax.device_put([whole, jnp.zeros(4)], rows)
        train = jax.jit(functools.partial(step, optimizer, bowl))
        _, state = train(*train(*train(params, optimizer.init(params))))
    large = [leaf for leaf in jax.tree.leaves(state) if leaf.shape == whole.shape]
    assert len(large) == 6
    assert all(leaf.sharding.is_equivalent_to(rows, 2) for leaf in large)


def test_lowers_for_every_platform(optimizer):
    platforms = ("cpu", "cuda", "tpu")
    train = jax.jit(lambda params: step(optimizer, bowl, params, optimizer.init(params))[0])
    start = jnp.linspace(2, 3, 256).reshape(16, 16)
    exported = jax.export.export(train, platforms=platforms)(start)
    assert "callback" not in exported.mlir_module()
    close(exported.call(start), train(start))


def test_checkpoints_resume_bit_for_bit(optimizer, tmp_path):
    train = jax.jit(functools.partial(step, optimizer, bowl))
    params = jnp.array([0.85, 3.0])  # the third step of the first entry is reverted
    blank = optimizer.init(params)
    params, state = train(*train(params, blank))
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "saved", {"state": state})
        saver.wait_until_finished()
        from_orbax = saver.restore(tmp_path / "saved", {"state": blank})["state"]
    from_flax = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(state))
    for restored in (from_orbax, from_flax):
        chex.assert_trees_all_equal(
            *jax.device_get([train(params, restored), train(params, state)])
        )
