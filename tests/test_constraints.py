"""`bounds`, `fixed` and `draw_starts`, as people type them."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import qmc

import optax_rprop as rp
from tests.helpers import rosenbrock

pytestmark = pytest.mark.integration
Point = collections.namedtuple("Point", "x y")
VECTOR, PAIR, NAMED = np.ones(2), (1.0, 1.0), {"x": 1.0, "y": 1.0}


def entries(params):
    return jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(params)])


def bowl(params):
    return jnp.sum((entries(params) - 3) ** 2)


def fit(start, **options):
    result = rp.minimize(bowl, start, rp.irprop_minus(), stop_early=False, max_steps=99, **options)
    return entries(result.params)


@pytest.mark.parametrize(
    ("start", "bounds", "expected"),
    [
        (PAIR, [(0, 10), (0, 10)], [3, 3]),
        (PAIR, ((0, 10), (0, 10)), [3, 3]),
        (PAIR, ((0, 0), (1, 2)), [1, 2]),
        (PAIR, (np.zeros(2), np.array([1, 2])), [1, 2]),
        (PAIR, {0: (0, 2)}, [2, 3]),
        (VECTOR, [(0, 2), (0, 20)], [2, 3]),
        (VECTOR, [(4, None), (0, 2)], [4, 2]),
        (VECTOR, [(4, None), (None, None)], [4, 3]),
        (VECTOR, [(0, 0), (2, 2)], [2, 2]),
        (VECTOR, np.array([[0, 10], [1, 2]]), [3, 2]),
        (VECTOR, ([0, 10], [0, 10]), [3, 3]),
        (VECTOR, ([0, 1], [2, 2.5]), [2, 2.5]),
        (VECTOR, ([None, 4], [2, None]), [2, 4]),
        (VECTOR, scipy.optimize.Bounds([0, 4], [2, 9]), [2, 4]),
        (VECTOR, scipy.optimize.Bounds(ub=2), [2, 2]),
        (np.ones(3), [(0, 2), None, (4, 5)], [2, 3, 4]),
        (np.ones(1), [(0, 2)], [2]),
        (1.0, [(0, 2)], [2]),
        (NAMED, {"y": (0, 2)}, [3, 2]),
        (NAMED, ({"x": 4}, {"y": 2}), [4, 2]),
        (NAMED, (0, {"y": 2}), [3, 2]),
        (Point(1.0, 1.0), {"y": (0, 2)}, [3, 2]),
        ({"a": NAMED, "b": VECTOR}, {"a": {"x": (0, 1)}, "b": (0, [2, 9])}, [1, 3, 2, 3]),
    ],
)
def test_bounds_in_any_form(start, bounds, expected):
    assert_allclose(fit(start, bounds=bounds), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("start", "options", "message"),
    [
        (VECTOR, {"bounds": [(0, 1), (2, 3)]}, r"bounds=\(\[0, 2\], \[1, 3\]\)"),
        (PAIR, {"bounds": ((0, 1), (2, 3))}, "may be"),
        (VECTOR, {"bounds": ([0, 10], [1, 5])}, "above"),
        (VECTOR, {"bounds": (0, 1, 2)}, "where a pair should be"),
        (VECTOR, {"bounds": ([0, 0, 0], 9)}, r"shape \(3,\)"),
        (VECTOR, {"bounds": 5}, "no pair"),
        (VECTOR, {"bounds": {"x": (0, 1)}}, "one array"),
        (NAMED, {"bounds": {"z": (0, 1)}}, r"\['z'\].*\['x', 'y'\]"),
        (NAMED, {"bounds": [(0, 10), (0, 10)]}, r"\['x', 'y'\]"),
        (NAMED, {"fixed": {"x": 2.0}}, "booleans"),
        (NAMED, {"fixed": ["x"]}, "booleans"),
        (VECTOR, {"fixed": [0, 1]}, "booleans"),
        ((1.0, 1.0, 1.0), {"fixed": [True, False]}, "one entry for each"),
        ({"x": 1.0, "n": np.arange(2)}, {}, "in `args`"),
    ],
)
def test_what_is_unclear_is_refused(start, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(start, **options)


@pytest.mark.parametrize(
    ("start", "options", "expected"),
    [
        (NAMED, {"fixed": {"y": True}}, [3, 1]),
        (PAIR, {"fixed": np.array([True, False])}, [1, 3]),
        (VECTOR, {"fixed": [False, True], "bounds": (2, 2.5)}, [2.5, 1]),
        ({"a": NAMED, "b": VECTOR}, {"fixed": {"a": True, "b": [True, False]}}, [1, 1, 1, 3]),
    ],
)
def test_fixed_in_any_form(start, options, expected):
    assert_allclose(fit(start, **options), expected, atol=1e-4)


@pytest.mark.parametrize("optimizer", [None, optax.adamw(0.1, weight_decay=1e-3), optax.lbfgs()])
def test_a_fixed_entry_stays_exactly_whatever_its_derivative(optimizer):
    def loss(w):
        return (w[0] - w[2]) ** 2 + jnp.sqrt(w[1])

    start = np.array([1, 0, 0.3], np.float32)
    result = rp.minimize(loss, start, optimizer, fixed=[False, True, True])
    assert_array_equal(result.params[1:], start[1:])
    assert_allclose(result.params[0], 0.3, atol=1e-3)


def test_a_profile_fixes_another_value_in_each_start_and_a_state_keeps_it():
    starts, fixed = np.c_[np.linspace(-1, 2, 4), np.zeros(4)], [True, False]
    result = rp.multistart(rosenbrock, starts, fixed=fixed)
    assert_allclose(result.loss, (1 - starts[:, 0]) ** 2, atol=1e-6)
    assert np.all(result.converged)
    released = rp.multistart(rosenbrock, starts, fixed=[False, False], state=result.state)
    assert_allclose(released.params, 1, atol=1e-4)
    with pytest.raises(ValueError, match="one value in `params`, and another in `state`"):
        rp.multistart(rosenbrock, starts + 1, fixed=fixed, state=result.state)


@pytest.mark.parametrize(
    ("bounds", "shapes"),
    [
        ((1, 2), ()),
        (([1, 1, 1], 2), (3,)),
        ([(1, 2)] * 3, (3,)),
        (scipy.optimize.Bounds([1, 1], [2, 2]), (2,)),
        ({"a": (1, 2), "b": (np.ones((2, 3)), 2)}, {"a": (), "b": (2, 3)}),
        ((1, Point(2, [2, 2])), Point((), (2,))),
    ],
)
def test_starts_take_their_shapes_from_the_bounds(bounds, shapes):
    starts = rp.draw_starts(jax.random.key(0), 10, bounds)
    assert jax.tree.map(lambda x: x.shape[1:], starts) == shapes
    for leaf in jax.tree.leaves(starts):  # each tenth of each range holds one start
        assert_array_equal(np.sort((10 * (leaf - 1)).astype(int), axis=0).T - np.arange(10), 0)


def test_starts_are_more_even_than_a_random_latin_hypercube():
    draw = jax.jit(lambda key, upper: rp.draw_starts(key, 100, (0, upper)))
    first, second = (np.asarray(draw(jax.random.key(i), np.ones(3)), float) for i in (0, 1))
    theirs = [qmc.discrepancy(qmc.LatinHypercube(3, rng=i).random(100)) for i in range(20)]
    assert qmc.discrepancy(first) < min(theirs)
    assert np.abs(first - second).mean() > 0.1


@pytest.mark.parametrize("bounds", [(0, None), {"a": (0, np.inf)}, ({"a": 0, "b": 0}, {"a": 1})])
def test_an_open_side_cannot_be_filled(bounds):
    with pytest.raises(ValueError, match=r"open.*range in which you expect"):
        rp.draw_starts(jax.random.key(0), 4, bounds)
