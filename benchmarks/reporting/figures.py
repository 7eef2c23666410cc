"""Draws the result tables."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.experiments import curves, paraboloids
from benchmarks.experiments.textbook import EPOCHS
from benchmarks.methods import STYLES


def _panels(count: int, height: float = 3.6) -> tuple[Figure, Any]:
    columns = min(count, 3 if count == 3 else 2)
    rows = -(-count // columns)
    size = (10.5 if count > 1 else 6.5, height * rows + 0.5)
    figure, axes = plt.subplots(
        rows, columns, figsize=size, dpi=80, layout="constrained", squeeze=False
    )
    return figure, axes.ravel()


def _legend(figure: Figure, axis: Any, note: str | None = None) -> Figure:
    entries = axis.get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=7, frameon=False, title=note)
    return figure


def _title(reading: str, task: str) -> str:
    return f"Figure {curves.TASKS[task].figure}: {task}, {reading} reading"


def learning_curves(table: pd.DataFrame, shown: list[str], printed: bool = True) -> Figure:
    """A panel per task and reading. If there are two readings, they stand side by side."""
    groups = table.sort_values("task", key=_by_figure, kind="stable").groupby(
        ["task", "reading"], sort=False
    )
    figure, axes = _panels(len(groups), 3.2)
    for axis, ((task, reading), rows) in zip(axes, groups, strict=False):
        paper = curves.printed().query("task == @task and method in @shown")
        for method in shown:
            axis.plot(rows.propagations, rows[method], label=method, **STYLES[method])
            dots = paper[printed & (paper.method == method)]
            axis.plot(dots.propagations, dots.printed, "o", ms=4, color=STYLES[method]["color"])
        # The range is the same for both readings, and leaves out the steep beginning.
        late = table[(table.task == task) & (12 * table.propagations >= rows.propagations.max())]
        floor, top = min(late[shown].min().min(), paper.printed.min()), late[shown].iloc[0].median()
        if task == "lorenz":
            axis.set(yscale="log", ylim=(floor / 1.5, 20))
        else:
            axis.set_ylim(floor - 0.08 * (top - floor), top + 0.6 * (top - floor))
        if task == "lorenz" and "BFGS" in shown:
            inset = axis.inset_axes((0.56, 0.58, 0.42, 0.33), yscale="log")
            inset.set_title("means", fontsize=9, pad=2)
            inset.tick_params(labelsize=8)
            for method in ("iRprop+", "BFGS"):
                inset.plot(rows.propagations, rows[f"{method} mean"], **STYLES[method])
        title = _title(reading, task) if printed else task
        axis.set(title=title, xlabel="propagations", ylabel="median error percentage")
    return _legend(figure, axes[0], "dots: read from the paper's figures" if printed else None)


def _by_figure(tasks: pd.Series) -> pd.Series:
    return tasks.map(lambda task: curves.TASKS[task].figure)


def race(table: pd.DataFrame) -> Figure:
    figure, axes = _panels(table.network.nunique())
    for axis, (network, rows) in zip(axes, table.groupby("network", sort=False), strict=True):
        for method in rows.columns.drop(["network", "evaluations"]):
            axis.semilogy(rows.evaluations, rows[method], label=method, **STYLES[method])
        axis.set(title=network, xlabel="gradient evaluations", ylabel="lowest loss so far")
    return _legend(figure, axes[0])


def leads(table: pd.DataFrame) -> Figure:
    figure, axes = _panels(table.task.nunique(), 4.4)
    meanings = {
        "first is lower": "#332288",
        "no difference at 5 %": "#EEEEEE",
        "second is lower": "#DDCC77",
    }
    for axis, (task, rows) in zip(axes, table.groupby("task", sort=False), strict=False):
        image = [["+.-".index(mark) for mark in lead] for lead in rows.lead]
        extent = (0, 10 * len(image[0]), len(image) - 0.5, -0.5)
        colors = ListedColormap(list(meanings.values()))
        axis.imshow(
            image, colors, vmin=0, vmax=2, aspect="auto", extent=extent, interpolation="none"
        )
        axis.set_yticks(range(len(rows)), rows["first"] + " / " + rows["second"], fontsize=9)
        axis.set(title=task, xlabel="propagations")
    patches = [Patch(color=color, label=label) for label, color in meanings.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _lines(axis: Any, table: pd.DataFrame, by: str, x: str, y: str, **labels: Any) -> None:
    for method, rows in table.sort_values(x).groupby(by):
        axis.plot(rows[x], rows[y], label=method, **STYLES[str(method)])
    axis.set(**labels)


def paraboloid_steps(table1: pd.DataFrame, hundred: pd.DataFrame) -> Figure:
    figure, axes = _panels(2)
    for axis, table, title in zip(
        axes, (table1, hundred), ("Table 1: n = 2", "n = 100"), strict=True
    ):
        _lines(axis, table, "variant", "a", "steps", title=title, xscale="log", yscale="log")
        axis.set(xlabel="axis ratio a", ylabel="mean steps to an error of 1e-6")
        axis.tick_params("x", which="minor", labelbottom=False)  # they overlap within one decade
        axis.xaxis.set_major_formatter("{x:g}")
    axes[1].set_xticks(hundred.a.unique())
    for method, dots in paraboloids.printed().groupby("variant"):
        axes[0].plot(dots.a, dots.steps, "o", ms=4, color=STYLES[str(method)]["color"])
    return _legend(figure, axes[0], "dots: printed")


def sweeps(table: pd.DataFrame) -> Figure:
    figure, axes = _panels(2)
    ylabel = "mean steps at a = 10"
    for axis, varied, fixed, at in zip(
        axes, ("eta_plus", "eta_minus"), ("eta_minus", "eta_plus"), (0.5, 1.2), strict=True
    ):
        rows = table[table[fixed] == at]
        _lines(
            axis,
            rows,
            "variant",
            varied,
            "steps",
            title=f"{fixed} = {at}",
            xlabel=varied,
            ylabel=ylabel,
        )
    return _legend(figure, axes[0])


def textbook(spirals: pd.DataFrame, smoothness: pd.DataFrame, deep: pd.DataFrame) -> Figure:
    figure, axes = _panels(3)
    for (first, cap), rows in spirals.groupby(["initial_step_size", "max_step_size"], sort=False):
        # A run that failed counts as solved beyond the right edge.
        axes[0].ecdf(rows.epochs.fillna(2 * EPOCHS), label=f"{first:g}, {cap:g}")
    axes[0].set(title="Two spirals", xlabel="epochs", ylabel="share solved", xlim=(0, EPOCHS))
    axes[0].locator_params("x", nbins=3)
    axes[0].legend(title="first and largest step", fontsize=8, frameon=False)
    axes[1].semilogx(smoothness.max_step_size, smoothness.roughness, marker="o", **STYLES["Rprop+"])
    axes[1].set(title="Sunspots", xlabel="max_step_size", ylabel="summed rises of log error")
    _lines(axes[2], deep, "method", "layer", "moved", title="Nine layers", yscale="log")
    axes[2].set(xlabel="layer, from the input", ylabel="mean change of a weight")
    axes[2].legend(frameon=False)
    return figure


def profiles(table: pd.DataFrame) -> Figure:
    """Dolan and Moré's profiles, each method over the problems that it entered."""
    figure, axes = _panels(2)
    factors = np.geomspace(1, 50, 300)
    for axis, (held_out, rows) in zip(axes, table.groupby("held_out"), strict=False):
        spent = rows.evaluations.where(rows.evaluations < rows.budget, np.inf)
        for method, ratios in (spent / spent.groupby(rows.problem).transform("min")).groupby(
            rows.method
        ):
            share = np.mean(ratios.to_numpy()[:, None] <= factors, axis=0)
            axis.semilogx(factors, share, label=method, **STYLES[str(method)])
        axis.set(title="Held-out problems" if held_out else "Development problems")
        axis.set(
            xlabel="gradient evaluations, over the best method's", ylabel="share of problems solved"
        )
    return _legend(figure, axes[0])
