"""Result tables on disk."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from tqdm.auto import tqdm

RESULTS = Path(__file__).parent / "results"
_kept: list[set[Path]] = []  # the folders of each `keeping_parts` that is open


def on_platform(name: str) -> str:
    """Timings are kept apart by the kind of device and the version of JAX."""
    device = jax.devices()[0].device_kind.lower().replace(" ", "-")
    return f"speed/{device}-jax-{jax.__version__}/{name}"


def load(name: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"{name}.csv")


def load_platforms(name: str) -> pd.DataFrame:
    """One table of timings, from every platform that has it."""
    paths = sorted(RESULTS.glob(f"speed/*/{name}.csv"))
    return pd.concat(pd.read_csv(path).assign(platform=path.parent.name) for path in paths)


def save(name: str, table: pd.DataFrame) -> None:
    path = RESULTS / f"{name}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False, float_format="%.4g")


def parts(function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Makes each call, with a progress bar. After an interrupt, finished calls are not repeated."""
    scratch = Path(os.environ.get("BENCHMARKS_SCRATCH", RESULTS / "unfinished"))
    folder = scratch / on_platform(f"{function.__module__}.{function.__name__}")
    folder.mkdir(parents=True, exist_ok=True)
    finished = []
    for call in tqdm(list(calls), desc=function.__name__.strip("_"), leave=False):
        path = folder / "-".join(map(str, call)).replace("/", "_")
        if not path.exists():
            pd.to_pickle(function(*call), path.with_name("partial"))
            path.with_name("partial").replace(path)
        finished.append(pd.read_pickle(path))
    if _kept:
        _kept[-1].add(folder)
    else:
        shutil.rmtree(folder)
    return finished


@contextlib.contextmanager
def keeping_parts() -> Iterator[None]:
    """For a job of several stages: their finished calls stay on disk until all have ended."""
    folders: set[Path] = set()
    _kept.append(folders)
    try:
        yield
    finally:
        _kept.pop()
    for folder in folders:
        shutil.rmtree(folder)
