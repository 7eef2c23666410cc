"""Saved states restore whole. The fixtures were written by the release of their format."""

import itertools
import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_rprop as rp
from optax_rprop._default import axes
from optax_rprop._support.packing import Packing
from tests.checkpoints import write
from tests.helpers import OPTIMIZERS, ROOT, bowl, rosenbrock, step

pytestmark = pytest.mark.integration
FOLDER = ROOT / "tests/checkpoints"
every_version = pytest.mark.parametrize("version", ["v1", "v2"])


def raw(name, version="v1"):
    return flax.serialization.msgpack_restore((FOLDER / version / f"{name}.msgpack").read_bytes())


def numbers(tree):
    return np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])


@every_version
@pytest.mark.parametrize("name", [*OPTIMIZERS, "minimize"])
def test_a_saved_state_restores_whole_and_goes_on(name, version):
    (train, blank), saved = write.setting(name), raw(name, version)
    restored = rp.migrate(saved, blank)
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, blank)
    # The newest row of the default's ring is told by a count from version 2 on.
    kept = jax.tree.map_with_path(lambda path, x: None if "newest" in str(path) else x, saved)
    assert np.isin(numbers(kept), numbers(restored)).all()
    params = train(restored["before"])[0]
    if name in ("rotated_rprop", "minimize"):  # The default's steps differ between releases.
        second = train(train(restored["before"]))[0]
        assert min(write.loss(params), write.loss(second)) < write.loss(restored["after"][0])
    else:
        assert_allclose(params, restored["after"][0], atol=1e-4)


@every_version
def test_a_saved_run_goes_on_from_its_point_with_its_counts(version):
    saved = raw("multistart", version)
    result = write.restarts(max_steps=40, state=saved["before"])
    assert_array_equal(result.steps, 15 + 40)
    assert_array_equal(result.evaluation_history[:, 0], 16)
    assert_allclose(result.history[:, 0], saved["after"][:, 0], rtol=1e-5)
    assert np.all(result.loss < saved["after"].min(axis=1) / 10)


def test_version_1_keeps_what_it_had_learned():
    """Every statistic and basis stays with its leaf, and the pairs keep their order."""
    saved = raw("multistart")["before"]
    optimizer = rp.rotated_rprop(memory=5, longest_axis=16)
    like = jax.eval_shape(lambda: write.restarts(optimizer, stop_early=False).state)
    state = rp.migrate(saved, like).opt_state.inner_state
    new, old = jax.tree.map(lambda x: x[1], (state, saved["opt_state"]["inner_state"]))
    layout = Packing(new.prev_params)

    def check(packed, by_leaf):
        found = flax.serialization.to_state_dict(layout.unpack(packed))
        chex.assert_trees_all_equal(found, by_leaf)

    for name in ("step_sizes", "signs", "responses", "prev_grads", "prev_updates"):
        check(getattr(new, name), old[name])
    assert (new.secants.stored, old["secants"]["newest"]) == (2, 0)
    for name, row in itertools.product(("directions", "changes"), (0, 1)):
        rows = [stack[row] for stack in getattr(new.secants, name)]
        check(rows, jax.tree.map(lambda x, row=row: x[1 - row], old["secants"][name]))
    # Version 1 joined the bases in the order of the layers, each with one axis of 16.
    weights = [np.asarray(layer.weights) for layer in new.prev_params["layers"]]
    bases = old["axes"]["bases"].reshape(3, 16, 16)
    rotated = layout.unpack(axes.rotate(layout, new.axes, layout.pack(new.prev_params)))
    expected = bases[0].T @ weights[0], weights[1] @ bases[1], bases[2].T @ weights[2], weights[3]
    for layer, right in zip(rotated["layers"], expected, strict=True):
        assert_allclose(layer.weights, right, atol=1e-5)


@every_version
def test_pickles_restore(version):
    saved = pickle.loads((FOLDER / version / "states.pickle").read_bytes())
    today = write.small_states()
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, today)
    result = saved.pop("result")
    assert (str(result.status), result.loss, result.steps) == ("max_steps", 2, 1)
    assert rp.minimize(jnp.sum, jnp.ones(2), state=result.state, max_steps=1).steps == 2
    for name, state in saved.items():
        start = jnp.array([1.0, 1.0])
        moved, _ = step(OPTIMIZERS[name](), lambda w: bowl(2 * w), start, state)
        assert np.all(moved < start)


@pytest.mark.parametrize("optimizer", [None, optax.chain(optax.clip(99), optax.lbfgs())])
def test_raw_states_of_today_resume_bit_for_bit(optimizer, tmp_path):
    def fit(**options):
        start = {"w": (jnp.array([-1.2, 1.0]), None)}
        return rp.minimize(lambda p: rosenbrock(p["w"][0]), start, optimizer, **options).state

    state = fit(max_steps=7)
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "saved", state)
        saver.wait_until_finished()
        from_orbax = saver.restore(tmp_path / "saved")
    from_flax = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    for saved in (from_orbax, from_flax):
        chex.assert_trees_all_equal(fit(max_steps=13, state=saved), fit(max_steps=20))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: rp.irprop_plus().init(jnp.zeros(6)), r"step_sizes has shape \(2, 3\)"),
        (lambda: rp.irprop_minus().init(jnp.zeros((2, 3))), "prev_updates"),
        (lambda: rp.rotated_rprop().init(jnp.zeros((2, 3))), "lacks `calls`"),
        (lambda: rp.irprop_plus().init(jnp.zeros((2, 3), jnp.float16)), "float16 would round"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(like, message):
    with pytest.raises(ValueError, match=message):
        rp.migrate(raw("irprop_plus")["before"]["1"], like())
