"""Formulas that scientists fit to data, in raw units. Each works with NumPy and with JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.problems.data import Array


class Formula(NamedTuple):
    predict: Callable[[Any, Any, Any], Any]  # of the array module, the parameters and x
    typical: list[float]  # parameters
    x: Array


def _decays(xp: Any, p: Any, x: Any) -> Any:
    return xp.exp(-x[:, None] * p[1::2]) @ p[::2]


def _peaks(xp: Any, p: Any, x: Any) -> Any:
    return xp.exp(-(((x[:, None] - p[1::3]) / p[2::3]) ** 2)) @ p[::3]


def _span(first: float, last: float) -> Array:
    return np.linspace(first, last, 50)


DEVELOPMENT = {
    "two decays": Formula(_decays, [5, 0.4, 3, 1.5], _span(0, 8)),
    "three decays": Formula(_decays, [1, 1, 2, 3, 3, 6], _span(0, 1.2)),
    "quintic": Formula(
        lambda xp, p, x: xp.polyval(p, x), [1e-3, -0.02, 0.1, 1, -4, 9], _span(1, 9)
    ),
    "power law": Formula(lambda _, p, x: p[0] * x ** p[1] + p[2], [40, 0.3, 100], _span(20, 60)),
    "Arrhenius": Formula(lambda xp, p, x: p[0] * xp.exp(-p[1] / x), [1e5, 3000], _span(290, 330)),
    "product": Formula(lambda xp, p, x: p[0] * p[1] * xp.sin(x) + p[2], [2, 3, 1], _span(0, 6)),
    "two peaks": Formula(_peaks, [10, 1, 2, 6, -1, 3], _span(-6, 6)),
    "rational": Formula(
        lambda _, p, x: (p[0] + p[1] * x + p[2] * x**2) / (1 + p[3] * x + p[4] * x**2),
        [1, 0.3, 2e-3, 0.02, 1e-4],
        _span(0, 300),
    ),
}
HELD_OUT = {
    "Hill": Formula(
        lambda _, p, x: p[0] + p[1] / (1 + (p[2] / x) ** p[3]), [5, 90, 40, 1.5], _span(1, 30)
    ),
    "stretched decay": Formula(
        lambda xp, p, x: p[0] * xp.exp(-((x / p[1]) ** p[2])) + p[3], [8, 20, 0.7, 1], _span(1, 25)
    ),
    "Gompertz": Formula(
        lambda xp, p, x: p[0] * xp.exp(-p[1] * xp.exp(-p[2] * x)), [900, 6, 0.05], _span(0, 25)
    ),
    "Antoine": Formula(lambda _, p, x: p[0] - p[1] / (p[2] + x), [8, 1700, 230], _span(10, 90)),
    "two binding sites": Formula(
        lambda _, p, x: p[0] * x / (p[1] + x) + p[2] * x / (p[3] + x), [3, 2, 7, 15], _span(0.5, 40)
    ),
    "Morse": Formula(
        lambda xp, p, x: p[0] * (1 - xp.exp(-p[1] * (x - p[2]))) ** 2 + p[3],
        [0.2, 1, 1.4, -1.2],
        _span(1, 3),
    ),
    "thermistor": Formula(
        lambda xp, p, x: 1 / (p[0] + p[1] * xp.log(x) + p[2] * xp.log(x) ** 3),
        [1e-3, 2e-4, 1e-7],
        _span(2e3, 3e4),
    ),
    "peak on a slope": Formula(
        lambda _, p, x: p[0] / (1 + ((x - p[1]) / p[2]) ** 2) + p[3] + p[4] * x,
        [50, 10, 8, 20, 0.5],
        _span(0, 20),
    ),
}
FORMULAS = DEVELOPMENT | HELD_OUT
