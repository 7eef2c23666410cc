"""Precision, resource limits and changes in JAX that the results must not depend on."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

import optax_rprop as rp
from optax_rprop._support import devices, threads
from optax_rprop._tracing import layout, traced

pytestmark = pytest.mark.integration
FEATURES = np.random.default_rng(0).normal(size=(71, 3)).astype(np.float32)
COEFFICIENTS = np.float32([1, -2, 3])
TARGETS = FEATURES @ COEFFICIENTS


def regression_loss(w):
    return jnp.sum((FEATURES @ w - TARGETS) ** 2)


def scanned_loss(w):
    return jax.lax.scan(
        lambda total, _: (total + jax.jit(regression_loss)(w), None), 0.0, length=2
    )[0]


def list_product_precisions(function, platform):
    """Returns the precision of each product with `FEATURES` when lowered for `platform`."""
    lowered = jax.jit(function).trace(jnp.zeros(3)).lower(lowering_platforms=(platform,))
    products = re.findall(r"stablehlo.dot_general.*71x.*", lowered.as_text())
    return {re.search(r"precision = \[(\w+)|$", line)[1] or "DEFAULT" for line in products}


@pytest.mark.parametrize("loss", [regression_loss, scanned_loss])
@pytest.mark.parametrize("driver", [rp.minimize, rp.uncertainty])
def test_drivers_lower_products_at_full_precision_for_accelerators(driver, loss):
    for platform in ("cuda", "tpu"):
        assert list_product_precisions(functools.partial(driver, loss), platform) == {"HIGHEST"}


def test_minimize_keeps_precision_chosen_by_caller():
    def fit_regression(start):
        return rp.minimize(regression_loss, start, stop_early=False)

    with jax.default_matmul_precision("tensorfloat32"):
        assert list_product_precisions(fit_regression, "cuda") == {"HIGH"}


def test_linear_regression_converges_with_closed_form_errors():
    result = rp.minimize(lambda w: 1 + regression_loss(w), np.zeros(3))
    assert result.converged
    assert_allclose(result.params, COEFFICIENTS, rtol=1e-5)
    expected = np.sqrt(np.diag(np.linalg.inv(2 * FEATURES.T @ FEATURES)))
    assert_allclose(rp.uncertainty(regression_loss, result.params).errors, expected, rtol=1e-3)


@pytest.mark.skipif(not psutil.LINUX, reason="Requires an affinity mask.")
def test_multistart_starts_one_thread_per_allowed_core(monkeypatch):
    thread_counts, run_all = [], threads.run_all

    def record_thread_count(jobs, on_error):
        thread_counts.append(len(jobs))
        run_all(jobs, on_error)

    monkeypatch.setattr(threads, "run_all", record_thread_count)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert joblib.cpu_count() == 1
    with jax.default_device(jax.devices("cpu")[0]):
        rp.multistart(jnp.square, np.ones(64), chunk_size=2, max_steps=1, stop_early=False)
    assert thread_counts == [1]


@pytest.mark.skipif(not psutil.LINUX, reason="Requires control groups.")
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "4000000"}),
        ("0::/job/step", {"job/memory.max": "4000000", "job/step/memory.max": "max"}),
        ("5:cpu:/a\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": "4000000"}),
    ],
    ids=["container", "ancestor", "version_1"],
)
def test_multistart_refuses_states_beyond_cgroup_limit(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(devices, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(devices, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    with jax.default_device(jax.devices("cpu")[0]):
        assert devices.get_memory_limit() == 4_000_000
        with pytest.raises(ValueError, match="fewer starts"):
            rp.multistart(regression_loss, np.ones((20_000, 3)))


@pytest.mark.skipif(not psutil.LINUX, reason="Requires resource limits.")
def test_memory_limit_follows_address_space_limit(monkeypatch):
    def get_limit(process, kind):
        return (5_000_000 if kind == psutil.RLIMIT_AS else psutil.RLIM_INFINITY), 0

    monkeypatch.setattr(psutil.Process, "rlimit", get_limit)
    with jax.default_device(jax.devices("cpu")[0]):
        assert devices.get_memory_limit() == 5_000_000


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="Requires an accelerator.")
def test_follow_inputs_selects_platform_of_committed_data():
    with devices.follow_inputs(jax.device_put(FEATURES, jax.devices("cpu")[0])):
        assert devices.is_cpu()
    assert not devices.is_cpu()


def trace_cost(function):
    return traced.trace(jax.value_and_grad(function), np.eye(3, dtype=np.float32))[0].program.cost


def print_and_sum(matrix):
    jax.debug.print("{}", matrix)
    return jnp.sum(matrix)


def sum_householder_factors(matrix):
    return jnp.sum(matrix) + jnp.sum(jnp.linalg.qr(jax.lax.stop_gradient(matrix), "raw")[0])


def wrap_in_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), jnp.sum(tangents[0])))
    return wrapped


@pytest.mark.parametrize("wrap", [lambda function: function, jax.checkpoint, wrap_in_custom_jvp])
def test_trace_finds_callbacks_and_lapack_calls(wrap):
    assert trace_cost(wrap(print_and_sum)).callbacks
    assert trace_cost(wrap(sum_householder_factors)).lapack
    plain = trace_cost(wrap(lambda matrix: jnp.sum(matrix)))
    assert (plain.callbacks, plain.lapack, plain.fragile) == (False, False, False)


def test_minimize_follows_data_behind_custom_derivatives_without_compiling(compilations):
    data = np.zeros(2, np.float32)

    def loss(w):
        distance = jax.custom_jvp(lambda w: w - data)
        distance.defjvp(lambda primals, tangents: (distance(*primals), tangents[0]))
        penalty = jax.checkpoint(lambda w: jax.nn.relu(w - data - 1))
        return jnp.sum(distance(w) ** 2 + penalty(w))

    for data[:] in (1, 5):
        compilations.clear()
        assert_allclose(rp.minimize(loss, np.zeros(2)).params, data, rtol=1e-4)
    assert not compilations


def test_minimize_ignores_unknown_compiler_option(monkeypatch):
    monkeypatch.setattr(traced, "_OPTIONS", {np.inf: {"xla_option_that_does_not_exist": 0}})
    for name in ("_compiled", "_get_supported_options"):
        monkeypatch.setattr(traced, name, functools.cache(getattr(traced, name).__wrapped__))
    result = rp.minimize(regression_loss, np.zeros(3), max_steps=30, stop_early=False)
    assert_allclose(result.params, COEFFICIENTS, rtol=1e-4)


def test_minimize_follows_data_when_primitives_are_renamed():
    """Runs in a new process, because `program.read` caches what it has found."""
    script = """
import jax, jax.numpy as jnp, numpy as np
import optax_rprop as rp
from jax.extend.core import primitives

def loss(w):
    shifted = jax.jit(lambda w: jax.checkpoint(lambda w: w - data)(w))(w)
    offset = jax.lax.while_loop(lambda x: x < data[0], lambda x: x + 1, 0.0)
    offset -= jax.pure_callback(lambda: data[0], jax.ShapeDtypeStruct((), np.float32))
    return jax.lax.scan(lambda c, x: (c + x**2 + jax.nn.relu(x), None), 0.0, shifted + offset)[0]

for name in ("jit", "remat", "while", "scan", "custom_jvp_call"):
    getattr(primitives, f"{name}_p").name += "_renamed"
for goal in (1, 5):
    data = np.full(2, goal, np.float32)
    result = rp.minimize(loss, np.zeros(2), rp.irprop_minus(), max_steps=90, stop_early=False)
    np.testing.assert_allclose(result.params, goal, rtol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_layout_skips_rule_for_unknown_parameter():
    class Reduction:
        name = "reduce_sum"

        def bind(self, array, renamed_axes):
            return array.sum(renamed_axes)

    transposed = layout.Transposed(jnp.asarray(FEATURES.T), (1, 0))
    found = layout.bind(Reduction(), [transposed], {"renamed_axes": (0,)})
    assert_allclose(found, FEATURES.sum(0), rtol=1e-5)
