"""Computes with the long axis of an array last, which is the one that a CPU vectorises.

In an ordinary network the patterns come first, and the last axis holds a handful of units.
Products and broadcasts start a transposed array, and the other rules keep it so. Each is an
identity of linear algebra. An operation with no rule gets its operands as they were written.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_rprop._support import devices

_LONG = 64  # entries: a shorter axis gains too little from filling the vector registers
_SHORT = 48  # entries: a longer last axis fills them already
_RANK = 3  # beyond it come images, whose convolutions would have to transpose back
_ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "atan", "atan2", "cbrt", "ceil", "clamp", "complex"),
    *("conj", "convert_element_type", "copy", "cos", "cosh", "div", "eq", "erf", "erfc", "exp"),
    *("exp2", "expm1", "floor", "ge", "gt", "imag", "integer_pow", "is_finite", "le", "log"),
    *("log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "one_minus_square"),
    *("or", "pow", "real", "rem", "round", "rsqrt", "select_n", "sign", "sin", "sinh", "sqrt"),
    *("square", "stop_gradient", "sub", "tan", "tanh", "xor"),
}
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"}

Axes = tuple[int, ...]
Params = dict[str, Any]


class Transposed(NamedTuple):
    """Stands for the x of which `array` is `x.transpose(order)`."""

    array: Any
    order: Axes

    @property
    def shape(self) -> Axes:
        return tuple(self.array.shape[place] for place in np.argsort(self.order))


def _held(x: Any) -> Transposed:
    return x if isinstance(x, Transposed) else Transposed(x, tuple(range(jnp.ndim(x))))


def _shape(x: Any) -> Axes:
    return x.shape if isinstance(x, Transposed) else jnp.shape(x)


def _standing_for(array: Any, order: Sequence[int]) -> Any:
    """`order` may have gaps, as after a reduction."""
    ranks = tuple(map(sorted(order).index, order))
    return array if ranks == tuple(range(len(ranks))) else Transposed(array, ranks)


def _places(axes: Sequence[int], order: Axes) -> Axes:
    return tuple(map(order.index, axes))


def _in_order(x: Any, order: Sequence[int]) -> Any:
    array, held = _held(x)
    if held in ((), tuple(order)):
        return array
    transpose = functools.partial(jax.lax.transpose, permutation=_places(order, held))
    nonunit_axes = [[axis for axis in it if _shape(x)[axis] > 1] for it in (held, order)]
    is_tall = _best_order(_shape(x)) != tuple(sorted(order))
    if isinstance(x, Transposed) and is_tall and nonunit_axes[0] != nonunit_axes[1]:
        copy = functools.partial(_call_unfused, transpose)
        return jax.lax.platform_dependent(array, cpu=copy, default=transpose)
    return transpose(array)


def _call_unfused(function: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    """Returns `function(array)` in a buffer of its own. XLA fuses nothing across a branch.

    A transpose is otherwise a view of its operand. Under JAX 0.10.2, a kernel that reads both
    may overwrite the operand in place while it still needs the view.
    """
    is_true = jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.cond(is_true, function, lambda x: jnp.zeros_like(function(x)), array)


def as_written(x: Any) -> Any:
    return _in_order(x, sorted(x.order)) if isinstance(x, Transposed) else x


def _best_order(shape: Sequence[int]) -> Axes:
    axes = tuple(range(len(shape)))
    if not 2 <= len(shape) <= _RANK or max(shape) < _LONG or shape[-1] > _SHORT:
        return axes
    longest = int(np.argmax(shape))
    return (*axes[:longest], *axes[longest + 1 :], longest)


def _elementwise(primitive: Any, operands: list[Any], params: Params) -> Any:
    order = _best_order(np.broadcast_shapes(*map(_shape, operands)))
    return _standing_for(primitive.bind(*(_in_order(x, order) for x in operands), **params), order)


def _reduction(primitive: Any, operands: list[Any], params: Params) -> Any:
    (array, order), reduced = operands[0], params["axes"]
    result = primitive.bind(array, **params | {"axes": tuple(sorted(_places(reduced, order)))})
    return _standing_for(result, [axis for axis in order if axis not in reduced])


def _along_an_axis(primitive: Any, operands: list[Any], params: Params) -> Any:
    order = next(x.order for x in operands if isinstance(x, Transposed))
    key = "dimension" if primitive.name == "concatenate" else "axis"
    arrays = (_in_order(x, order) for x in operands)
    results = primitive.bind(*arrays, **params | {key: order.index(params[key])})
    return jax.tree.map(lambda x: Transposed(x, order), results)


def _window(primitive: Any, operands: list[Any], params: Params) -> Any:
    """Each parameter has an entry per axis."""
    array, order = _held(operands[0])
    params = {key: it and tuple(it[axis] for axis in order) for key, it in params.items()}
    return _standing_for(primitive.bind(array, *operands[1:], **params), order)


def _transpose(primitive: Any, operands: list[Any], params: Params) -> Any:
    array, order = _held(operands[0])
    return _standing_for(array, _places(order, tuple(params["permutation"])))


def _broadcast(primitive: Any, operands: list[Any], params: Params) -> Any:
    shape, targets = params["shape"], tuple(params["broadcast_dimensions"])
    order = _best_order(shape)
    # A constant along the long axis is as cheap in any order, so its user chooses.
    if not order or shape[order[-1]] not in _shape(operands[0]):
        order = tuple(sorted(order))
    places = _places(targets, order)
    array = _in_order(operands[0], np.argsort(places).tolist())
    changed = {
        "shape": tuple(shape[axis] for axis in order),
        "broadcast_dimensions": tuple(sorted(places)),
    }
    return _standing_for(primitive.bind(array, **params | changed), order)


def _bind_with_fast_precision(primitive: Any, operands: list[Any], params: Params) -> Any:
    """Binds with the default precision on a CPU, where that is exact and the highest is slow."""
    if params.get("precision") != (jax.lax.Precision.HIGHEST,) * 2 or not devices.is_cpu():
        return primitive.bind(*operands, **params)
    return jax.lax.platform_dependent(
        *operands,
        cpu=functools.partial(primitive.bind, **params | {"precision": None}),
        default=functools.partial(primitive.bind, **params),
    )


def _product(primitive: Any, operands: list[Any], params: Params) -> Any:
    """The result's axes are the batch axes, then those that each operand keeps."""
    summed, batch = map(list, params["dimension_numbers"])
    shape, arrays, kept = [_shape(operands[0])[axis] for axis in batch[0]], [], []
    for side, x in enumerate(operands):
        array, order = _held(x)
        free = [axis for axis in sorted(order) if axis not in (*summed[side], *batch[side])]
        kept.append([len(shape) + free.index(axis) for axis in order if axis in free])
        shape += [_shape(x)[axis] for axis in free]
        summed[side], batch[side] = _places(summed[side], order), _places(batch[side], order)
        arrays.append(array)
    way = -1 if kept[1] and _best_order(shape)[-1] in kept[0] else 1
    params = params | {"dimension_numbers": (tuple(summed[::way]), tuple(batch[::way]))}
    if isinstance(params["precision"], tuple):
        params["precision"] = params["precision"][::way]
    first, second = kept[::way]
    result = _bind_with_fast_precision(primitive, arrays[::way], params)
    return _standing_for(result, [*range(len(batch[0])), *first, *second])


_STARTS = {"dot_general": _product, "broadcast_in_dim": _broadcast, "transpose": _transpose}
_RULES = {
    **_STARTS,
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("concatenate", "split"), _along_an_axis),
    **dict.fromkeys(("slice", "pad"), _window),
}
# The parameters that each rule needs. Any other must be `None` or independent of the layout.
_REQUIRED_PARAMS: dict[Callable[..., Any], list[set[str]]] = {
    _product: [{"dimension_numbers", "precision"}],
    _broadcast: [{"shape", "broadcast_dimensions"}],
    _transpose: [{"permutation"}],
    _elementwise: [set()],
    _reduction: [{"axes"}],
    _along_an_axis: [{"dimension"}, {"axis", "sizes"}],
    _window: [{"start_indices", "limit_indices", "strides"}, {"padding_config"}],
}
_LAYOUT_INDEPENDENT_PARAMS = {
    *("accuracy", "new_dtype", "out_dtype", "preferred_element_type"),
    *("rounding_method", "weak_type", "y"),
}


def _is_supported(rule: Callable[..., Any], params: Params) -> bool:
    """Returns false if `params` has a sharding, or a name that a later JAX added or changed."""
    used = {name for name, value in params.items() if value is not None}
    used -= _LAYOUT_INDEPENDENT_PARAMS
    return any(used <= required <= params.keys() for required in _REQUIRED_PARAMS[rule])


def bind(primitive: Any, operands: list[Any], params: Params) -> Any:
    """`primitive.bind`, but for rounding. Operands and results may be `Transposed`."""
    rules = _RULES if any(isinstance(x, Transposed) for x in operands) else _STARTS
    rule = rules.get(primitive.name)
    if rule and _is_supported(rule, params):
        return rule(primitive, operands, params)
    return bind_as_written(primitive, operands, params)


def bind_as_written(primitive: Any, operands: list[Any], params: Params) -> Any:
    return _bind_with_fast_precision(primitive, list(map(as_written, operands)), params)
