"""Verdicts on fits that are at the edge of what float32 can resolve."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optax_rprop as rp


def fits(loss, start, spread=0.2, count=20, **options):
    """Rounding decides which starts go wrong, so one alone would hide a fault."""
    factors = np.random.default_rng(0).uniform(1 - spread, 1 + spread, (count, len(start)))
    return [rp.minimize(loss, factor * start, **options) for factor in factors]


def test_a_valley_too_flat_for_float32_is_not_converged():
    """CUTEst's HATFLDFL falls to 6.016e-5 as its parameters run off, and float32 loses the way."""

    def loss(w):
        return jnp.sum((w[0] + w[1] * w[2] ** np.arange(1, 4) - np.array([32, 56, 99]) / 1000) ** 2)

    result = rp.minimize(loss, np.array([1.2, -1.2, 0.98], np.float32))
    assert result.loss > 6.02e-5
    assert not result.converged
    assert "64-bit" in result.message


def test_a_parameter_far_below_its_start_is_not_taken_for_zero():
    """NIST's MGH10 has its minimum at 87.946. On the way, the first parameter falls to 1e-6."""
    x = np.arange(50, 126, 5)
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744]
    y = np.array([*y, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872])

    def loss(b):
        return jnp.sum((y - 0.01 * b[0] * jnp.exp(1000 * b[1] / (x + 100 * b[2]))) ** 2)

    results = fits(loss, [200, 400, 250], spread=0.1)
    elsewhere = [result for result in results if result.loss > 1.05 * 87.946]  # 1 % is rounding
    assert len(elsewhere) <= 2
    assert not any(result.converged for result in elsewhere)


def test_a_ratio_of_two_small_parameters_is_not_taken_for_a_minimum():
    """CUTEst's PALMER3A has its minimum at 0.0204315, and a valley at 3.5 where b, c < 1e-4."""
    x = np.radians([0, 10, 20, 30, 40, 43.919, 50, 60, 70, 80, 90, 95])
    y = [9.8919, 8.5519, 5.5191, 2.3029, 0.2177, 0, 0.59447, 4.6547, 13.4575, 28.2034, 50.46046]
    squares, y = np.r_[x, x[1:]] ** 2, np.r_[y, 64.87939, y[1:], 64.87939]

    def loss(w):
        return jnp.sum((jnp.polyval(w[3::-1], squares) + w[4] / (w[5] + squares) - y) ** 2)

    results = fits(loss, np.ones(6), bounds=(np.r_[4 * [-np.inf], 1e-5, 1e-5], np.inf))
    converged = [result.loss for result in results if result.converged]
    assert len(converged) >= 10
    assert_allclose(converged, 0.0204315, rtol=1e-3)


def test_noise_in_the_gradient_is_not_taken_for_curvature():
    """CUTEst's PFIT2LS has a minimum of zero. Inconsistent rounding stalls runs near 1e-5."""

    def loss(w):
        a, r, h = w
        first, second = a * r * h, a * (a + 1) * r * h * h
        f = first - second / 2 - r * (1 - (1 + h) ** -a) + 80 / 3
        g = first * (1 - (1 + h) ** -(a + 1)) - second + 544 / 9
        return f**2 + g**2 + (second * (1 - (1 + h) ** -(a + 2)) - 640 / 9) ** 2

    results = fits(loss, [2.2, 2.9, 1.9], max_steps=3000)
    assert sum(result.converged for result in results) >= 18
    assert max(result.loss for result in results) < 1e-6


def test_a_quartic_wall_does_not_widen_the_tolerance():
    """CUTEst's MEXHAT has its minimum at -0.04001."""

    def loss(w):
        return (
            1e5 * (1e4 * (w[1] - w[0] ** 2) ** 2 + (w[0] - 1) ** 2 - 0.02) ** 2
            - 2 * (w[0] - 1) ** 2
        )

    converged = [result.loss for result in fits(loss, [0.86, 0.72]) if result.converged]
    assert len(converged) >= 10
    assert_allclose(converged, -0.04001, rtol=2e-4)


X = np.linspace(1, 2, 50)
CLOSE_FITS = {
    "flat and curved": (lambda p: p[0] * p[1] * np.sin(3 * X) + p[2], [2, 3, 1]),
    "narrow and curved": (lambda p: p[0] * jnp.exp(-p[1] / (250 + 40 * X)), [1e5, 3000]),
    "narrow and straight": (lambda p: jnp.polyval(p, X + 1), [1, -2, 3, 5]),
}


@pytest.mark.parametrize("name", CLOSE_FITS)
def test_a_close_fit_in_a_valley_is_converged(name):
    predict, truth = CLOSE_FITS[name]
    exact = np.asarray(predict(np.array(truth, float)))
    noise = 1e-5 * np.ptp(exact) * np.random.default_rng(0).normal(size=len(X))
    results = fits(lambda p: jnp.sum((predict(p) - (exact + noise)) ** 2), truth, count=100)
    # Along an exactly flat direction, rounding makes about 9 % of the checks inconclusive.
    min_converged_count = 82 if name == "flat and curved" else 90
    assert sum(result.converged for result in results) >= min_converged_count
    assert max(result.loss for result in results) < 1.1 * np.sum(noise**2)
