import os

import jax
import pytest

# The workers share a GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Must precede the first computation.
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True)
def _one_device(request, monkeypatch):
    """As most users have it. `multistart` compiles again for each device that it spreads over."""
    if not request.node.get_closest_marker("all_devices"):
        monkeypatch.setattr(jax, "local_device_count", lambda: 1)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARKS_SCRATCH", str(tmp_path / "unfinished"))
    monkeypatch.setenv("MPLBACKEND", "agg")
