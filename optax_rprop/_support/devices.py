"""The device on which a call runs, and the cores and memory that the process may use there."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from optax_rprop._support.trees import PyTree, is_concrete

_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_device() -> Any:
    """Returns the `jax.Device` that runs a computation whose inputs are not committed."""
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def is_cpu() -> bool:
    return get_device().platform == "cpu"


@contextlib.contextmanager
def follow_inputs(inputs: PyTree) -> Iterator[None]:
    """Sets the default device to that of `inputs`, if they are committed to another platform."""
    platform = get_device().platform
    devices: list[Any] = []
    for leaf in jax.tree.leaves(inputs):
        if isinstance(leaf, jax.Array) and is_concrete(leaf) and leaf.committed:
            devices += leaf.sharding.addressable_devices
    devices = [device for device in devices if device.platform != platform]
    with jax.default_device(devices[0]) if devices else contextlib.nullcontext():
        yield


def count_cores() -> int:
    """Returns the number of cores within the affinity mask and the CPU quota of the process."""
    import joblib  # Imported here because the import is slow and `minimize` does not need it.

    return joblib.cpu_count()


def get_memory_limit() -> float:
    """Returns the bytes of memory that the process may use on `get_device()`."""
    import psutil  # Imported here for the same reason as joblib.

    statistics = get_device().memory_stats() or {}  # A CPU reports none.
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    limits = [psutil.virtual_memory().total]
    if psutil.LINUX:
        kinds = psutil.RLIMIT_AS, psutil.RLIMIT_DATA
        soft_limits = [psutil.Process().rlimit(kind)[0] for kind in kinds]
        limits += [limit for limit in soft_limits if limit != psutil.RLIM_INFINITY]
        limits.append(_read_cgroup_memory_limit())
    return min(limits)


def _read_cgroup_memory_limit() -> float:
    """Returns the lowest limit on the process's control group and its ancestors.

    Containers and batch schedulers set these limits, and psutil does not read them.
    """
    limit = math.inf
    for line in _read_if_present(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):  # Version 2 and version 1.
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            text = _read_if_present(_CGROUP_ROOT / controllers / directory / file_name)
            limit = min(limit, int(text)) if text.isdigit() else limit
    return limit


def _read_if_present(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
