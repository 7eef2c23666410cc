"""The sources' claims, each checked against the result tables."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks import store
from benchmarks.experiments.curves import READINGS
from benchmarks.methods import PAPER

Claim = tuple[str, bool, str]
OLD, NEW = ["Rprop+", "Rprop-"], ["iRprop+", "iRprop-"]
END = 2000
_AGREEING = 0.75  # of the rank-sum tests: the paper's claims allow for stretches without a lead

# Task, method, its rivals, + for lower or . for no difference, and the span in propagations.
LEADS = [
    ("diabetes1", "iRprop+", ["iRprop-", *OLD, "CG"], "+", 100, END),
    ("diabetes1", "iRprop+", ["BFGS"], "+", 100, 600),
    ("diabetes1", "BFGS", ["iRprop+"], "+", 1200, END),
    ("diabetes1", "iRprop-", OLD, ".", 100, END),
    ("cancer1", "iRprop+", ["Rprop+"], ".", 100, END),
    ("cancer1", "iRprop+", ["iRprop-", "Rprop-", "CG"], "+", 100, END),
    ("cancer1", "Rprop+", ["iRprop-", "Rprop-", "CG", "Quickprop"], "+", 100, END),
    ("cancer1", "iRprop-", ["Rprop-"], ".", 100, END),
    ("cancer1", "iRprop+", ["BFGS"], "+", 100, 400),
    ("cancer1", "BFGS", ["iRprop+"], "+", 800, END),
    *(("sunspots", name, PAPER[2:], "+", 100, 1000) for name in NEW),
    ("sunspots", "iRprop+", ["iRprop-"], ".", 100, 1000),
    *(("lorenz", name, [*OLD, "CG"], "+", 100, 1000) for name in NEW),
    ("lorenz", "iRprop+", ["BFGS"], "+", 20, 200),
    ("lorenz", "BFGS", NEW, "+", 400, 1000),
    *(
        claim
        for task, end in [
            ("diabetes1", END),
            ("cancer1", END),
            ("sunspots", 1000),
            ("lorenz", 1000),
        ]
        for claim in [
            (task, "iRprop+", ["Quickprop"], "+", 100, end),
            (task, "BFGS", ["CG", "Quickprop"], "+", 400, end),
        ]
    ),
]


def _networks(reading: str) -> Iterator[Claim]:
    leads, tests = {}, store.load("leads").query("reading == @reading")
    for _, task, first, second, lead in tests.itertuples(index=False):
        leads[task, first, second] = lead
        leads[task, second, first] = lead.translate(str.maketrans("+-", "-+"))
    for task, method, rivals, mark, start, end in LEADS:
        spans = {rival: leads[task, method, rival][start // 10 : end // 10 + 1] for rival in rivals}
        shares = {rival: span.count(mark) / len(span) for rival, span in spans.items()}
        verb = "beats" if mark == "+" else "ties with"
        yield (
            f"{task}, {start} to {end}: {method} {verb} {', '.join(rivals)}",
            min(shares.values()) >= _AGREEING,
            ", ".join(f"{share:.0%}" for share in shares.values()),
        )
    last = store.load("curves").query("task == 'lorenz' and reading == @reading").iloc[-1]
    ratio = last["BFGS mean"] / last["iRprop+ mean"]
    yield "lorenz: outliers put BFGS's mean above iRprop+'s", ratio > 1, f"{ratio:.2g} times"


def _paraboloids() -> Iterator[Claim]:
    table = store.load("table1").pivot(index="a", columns="variant")
    steps, norms = table["steps"], table["mean_step_norm"].loc[1000]
    gain = steps.loc[1000, OLD].mean() / steps.loc[1000, NEW].mean()
    yield "For large a, the new variants are about 2.5 times faster", 2 < gain < 3, f"{gain:.2f}"
    longer = norms[NEW].mean() / norms[OLD].mean()
    yield "They take larger steps", longer > 1, f"{longer:.2f} times"
    power = np.log2(steps.loc[1000, "iRprop+"] / steps.loc[500, "iRprop+"])
    yield "Steps grow with the square of a", abs(power - 2) < 0.1, f"exponent {power:.2f}"
    winner = steps.loc[3, OLD + NEW].idxmin()
    yield "At a = 3 an original variant is fastest", winner in OLD, f"{winner} is"
    for claim, name, keys, kept in [
        ("n = 100, a > 3: both new variants beat both old", "hundred", ["a"], "a > 3"),
        (
            "For every eta, both new variants beat both old",
            "sweeps",
            ["eta_minus", "eta_plus"],
            "steps > 0",
        ),
    ]:
        steps = store.load(name).query(kept).pivot(index=keys, columns="variant", values="steps")
        wins = steps[NEW].max(axis=1) < steps[OLD].min(axis=1)
        yield claim, bool(wins.all()), f"{wins.sum()} of {len(wins)} settings"
    best = tuple(map(float, steps.min(axis=1).idxmin()))
    yield "The best etas are 0.7 and 1.2", best == (0.7, 1.2), f"{best}"


def _textbook() -> Iterator[Claim]:
    spirals, smooth, deep = map(store.load, ("spirals", "smoothness", "deep"))
    runs = spirals.groupby(["initial_step_size", "max_step_size"], sort=False).epochs
    solved, epochs = (runs.count() / runs.size()).iloc[0], runs.mean().iloc[0]
    claim = "Two spirals: 19 of 20 runs succeed, in 4,987 epochs"
    yield claim, solved >= 0.8, f"{solved:.0%}, in {epochs:,.0f}"
    spread = runs.mean().iloc[1:].max() / runs.mean().iloc[1:].min()
    yield (
        "First steps from 1e-5 to 0.01 give similar results",
        spread < 2,
        f"within {spread:.2f} times",
    )
    small, large = smooth.set_index("max_step_size").roughness[[1, 50]]
    yield "A cap of 1 is smoother than 50", small < large, f"roughness {small:.2f}, {large:.2f}"
    first = deep[deep.layer == 1].set_index("method").moved
    ratio = first["Rprop+"] / first["backpropagation"]
    yield (
        "Rprop trains early layers, backpropagation does not",
        ratio > 10,
        f"{ratio:.2g} times the change",
    )


def _verdicts(claims: Iterator[Claim]) -> dict[str, str]:
    return {claim: f"{'yes' if holds else '**no**'}: {found}" for claim, holds, found in claims}


def on_networks() -> pd.DataFrame:
    table = pd.DataFrame({reading: _verdicts(_networks(reading)) for reading in READINGS})
    return table.reset_index(names="Claim")


def others() -> pd.DataFrame:
    verdicts = _verdicts(_paraboloids()) | _verdicts(_textbook())
    return pd.DataFrame(verdicts.items(), columns=["Claim", "Reproduced"])
