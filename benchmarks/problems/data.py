"""The data sets: inputs and targets, one pattern per row."""

import os
from pathlib import Path

import numpy as np
import pooch
from numpy.typing import NDArray

Array = NDArray[np.float64]
DATA = Path(__file__).parent.parent / "data"

PROBEN1_URL = (
    "https://raw.githubusercontent.com/jeffheaton/proben1/1c63a400c5811fdd924510e08ccdba631d118c96"
)
PROBEN1_FILES = {
    "building1": ("building", "2772b20fb4209cd2e9eeb1f19e388b7c85cf93bd71dec882c5954be16806bec1"),
    "cancer1": ("cancer", "5b52fa97d1db5af5f4b31563ae19c536abb500f36012623b61ec1ec149d634c9"),
    "diabetes1": ("diabetes", "861ce702681972348e0b9337485fb5c08f66616ed8eb50423498f817dd32ea1e"),
    "glass1": ("glass", "9d6181819d162c766e2924012c9654d154b45af97690286635e25d3cb75ccc88"),
    "heartac1": ("heart", "7683a58507c71fe4c0dcefdaf4c51c2d4d3bc6d640603fce4a86629121a6b8a0"),
    "thyroid1": ("thyroid", "9bb69756a08b96d8ca51823ee8ad53379b702ab5bdc21b43f44af80e68f82e97"),
}


class MissingDataError(Exception):
    """A PROBEN1 file is neither on disk nor downloadable."""


def proben1(name: str) -> tuple[Array, Array]:
    """The training patterns of a PROBEN1 set (Prechelt 1994)."""
    folder, checksum = PROBEN1_FILES[name]
    url = f"{PROBEN1_URL}/{folder}/{name}.dt"
    try:
        if directory := os.environ.get("PROBEN1_DIR"):
            path = Path(directory, f"{name}.dt")
            if pooch.file_hash(str(path)) != checksum:
                raise ValueError(f"{path} does not have the SHA-256 sum {checksum}")
        else:
            cache = pooch.os_cache("optax_rprop")
            path = Path(pooch.retrieve(url, checksum, f"{name}.dt", cache))
    except (OSError, ValueError) as error:
        raise MissingDataError(
            f"PROBEN1's {name}.dt is not available ({type(error).__name__}: {error}). Download "
            f"{url} into a folder, and set PROBEN1_DIR to that folder."
        ) from error
    lines = path.read_text().splitlines()
    header = {key: int(count) for key, count in (line.split("=") for line in lines[:7])}
    rows = np.loadtxt(lines[7:], max_rows=header["training_examples"])
    inputs = header["bool_in"] + header["real_in"]
    return rows[:, :inputs], rows[:, inputs:]


def rescale(series: Array, low: float, high: float) -> Array:
    return np.interp(series, (series.min(), series.max()), (low, high))


def sunspots(low: float = 0.2, high: float = 0.8) -> tuple[Array, Array]:
    """Each year from 1708 to 1996, and the years 1, 2, 4 and 8 before it."""
    years, spots = np.loadtxt(DATA / "sunspots_yearly.csv", delimiter=",", skiprows=1).T
    series = rescale(spots[years <= 1996], low, high)
    return np.stack([series[8 - lag : -lag] for lag in (1, 2, 4, 8)], axis=1), series[8:, None]


def lorenz(points: int = 2020, skipped: int = 0) -> tuple[Array, Array]:
    """The Lorenz system's x(t) and x(t + 0.02), by Runge-Kutta steps of 0.01."""

    def slope(point: Array) -> Array:
        x, y, z = point
        return np.array([16 * (y - x), 45.92 * x - x * z - y, x * y - 4 * z])

    dt, path = 0.01, [np.ones(3)]
    for _ in range(2 * (skipped + points)):
        k1 = slope(path[-1])
        k2 = slope(path[-1] + dt / 2 * k1)
        k3 = slope(path[-1] + dt / 2 * k2)
        k4 = slope(path[-1] + dt * k3)
        path.append(path[-1] + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4))
    series = rescale(np.array(path)[2 * skipped :: 2, :1], -0.7, 0.7)
    return series[:-1], series[1:]


def two_spirals() -> tuple[Array, Array]:
    """194 points on two interlocked spirals, with targets 1 and -1."""
    index = np.arange(97)
    angle, radius = index * np.pi / 16, 6.5 * (104 - index) / 104
    spiral = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return np.concatenate([spiral, -spiral]), np.repeat([1.0, -1.0], 97)[:, None]
