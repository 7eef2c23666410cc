import os
import subprocess
import sys

import jax
import numpy as np
import pooch
import pytest
from numpy.testing import assert_allclose

from benchmarks import __main__ as cli
from benchmarks import store
from benchmarks.experiments import contest, paraboloids, random_fits
from benchmarks.problems import data, tasks
from benchmarks.problems.networks import Elman
from benchmarks.reporting import timings
from benchmarks.speed import answers, searches, updates
from benchmarks.speed.stepper import Stepper
from optax_rprop.baselines import quickprop
from tests.helpers import ROOT

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("name", "expected"), [("cancer1", 4.2438), ("diabetes1", 15.3517), ("sunspots", 0.678)]
)
def test_a_linear_fit_has_the_known_error(name, expected):
    cached = (pooch.os_cache("optax_rprop") / f"{name}.dt").exists()
    if name != "sunspots" and not (cached or os.environ.get("PROBEN1_DIR")):
        pytest.skip("PROBEN1 is missing: set PROBEN1_DIR, or run `python -m benchmarks curves`")
    x, y = data.sunspots() if name == "sunspots" else data.proben1(name)
    squares = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[1].sum()
    assert_allclose(100 * squares / y.size / np.ptp(y) ** 2, expected, atol=5e-4)


def test_a_damaged_file_is_refused_with_advice(tmp_path, monkeypatch):
    (tmp_path / "cancer1.dt").write_text("bool_in=0")
    monkeypatch.setenv("PROBEN1_DIR", str(tmp_path))
    with pytest.raises(data.MissingDataError, match=r"SHA-256.*Download https.*PROBEN1_DIR"):
        data.proben1("cancer1")


def test_the_papers_networks_have_all_their_weights():
    assert (tasks.sunspots().size, tasks.lorenz().size) == (4 * 5 + 5 + 6, 6 * 9 + 5)


def test_elman_equals_a_plain_loop():
    series = np.linspace(-0.7, 0.7, 9, dtype=np.float32)[None]
    params = Elman().init(jax.random.key(0), series)
    weights, memory, last, outputs = jax.device_get(params["params"]), np.zeros(6), 0.0, []
    for x in series[0]:
        total = weights["from_input"] @ [x, last, 1] + weights["from_memory"] @ memory
        hidden = np.tanh(total[:5])
        outputs.append(np.tanh(total[5] + weights["from_hidden"] @ hidden))
        memory, last = np.r_[hidden, outputs[-1]], x
    assert_allclose(Elman().apply(params, series)[0], outputs, atol=1e-6)


def test_the_main_job(tmp_path, capsys):
    cli.main_job(tmp_path / "curves.png")
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "Rprop" in line]
    assert len(rows) == 4
    printed, stated, fitted = np.array([row[2:5] for row in rows], float).T
    assert_allclose(fitted, printed, rtol=0.07)
    assert_allclose(stated, 1.22 * printed, rtol=0.07)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_main_job_needs_no_peer_installed():
    peers = {"equinox", "optimistix", "pytorch_optimizer", "scimba_jax", "sif2jax", "torch"}
    program = f"import sys, benchmarks.__main__; assert not {peers} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_table1_is_near_the_printed_row():
    table = paraboloids.table1([10], 50)["table1"].merge(paraboloids.printed(), on=["variant", "a"])
    assert len(table) == 4
    assert_allclose(table.steps_x, table.steps_y, rtol=0.15)
    assert_allclose(table.PI_x, table.PI_y, atol=0.02)


def test_the_contest_ranks_methods_in_a_valley():
    spent = contest.run(["Rosenbrock"])["contest"].set_index("method").evaluations
    assert 10 * spent["rotated_rprop"] < spent["iRprop+"]
    assert 20 < spent["SciPy BFGS"] < 60  # it needs about 40 from the usual start


def test_the_judge_of_random_fits_sees_a_run_that_was_cut_short(monkeypatch):
    whole = random_fits.run(["two decays"], 1)["random_fits"]
    assert (whole.status == "converged").all()
    assert whole.gain.max() < 1
    monkeypatch.setattr(random_fits, "BUDGET", 3)
    assert random_fits.run(["two decays"], 1)["random_fits"].gain.min() > 100


def test_the_speed_benchmark_reports_memory_and_kernels():
    (table,) = updates.run([updates.Case("jit", 50_000)]).values()
    assert sorted(table.bytes.round()) == [5, 5, 9, 9]
    assert table.kernels.between(1, 4 if jax.default_backend() == "cpu" else 1).all()


def test_the_many_fits_succeed_on_both_sides():
    rows = answers.many_fits(20)
    assert [(row["succeeded"], row["peer_succeeded"]) for row in rows] == [(1, 1)] * 4


def test_quickprop_needs_no_temporary_array():
    used = Stepper(quickprop(0.1), "jit", [[np.ones(1000, np.float32)]], 1).footprint()
    assert used.held == 1000 * 2 * 4


def test_the_searches_and_a_peer_of_each_reach_the_target():
    (table,) = searches.run(("Rosenbrock",)).values()
    assert len(table) == 3
    assert np.all(np.isfinite(table.ratio) & np.isfinite(table.seconds))


def test_the_list_of_gaps_is_whole_and_worst_first(monkeypatch):
    monkeypatch.setattr(store, "on_platform", "speed/cpu-jax-0.10.2/{}".format)
    gaps = timings.worst_first()
    assert gaps.ratio.is_monotonic_increasing
    assert set(gaps.cost) == {"time", "compile time", "memory"}
    for name in ("iRprop+", "with_bounds", "rotated_rprop", "quickprop", "line_search", "import"):
        assert gaps.case.str.startswith(name).any()


def test_finished_parts_survive_an_interrupt():
    calls = []

    def work(number):
        calls.append(number)
        if calls == [1, 2]:
            raise KeyboardInterrupt
        return 10 * number

    with pytest.raises(KeyboardInterrupt):
        store.parts(work, [(1,), (2,)])
    assert store.parts(work, [(1,), (2,)]) == [10, 20]
    assert calls == [1, 2, 2]


def test_a_finished_stage_survives_an_interrupt_in_the_next():
    calls = []

    @store.keeping_parts()
    def job(interrupted):
        store.parts(lambda number: calls.append(number), [(1,)])
        if interrupted:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job(interrupted=True)
    job(interrupted=False)
    assert calls == [1]
    job(interrupted=False)
    assert calls == [1, 1]
