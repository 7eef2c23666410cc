import _thread
import functools
import itertools
import signal
import socket
import subprocess
import sys
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import optax_rprop as rp
from tests.helpers import ROOT, rosenbrock

pytestmark = pytest.mark.integration
STARTS = np.random.default_rng(0).uniform(-2, 2, (8, 2)).astype(np.float32)


def wells(w):
    return jnp.sum((w**2 - 1) ** 2 + 0.1 * (w - 1) ** 2)


@pytest.mark.parametrize("chunk_size", [None, 1, 3, 8])
def test_every_row_equals_its_own_run(chunk_size):
    options = {"optimizer": rp.irprop_minus(), "target_loss": 0.5, "max_steps": 40}
    result = rp.multistart(wells, STARTS, chunk_size=chunk_size, **options)
    assert len(set(result.steps.tolist())) > 2
    for row, start in enumerate(STARTS):
        alone = rp.minimize(wells, start, **options)
        assert result.status[row] == alone.status
        assert_allclose(result.history[row, : alone.steps], alone.history, rtol=1e-5)
        assert np.isnan(result.history[row, alone.steps :]).all()


def test_a_failed_start_harms_no_other():
    spoiled = STARTS.copy()
    spoiled[0] = np.nan
    result, clean = rp.multistart(wells, spoiled), rp.multistart(wells, STARTS)
    assert_array_equal(result.params[1:], clean.params[1:])
    assert str(result.status) == "7 converged, 1 not_finite"
    assert_allclose(result.best().params, 1, atol=1e-4)


def test_resumes_bit_for_bit():
    first = rp.multistart(wells, STARTS, max_steps=40)
    second = rp.multistart(wells, STARTS, max_steps=60, state=first.state)
    chex.assert_trees_all_equal(second.state, rp.multistart(wells, STARTS, max_steps=100).state)


def test_a_hundred_thousand_starts():
    result = rp.multistart(
        lambda x: (x - 1) ** 2, jnp.linspace(2, 3, 100_000), rp.irprop_minus(), target_loss=1e-4
    )
    assert np.all(np.abs(result.params - 1) <= 0.0101)


def test_finished_starts_are_not_evaluated_further():
    calls = []

    def loss(x):
        jax.debug.callback(lambda _: calls.append(1), x)
        return x**2

    starts = np.array([1e4, *[0.0] * 63], np.float32)
    result = rp.multistart(loss, starts, rp.irprop_minus(), target_loss=1.0, chunk_size=4)
    assert len(calls) <= 4 * result.steps[0] + 2 * 64


def test_losses_that_call_lapack_finish():
    def loss(p):
        a, b = (x @ x.T + jnp.eye(24) for x in p)
        return jnp.linalg.eigh(a)[0].sum() + jnp.linalg.cholesky(b).trace()

    starts = tuple(jax.random.normal(jax.random.key(0), (2, 16, 24, 24)))
    assert rp.multistart(loss, starts, max_steps=60).loss.max() < 55  # the minimum is 48


def test_under_jit_and_in_64_bit_mode(x64):
    starts = STARTS.astype(float)
    assert rp.multistart(rosenbrock, starts).loss.max() < 1e-20
    traced = jax.jit(
        lambda k: rp.multistart(lambda w: k * wells(w), starts, rp.irprop_plus()).best()
    )
    assert_allclose(traced(2.0).params, 1, atol=1e-5)


@pytest.mark.parametrize("presses", [1, 3])
def test_interrupts_keep_the_work_so_far(presses):
    left = list(range(presses))

    def press(_):
        while left:
            left.pop()
            _thread.interrupt_main()
            time.sleep(0.3)  # until the caller has seen it

    result = rp.multistart(wells, STARTS, stop_early=False, max_steps=10**8, callback=press)
    assert np.all(result.status == "interrupted")
    assert result.best().loss < min(map(wells, STARTS))


@pytest.mark.all_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("layout", [jax.P("rows"), jax.P()])
def test_data_on_a_mesh(kind, layout):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,), devices=jax.devices("cpu"))
    x = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, layout))

    def loss(w, x, key):
        return jnp.mean((w[0] - x) ** 2) + (w[1] - 1) ** 2 + jax.random.uniform(key)

    for driver, starts in ((rp.minimize, STARTS[0]), (rp.multistart, STARTS)):
        result = driver(loss, starts, rp.irprop_minus(), args=(x, jax.random.key(0)), max_steps=99)
        result = driver(
            loss, starts, rp.irprop_minus(), args=(x, jax.random.key(0)), state=result.state
        )
        assert_allclose(result.params, np.broadcast_to([3.5, 1], starts.shape), atol=5e-3)


@pytest.mark.all_devices
@pytest.mark.parametrize("chunk_size", [3, 8])
def test_results_are_on_the_default_device(chunk_size):
    device = jax.devices("cpu")[1]
    with jax.default_device(device):
        result = rp.multistart(wells, STARTS, rp.irprop_minus(), chunk_size=chunk_size)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(result))


@pytest.mark.all_devices
def test_one_cpu_device_is_shared_by_a_thread_per_core(monkeypatch):
    fit = functools.partial(rp.multistart, wells, STARTS, rp.irprop_minus(), chunk_size=3)
    expected = fit()
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    chex.assert_trees_all_equal(fit().state, expected.state)


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
def test_each_start_fits_its_own_data(chunk_size):
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 20)
    data = {"y": rng.normal(size=(10, 20)), "weight": rng.uniform(1, 2, 10)}

    def loss(line, x, data):
        return data["weight"] * jnp.mean((line[0] * x + line[1] - data["y"]) ** 2)

    fit = functools.partial(rp.multistart, loss, np.ones((10, 2)), args=(x,), chunk_size=chunk_size)
    result = fit(each=(data,))
    assert_allclose(result.params, np.polyfit(x, data["y"].T, 1).T, atol=2e-3)
    assert result.converged.all()
    assert [float(one.loss) for one in result] == result.loss.tolist()
    assert (str(result[-1].status), result[-1].params.shape) == ("converged", (2,))
    assert_array_equal(result[[4, 2]].steps, [result[4].steps, result[2].steps])

    data["y"][3] += 1
    again = fit(each=(data,), state=result.state)
    assert np.flatnonzero(again.steps > result.steps).tolist() == [3]
    if chunk_size == 3:  # once is enough: it compiles for long
        again = jax.jit(fit)(each=(data,), state=result.state)
    assert_allclose(again.params, np.polyfit(x, data["y"].T, 1).T, atol=2e-3)


def rugged(w):
    return jnp.sum(jnp.sin(3 * w + jnp.roll(w, 1)) + 0.1 * w**2)


MANY = np.random.default_rng(1).uniform(-3, 3, (150, 3))


def test_the_same_call_gives_the_same_result_whatever_the_timing():
    rng = np.random.default_rng(0)
    first = rp.multistart(rugged, MANY, max_steps=70, chunk_size=11)
    options = {"callback": lambda _: time.sleep(rng.uniform(0, 0.003)), "callback_every": 7}
    chex.assert_trees_all_equal(
        rp.multistart(rugged, MANY, max_steps=70, chunk_size=11, **options), first
    )


@pytest.mark.parametrize("moment", [0, 1, 2, 9, 30])
def test_an_interrupted_call_resumes_to_what_it_would_have_returned(moment):
    """Moment 0 is in the tracing. The others count the callbacks."""
    fit, moments = functools.partial(rp.multistart, max_steps=11, chunk_size=11), itertools.count()

    def press(*_):
        if next(moments) == moment:
            _thread.interrupt_main()
            time.sleep(0.05)

    whole = fit(rugged, MANY)
    assert np.any(whole.status == "max_steps") & np.any(whole.converged)
    first = fit(lambda w: press() or rugged(w), MANY, callback=press, callback_every=3)
    assert np.any(first.status == "interrupted")
    chex.assert_trees_all_equal(fit(rugged, MANY, state=first.state).state, whole.state)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_starts_that_learn_bases_resume_bit_for_bit():
    x = np.random.default_rng(0).normal(size=(30, 16)).cumsum(axis=1)
    starts = np.random.default_rng(1).normal(0, 0.1, (7, 16, 16))

    def fit(**options):
        return rp.multistart(
            lambda w: jnp.mean((jnp.tanh(x @ w) - jnp.sin(x)) ** 2), starts, chunk_size=3, **options
        )

    first = fit(max_steps=34, callback=lambda _: True, callback_every=7)
    chex.assert_trees_all_equal(fit(max_steps=34, state=first.state).state, fit(max_steps=34).state)


def test_the_bar_counts_every_start_once(capsys):
    fit = functools.partial(rp.multistart, wells, STARTS, rp.irprop_minus(), chunk_size=3)
    first = fit(target_loss=0.5, max_steps=9)
    assert 0 < np.sum(first.status == "target_reached") < 8
    fit(target_loss=0.5, state=first.state, progress=True)
    assert "8/8" in capsys.readouterr().err.split("\r")[-1]


def test_an_error_in_a_callback_ends_all_workers():
    def fail(_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        rp.multistart(wells, STARTS, stop_early=False, max_steps=10**8, callback=fail)


def test_bad_stacks():
    with pytest.raises(TypeError, match=r"each\[0\]\[0\] is 'a'"):
        rp.multistart(lambda w, kind: wells(w), STARTS[:2], each=(["a", "b"],))
    with pytest.raises(ValueError, match=r"each\[0\] has shape \(3,\), and there are 8 starts"):
        rp.multistart(lambda w, y: wells(w), STARTS, each=(np.ones(3),))
    with pytest.raises(TypeError, match=r"each=\(data,\)"):
        rp.multistart(lambda w, y: wells(w), STARTS, each=np.ones(8))
    with pytest.raises(ValueError, match="one leading row per start"):
        rp.multistart(wells, {"a": np.ones(3), "b": np.ones(4)})


WORKER = """
import sys, time, jax, numpy as np, optax_rprop as rp
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
rows = jax.NamedSharding(jax.make_mesh((2,), ("starts",)), jax.P("starts"))
starts = np.array([-9, -2, 2, 3, -3, 40], np.float32)
sharded = jax.make_array_from_callback(starts.shape, rows, lambda index: starts[index])
result = rp.multistart(lambda x: abs(abs(x) - 1), sharded, rp.irprop_minus(), target_loss=1e-3)
alone = rp.multistart(lambda x: abs(abs(x) - 1), starts, rp.irprop_minus(), target_loss=1e-3)
np.testing.assert_array_equal(result.history, alone.history)
np.testing.assert_array_equal(result.params, alone.params)

# The data is shared out now. Only one process is slow, and only that one asks to stop.
def loss(w, x):
    return ((w - x) ** 2).mean()
def dawdle(result):
    time.sleep(0.05 * jax.process_index())
    return jax.process_index() and np.max(result.steps) >= 12
for fit, start in (rp.minimize, 0.0), (rp.multistart, np.zeros(3)):
    first = fit(loss, start, rp.irprop_minus(), args=(sharded,), callback=dawdle, callback_every=6)
    assert np.all(np.asarray(first.status == "interrupted"))
    result = fit(loss, start, rp.irprop_minus(), args=(sharded,), state=first.state)
    np.testing.assert_allclose(result.params, starts.mean(), rtol=1e-4)
    assert np.all(np.asarray(result.converged))
"""


def test_two_processes(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # a device for each, also beside a single GPU
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, rank], cwd=ROOT) for rank in "01"
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("chunk_size", [1, 3, 8])
def test_a_stopped_batch_resumes_to_the_same_end(chunk_size):
    fit = functools.partial(rp.multistart, wells, STARTS, rp.irprop_minus(), chunk_size=chunk_size)
    first = fit(callback=lambda r: any(r.status == "converged"), callback_every=8)
    assert np.any(first.status == "interrupted")
    resumed, whole = fit(state=first.state), fit()
    assert resumed.converged.all()
    chex.assert_trees_all_equal(resumed.state, whole.state)
    for row, steps in enumerate(first.steps):
        joined = np.r_[first.history[row, :steps], resumed.history[row]]
        assert_array_equal(joined[: whole.steps[row]], whole.history[row, : whole.steps[row]])
    assert fit(state=resumed.state).history.shape == (8, 0)
