"""The stored timings, as the command and the docs show them."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from benchmarks import methods, store


def worst_first() -> pd.DataFrame:
    """Every ratio of this platform in one list."""
    steps, fits, training, *others = (
        store.load(store.on_platform(name))
        for name in ("updates", "restarts", "training", "answers", "searches", "imports")
    )
    training["case"] = [f"{row.ours}, whole step, {row.weights:,}" for row in training.itertuples()]
    steps["case"] = [
        f"{row.ours}, {row.mode}, {row.leaves:,} x {row.size:,} {row.dtype}"
        for row in steps.itertuples()
    ]
    fits["case"] = [
        f"{row.case}, {row.starts:,} x {row.steps:,} steps" for row in fits.itertuples()
    ]
    compiled_fits = fits[fits.peer != "FANN"]
    costs = {
        "time": pd.concat([steps, fits, training, *others]),
        "compile time": pd.concat(
            [
                steps[steps.leaves > 1].eval("ratio = compile_ratio"),
                compiled_fits.eval("ratio = peer_compile_seconds / compile_seconds"),
            ]
        ),
        "memory": steps[steps["size"] >= 1e7].eval("ratio = peer_bytes / bytes"),
    }
    table = pd.concat(rows.assign(cost=cost) for cost, rows in costs.items())
    return table[["ratio", "cost", "case", "peer"]].dropna().sort_values("ratio")


def _by_platform(
    table: pd.DataFrame, rows: list[str], cell: Callable[[Any], str], order: str = "ratio"
) -> pd.DataFrame:
    """A column per platform, and the row that has the lowest `order` first."""
    cells = table.groupby([*rows, "platform"]).apply(cell).unstack(fill_value="not measured")
    cells = cells.loc[table.groupby(rows)[order].min().sort_values(kind="stable").index]
    return cells.reset_index().map(lambda x: f"{x:,}" if isinstance(x, int) else x)


def _updates(query: str) -> pd.DataFrame:
    table = store.load_platforms("updates")
    return table.assign(variant=table.ours.isin(methods.VARIANTS)).query(query)


def _span(values: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{x:.2f}" for x in (values.min(), values.max())))


def _template(text: str) -> Callable[[Any], str]:
    return lambda rows: text.format(**rows.iloc[0])


def _large_arrays() -> pd.DataFrame:
    table = _updates("variant and size in [1e7, 1e8]").set_index(["platform", "ours"])
    usual, large = table[table["size"] == 1e7], table[table["size"] == 1e8]
    columns = {
        "ms a step": large.microseconds / 1000,
        "times that at 10M": large.microseconds / usual.microseconds,
        "share of copy bandwidth": large.bandwidth_share.map("{:.0%}".format),
        "kernels": large.kernels,
    }
    return pd.DataFrame(columns).reset_index()


_CASE = ["peer", "mode", "dtype", "leaves", "size"]
_RACE = ["case", "starts", "steps", "peer"]
TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "variants": lambda: _by_platform(_updates("variant"), _CASE, lambda rows: _span(rows.ratio)),
    "large arrays": _large_arrays,
    "compiling": lambda: _by_platform(
        _updates("leaves > 1"),
        ["leaves", "size"],
        lambda rows: _span(rows.compile_ratio),
        "compile_ratio",
    ),
    "others": lambda: _by_platform(
        _updates("not variant"), ["ours", "peer", "size"], _template("{ratio:.2f}")
    ),
    "memory": lambda: _by_platform(
        _updates("size == 16e6 and peer_bytes > 0"),
        ["ours", "peer"],
        _template("{bytes:.0f} / {peer_bytes:.0f}"),
        "bytes",
    ),
    "restarts": lambda: _by_platform(
        store.load_platforms("restarts"), _RACE, _template("{ratio:.2f} ({starts_per_second:,.0f})")
    ),
    "answers": lambda: _by_platform(
        store.load_platforms("answers"),
        ["case", "peer"],
        _template("{ratio:.2f} ({seconds:.2f} s)"),
    ),
    "training": lambda: _by_platform(
        store.load_platforms("training").replace(
            {"ours": dict.fromkeys(methods.VARIANTS, "variants")}
        ),
        ["ours", "peer", "weights"],
        lambda rows: _span(rows.ratio),
    ),
    "searches": lambda: _by_platform(
        store.load_platforms("searches"), ["case"], _template("{ratio:.2f} ({peer})")
    ),
    "growth": lambda: _by_platform(
        store.load_platforms("growth"),
        ["ten times the", "parameters", "starts", "steps"],
        _template("{time:.1f} / {memory:.1f}"),
        "starts",
    ),
    "first calls": lambda: _by_platform(
        store.load_platforms("first_calls").reset_index(names="row"),
        ["count", "case"],
        _template("{first:.1f} s, {gigabytes:.2f} GB; {later:.3f} s"),
        "row",
    ),
    "imports": lambda: _by_platform(
        store.load_platforms("imports"), ["peer"], _template("{ratio:.2f} ({seconds:.1f} s)")
    ),
}
