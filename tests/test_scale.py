"""What grows with leaves, starts and steps, and what a GPU would wait for."""

import functools
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_rprop as rp
from optax_rprop._default import axes
from optax_rprop._driver import batches, problem
from optax_rprop._driver.termination import Termination
from optax_rprop._support import devices, memory, ragged
from optax_rprop._tracing import traced
from tests.helpers import bowl

pytestmark = pytest.mark.integration


def network(p):
    x = jnp.sin(jnp.arange(160.0)).reshape(10, 16)
    return jnp.mean((jnp.tanh(x @ p["first"]) @ p["second"] + p["bias"] - x) ** 2)


STARTS = {"first": np.ones((5, 16, 16)), "second": np.ones((5, 16, 16)), "bias": np.ones((5, 16))}


def within(operation, functions):
    """The operations nested in an MLIR operation, those of the functions that it calls too."""
    if operation.name == "func.call":
        yield from within(functions[str(operation.attributes["callee"])[1:].strip('"')], functions)
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                yield from within(inner.operation, functions)


def is_a_choice(case):
    """`platform_dependent` leaves branches behind that are decided before the program runs."""
    index = case.operands[0].owner
    return len(case.regions) > 1 and getattr(index, "name", None) != "stablehlo.constant"


def innermost_loops_with_the_loss(function, platform):
    """Each as the names of the operations in its body, and the text of its condition."""
    lowered = jax.jit(function).trace(STARTS).lower(lowering_platforms=(platform,))
    functions = {it.name.value: it.operation for it in lowered.compiler_ir().body}
    loops = []
    for loop in within(functions["main"], functions):
        inside = list(within(loop, functions)) if loop.name == "stablehlo.while" else []
        if any(it.name == "stablehlo.tanh" for it in inside):
            condition = [it.operation.name for it in loop.regions[0].blocks[0]]
            loops.append(
                (
                    [
                        it.name + str(dict(it.attributes).get("call_target_name", ""))
                        for it in inside
                        if it.name != "stablehlo.case" or is_a_choice(it)
                    ],
                    condition,
                )
            )
    return loops[-1]


@pytest.mark.parametrize("optimizer", [None, rp.irprop_plus()])
@pytest.mark.parametrize("driver", ["multistart", "vmap", "minimize"])
def test_no_step_waits_for_the_host_or_loops_over_starts_on_a_gpu(driver, optimizer):
    def fit(starts):
        # Without `stop_early`, the test for a minimum does not follow the loop.
        options = {"bounds": (-9, 9), "stop_early": False, "target_loss": 1e-3}
        if driver == "multistart":
            return rp.multistart(network, starts, optimizer, chunk_size=5, **options)
        if driver == "vmap":
            return jax.vmap(lambda start: rp.minimize(network, start, optimizer, **options))(starts)
        return rp.minimize(network, jax.tree.map(lambda x: x[0], starts), optimizer, **options)

    counted = ["stablehlo.constant", "stablehlo.compare", "stablehlo.return"]
    step, condition = innermost_loops_with_the_loss(fit, "cuda")
    assert condition == counted
    assert not [name for name in step if re.search(r"\.(while|case|if)$|custom_call", name)]
    assert innermost_loops_with_the_loss(fit, "cpu")[1] != counted


def test_the_block_of_a_gpu_takes_the_same_steps(monkeypatch, x64):
    def reflection(covariances, coupled):
        """Stands in for eigenvectors, which rounding decides while the rank is low."""
        v = covariances[..., :1] + 1
        return jnp.eye(16) - 2 * v * v.mT / jnp.sum(v**2, axis=1, keepdims=True)

    def as_on_a_gpu(*args, cpu, default):
        blocks.append(default)
        return default(*args)

    def fit(**options):
        monkeypatch.setattr(traced, "_compiled", functools.cache(traced._compiled.__wrapped__))
        return rp.multistart(
            network, starts, chunk_size=3, target_loss=1e-3, max_steps=25, **options
        )

    rng, blocks = np.random.default_rng(0), []
    starts = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape), STARTS)
    monkeypatch.setattr(axes, "_eigenvectors", reflection)
    usual = fit()
    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_a_gpu)
    masked = fit(callback=lambda _: False, callback_every=7)
    assert blocks
    assert len(set(usual.steps.tolist())) > 1
    assert_array_equal(masked.evaluation_history, usual.evaluation_history)
    assert_allclose(masked.history, usual.history, rtol=1e-6)


@pytest.mark.parametrize(("shape", "stop_early", "most"), [((3,), True, 22), ((16, 16), False, 8)])
def test_only_a_few_kernels_are_per_leaf(shape, stop_early, most):
    """The test for a minimum holds the loss three more times."""

    def kernels(leaves):
        fit = jax.jit(lambda start: rp.minimize(bowl, start, stop_early=stop_early).params)
        return fit.lower([np.zeros(shape)] * leaves).compile().as_text()

    few, many = kernels(4), kernels(24)
    assert many.count(" fusion(") - few.count(" fusion(") < 20 * most
    assert len(many) < 3 * len(few)  # for six times the leaves


def test_chunks_follow_the_real_cost_and_the_memory(monkeypatch):
    def width(length):
        def loss(w):
            return jnp.sum(jax.lax.scan(lambda x, _: (jnp.sin(x), x), w, length=length)[1])

        starts, optimizer = np.ones((50_000, 100)), rp.irprop_plus()
        it = problem.define((loss, None), False, optimizer, (None, None), starts, ((), ()), True)
        return batches.chunk_width(it, Termination.of(1, None, None, 1, None, False), 1, None)

    monkeypatch.setattr(devices, "is_cpu", lambda: False)
    monkeypatch.setattr(memory, "budget", lambda: 1e12)
    assert 5 < width(1000) / width(10_000) < 20
    monkeypatch.setattr(memory, "budget", lambda: 1e8)
    assert 1 < width(1000) < 1e8 / (1000 * 100 * 4)


def test_history_takes_memory_by_the_steps_taken():
    starts = np.zeros(30_000, np.float32)
    starts[7] = 5000
    tracemalloc.start()
    result = rp.multistart(
        jnp.abs, starts, rp.irprop_minus(1, max_step_size=1), target_loss=0.5, max_steps=6000
    )
    row, best = result[7], jax.block_until_ready(result).best()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * 30_000 * 5001 * 8
    assert result[:9].history.shape == (9, 5001)
    assert_array_equal(row.history, np.arange(5000, -1, -1))
    assert_array_equal(best.evaluation_history[:2], [1, 0])


def test_a_ragged_history_acts_as_the_padded_one():
    rng = np.random.default_rng(0)
    lengths = np.array([3, 0, 6, 1])
    dense = np.where(np.arange(6) < lengths[:, None], rng.normal(size=(4, 6)), np.nan)
    table = ragged.Ragged(dense[~np.isnan(dense)], lengths, np.nan)
    for index in (2, -1, np.s_[1:, 2], np.s_[..., -1], np.s_[0, 1], lengths > 1, ([0, 2], [2, 5])):
        assert_array_equal(table[index], dense[index])
    assert_array_equal((2 * table).T, 2 * dense.T)
    assert_array_equal(table.ravel(), dense.ravel())
    assert np.nanmin(table) == np.nanmin(dense)
    assert_array_equal(jnp.isnan(table.as_array()), np.isnan(dense))


def test_requests_that_cannot_fit_are_refused_at_once(monkeypatch, compilations):
    def fit(start, steps, **options):
        return rp.minimize(bowl, start, max_steps=steps, **options).loss

    monkeypatch.setattr(memory, "budget", lambda: 4e9)
    for steps, rows in [(10**9, 2), (10**6, 1000)]:
        starts = np.ones(rows, np.float32)
        with pytest.raises(ValueError, match="history=False"):
            jax.vmap(fit, (0, None))(starts, steps)
        with pytest.raises(ValueError, match="history=False"):
            jax.jit(lambda x, steps=steps: rp.multistart(bowl, x, max_steps=steps))(starts)
    with pytest.raises(ValueError, match="fewer starts"):
        rp.multistart(bowl, np.ones((100_000, 100), np.float32))
    assert not [it for it in compilations if "lambda" in it["fun_name"]]
    assert jax.vmap(lambda x: fit(x, 10**9, history=False))(np.zeros(2)).max() < 1e-9
