"""The results of the default's races, as the docs show them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean

from benchmarks import methods

_LBFGS = ["optax.lbfgs", "optax.lbfgs, long"]
_HALVES = {False: "development", True: "held out"}


def speed_ups(contest: pd.DataFrame) -> pd.DataFrame:
    """Geometric means of the rival's cost over that of `rotated_rprop`."""

    def summarise(rows: pd.DataFrame) -> dict[str, float]:
        spent = rows.pivot(index="problem", columns="method", values="evaluations")
        time = rows.pivot(index="problem", columns="method", values="seconds")
        kind = rows.groupby("problem").kind.first()
        ratio = spent.div(spent[methods.ROTATED], axis=0)
        clock = (
            time[["iRprop+", *_LBFGS, "SciPy BFGS", "SciPy L-BFGS-B"]].min(axis=1)
            / time[methods.ROTATED]
        )
        return {
            "iRprop+, networks and paraboloids": gmean(
                ratio["iRprop+"][kind.isin(["network", "paraboloid"])]
            ),
            "iRprop+, all problems": gmean(ratio["iRprop+"]),
            "iRprop+, worst problem": ratio["iRprop+"].min(),
            "The better optax.lbfgs, networks": gmean(ratio[_LBFGS].min(axis=1)[kind == "network"]),
            "SciPy BFGS, up to 300 parameters": gmean(ratio["SciPy BFGS"].dropna()),
            "tuned SOAP, above 1,000 parameters": gmean(ratio["SOAP"].dropna()),
            "tuned Adam, all problems": gmean(ratio["Adam"]),
            "Seconds: the fastest of iRprop+, optax.lbfgs and SciPy, all problems": gmean(clock),
            "Seconds: the same, networks": gmean(clock[kind == "network"]),
            "(with_momentum over iRprop+, all problems)": gmean(
                spent["iRprop+"] / spent["with_momentum"]
            ),
        }

    groups = {
        "development": contest[~contest.held_out],
        "held out": contest[contest.held_out],
        "all": contest,
    }
    return pd.DataFrame({k: summarise(rows) for k, rows in groups.items()}).reset_index(
        names="Against"
    )


def evaluations(table: pd.DataFrame) -> pd.DataFrame:
    spent = table.evaluations.map("{:.0f}".format)
    table = table.assign(spent=spent.where(table.evaluations < table.budget, ">" + spent))
    wide = table.pivot(index=["held_out", "problem", "size"], columns="method", values="spent")
    wide = wide[[methods.ROTATED, *wide.columns.drop(methods.ROTATED)]]
    return wide.fillna("").reset_index()


def cutest(table: pd.DataFrame) -> pd.DataFrame:
    def summarise(rows: pd.DataFrame) -> pd.Series:
        ratio = (rows.peer / rows.ours)[np.isfinite(rows.peer + rows.ours)]
        solved = " / ".join(str(np.isfinite(rows[side]).sum()) for side in ("ours", "peer"))
        return pd.Series(
            {"problems": len(rows), "solved, ours / peer": solved, "speed-up": gmean(ratio)}
        )

    groups = table.assign(half=table.held_out.map(_HALVES)).groupby(["group", "half"], sort=False)
    return groups.apply(summarise).reset_index()


def depth(table: pd.DataFrame) -> pd.DataFrame:
    """Geometric means. `worst` is the lowest over networks and marks, of the starts' mean."""

    def summarise(rows: pd.DataFrame) -> pd.Series:
        means = rows.groupby(["network", "mark"]).ratio.agg(gmean)
        clock = rows.clock.dropna()
        return pd.Series(
            {
                "speed-up": gmean(means),
                "worst": means.min(),
                "by the clock": f"{gmean(clock):.3g}" if len(clock) else "",
            }
        )

    table = table.assign(half=table.held_out.map(_HALVES), networks=table.kind)
    return table.groupby(["networks", "half"], sort=False).apply(summarise).reset_index()


def depth_by_network(table: pd.DataFrame) -> pd.DataFrame:
    rows = ["held_out", "network", "size", "peer"]
    means = table.groupby([*rows, "mark"]).ratio.agg(gmean).map("{:.2f}".format).unstack()
    clock = table.dropna(subset="clock").groupby(rows).clock.agg(gmean)
    means["by the clock"] = clock.map("{:.2f}".format)
    return means.fillna("").sort_index(level=["held_out", "size"]).reset_index()


def ablation(table: pd.DataFrame) -> pd.DataFrame:
    by_part = table.set_index("problem").T
    return by_part.assign(mean=gmean(by_part, axis=1)).round(2).reset_index(names="without")


def regressions(table: pd.DataFrame) -> pd.DataFrame:
    cells = {
        method: table[method].map("{:.0%}".format)
        + table[f"{method}, evaluations"].map(" ({:.0f})".format)
        for method in ("default", "SciPy BFGS", "Levenberg-Marquardt")
    }
    return pd.DataFrame({"fit": table.fit, **cells})


def _by_half(table: pd.DataFrame, more: Callable[[pd.DataFrame], dict[str, Any]]) -> pd.DataFrame:
    """How often the verdict was right, and `more` about the converged runs."""

    def summarise(rows: pd.DataFrame) -> pd.Series:
        converged, solved = rows[rows.status == "converged"], rows[rows.gain <= 1]
        counts = {
            "runs": len(rows),
            "solved": len(solved),
            "of those, converged": f"{(solved.status == 'converged').mean():.1%}",
            "converged, not solved": int((converged.gain > 1).sum()),
        }
        return pd.Series(counts | more(converged))

    halves = table.assign(half=table.held_out.map(_HALVES))
    return halves.groupby(["precision", "half"]).apply(summarise).reset_index()


def verdicts(table: pd.DataFrame) -> pd.DataFrame:
    return _by_half(
        table,
        lambda runs: {
            "cost, to rounding": (runs.evaluations / runs.to_rounding).median(),
            "cost, to the tolerance": (runs.evaluations / runs.to_tolerance).median(),
        },
    )


def random_fits(table: pd.DataFrame) -> pd.DataFrame:
    return _by_half(table, lambda runs: {"largest gain, in tolerances": runs.gain.max()})


def wrong_verdicts(table: pd.DataFrame) -> pd.DataFrame:
    wrong = table[(table.status == "converged") != (table.gain <= 1)]
    names = wrong.groupby(["status", "precision"]).problem.agg(", ".join)
    return names.reset_index(name="problems")
