"""The time to start Python and import the library, beside that for Optax alone."""

import functools
import subprocess
import sys
from collections.abc import Callable

import pandas as pd

from benchmarks import store
from benchmarks.speed.timing import side_by_side


def run() -> dict[str, pd.DataFrame]:
    calls: dict[str, Callable[[], object]] = {
        module: functools.partial(subprocess.check_call, [sys.executable, "-c", f"import {module}"])
        for module in ("optax", "optax_rprop")
    }
    theirs, ours = (timing.best for timing in side_by_side(calls, rounds=3).values())
    row = {"case": "import", "peer": "optax", "ratio": theirs / ours, "seconds": ours}
    return {store.on_platform("imports"): pd.DataFrame([row])}
