"""Writes the stored results into the docs, between `<!-- name -->` and `<!-- end -->`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import methods, store
from benchmarks.experiments import curves, paraboloids
from benchmarks.reporting import claims, figures, standings, timings

ROOT = Path(__file__).parents[2]


TABLES: dict[str, Callable[[], Any]] = {
    "claims on networks": claims.on_networks,
    "other claims": claims.others,
    "medians": lambda: curves.beside_print(store.load("curves")),
    "rates": lambda: (
        store.load("rates").pivot(index="task", columns="reading", values="rate").reset_index()
    ),
    "today": lambda: store.load("today").groupby("task").tail(1)[["task", *methods.TODAY]],
    "printed table1": lambda: paraboloids.beside_print(store.load("table1")),
    "rotated table1": lambda: (
        store.load("table1").query("variant == 'rotated_rprop'")[["a", "steps"]].astype({"a": str})
    ),
    "speed-ups": lambda: standings.speed_ups(store.load("contest")),
    "evaluations": lambda: standings.evaluations(store.load("contest")),
    "cutest": lambda: standings.cutest(store.load("cutest")),
    "verdicts": lambda: standings.verdicts(store.load("verdicts")),
    "wrong verdicts": lambda: standings.wrong_verdicts(store.load("verdicts")),
    "random fits": lambda: standings.random_fits(store.load("random_fits")),
    "depth": lambda: standings.depth(store.load("depth")),
    "depth by network": lambda: standings.depth_by_network(store.load("depth")),
    "ablation": lambda: standings.ablation(store.load("ablation")),
    "fits": lambda: standings.regressions(store.load("fits")),
    **timings.TABLES,
}


def fill(page: str) -> str:
    def block(match: re.Match[str]) -> str:
        name = match[1]
        content = TABLES[name]() if name in TABLES else store.load(name)
        if isinstance(content, pd.DataFrame):
            content = content.to_markdown(index=False, floatfmt=".3g", intfmt=",")
            content = re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", content))
        return f"<!-- {name} -->\n{content}\n<!-- end -->"

    return re.sub(r"<!-- ([\w /-]+) -->\n.*?<!-- end -->", block, page, flags=re.DOTALL)


def write() -> None:
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(fill(page.read_text(encoding="utf-8")), encoding="utf-8")
    leads = store.load("leads").query("reading == 'stated'")
    pictures = {
        "paper": figures.learning_curves(store.load("curves"), methods.PAPER),
        "today": figures.learning_curves(store.load("today"), methods.TODAY, printed=False),
        "leads": figures.leads(leads),
        "textbook": figures.textbook(*map(store.load, ("spirals", "smoothness", "deep"))),
        "race": figures.race(store.load("race")),
        "profiles": figures.profiles(store.load("contest")),
    }
    for name, picture in pictures.items():
        picture.savefig(ROOT / "docs" / "pictures" / f"{name}.png")
