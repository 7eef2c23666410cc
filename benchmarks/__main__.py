"""With no command: trains the sunspot network with the four variants, from 100 starts."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import methods, store
from benchmarks.experiments import (
    ablation,
    assumptions,
    contest,
    curves,
    depth,
    noise,
    outside,
    paraboloids,
    random_fits,
    regressions,
    textbook,
    verdicts,
)
from benchmarks.problems.data import MissingDataError
from benchmarks.reporting import figures, pages, timings
from benchmarks.speed import (
    answers,
    first_calls,
    growth,
    imports,
    restarts,
    searches,
    training,
    updates,
)

Command = tuple[str, list[Callable[[], Any]]]
PAPER: dict[str, Command] = {
    "curves": ("Figures 4 to 7 and their rank-sum tests, under both readings", [curves.run]),
    "table1": ("Table 1", [paraboloids.table1]),
    "sweeps": ("the sweeps of eta+ and eta-", [paraboloids.sweeps]),
    "hundred": ("the paraboloid in 100 dimensions", [paraboloids.hundred]),
    "textbook": ("the claims of Neural Smithing", [textbook.run]),
}
COMMANDS: dict[str, Command] = {
    **PAPER,
    "paper": ("all of the above", [run for _, runs in PAPER.values() for run in runs]),
    "assumptions": ("the search for the settings that the sources omit", [assumptions.run]),
    "today": ("today's optimisers on the paper's tasks", [curves.today]),
    "contest": ("rotated_rprop and its peers on the suite (extra: peers)", [contest.run]),
    "fits": ("ill-conditioned regressions to six digits", [regressions.run]),
    "cutest": ("rotated_rprop and SciPy on CUTEst (extra: peers)", [outside.run]),
    "verdicts": ("whether `converged` is right on CUTEst (extra: peers)", [verdicts.run]),
    "random_fits": ("whether `converged` is right on random curve fits", [random_fits.run]),
    "depth": ("the race to a very low loss on networks (extra: peers)", [depth.run]),
    "race": ("learning curves on two held-out networks (extra: peers)", [depth.learning_curves]),
    "ablation": ("rotated_rprop without each of its parts", [ablation.run]),
    "noise": ("what mini-batches do", [noise.run]),
    "speed": (
        "every public function beside its peers, worst first (extra: peers; on a CPU, FANN)",
        [
            it.run
            for it in (answers, restarts, training, updates, searches, growth, first_calls, imports)
        ],
    ),
}

_TOO_LONG = ("leads", "spirals", "today", "race", "random_fits")  # to print
# Under JAX 0.10, this makes Table 1's tiny loop one kernel, and three times as fast.
_ONE_KERNEL_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000"


def main_job(picture: Path) -> None:
    table = curves.run(["sunspots"], list(methods.VARIANTS))["curves"]
    print(
        "Median error percentage of 100 starts, beside the paper's. Its text states a series\n"
        "scaled to [0.2, 0.8]. We fitted the range [0, 1] to its figure."
    )
    print(curves.beside_print(table).to_string(index=False, float_format="%.3f"))
    picture.parent.mkdir(parents=True, exist_ok=True)
    figures.learning_curves(table, list(methods.VARIANTS)).savefig(picture, dpi=130)
    print(f"Learning curves: {picture}")


@store.keeping_parts()
def run_command(name: str) -> None:
    began = time.perf_counter()
    if name in (*PAPER, "paper"):  # never for a race: users do not set it
        os.environ.setdefault("XLA_FLAGS", _ONE_KERNEL_LOOPS)
    for experiment in COMMANDS[name][1]:
        for title, table in experiment().items():
            store.save(title, table)
            print(f"\n{store.RESULTS / title}.csv")
            if name != "speed" and title not in _TOO_LONG:
                shown = curves.beside_print(table) if title == "curves" else table
                print(shown.to_string(index=False, float_format="%.4g"), flush=True)
    if name == "speed":
        print("\nThe peer's cost over ours, worst first:")
        print(timings.worst_first().to_string(index=False, float_format="%.2f"))
    print(
        f"Took {time.perf_counter() - began:.0f} s. `python -m benchmarks report` updates the docs."
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--picture", type=Path, default=Path("figures/sunspots.png"), help="default: %(default)s"
    )
    commands = parser.add_subparsers(dest="command", metavar="command")
    for name, (summary, _) in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    commands.add_parser("report", help="writes the stored results into docs/")
    arguments = parser.parse_args()
    try:
        if arguments.command is None:
            main_job(arguments.picture)
        elif arguments.command == "report":
            pages.write()
        else:
            run_command(arguments.command)
    except MissingDataError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from the finished parts.")


if __name__ == "__main__":
    main()
