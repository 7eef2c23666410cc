"""Splits a jaxpr into a `Program`, which holds no data, and its constants.

Two programs are equal if they compute the same from the same constants. What
cannot be taken out of a program is compared by value, so that at worst it compiles again.
"""

import dataclasses
import functools
import hashlib
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

# A primitive that is not named here is kept whole, which costs compilations but is correct.
CALLS = {"jit", "remat2", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}
_CALLBACKS = {"pure_callback", "io_callback", "debug_callback"}
_LAPACK = {p.name for p in vars(jax.lax.linalg).values() if isinstance(p, core.Primitive)}
_LAPACK |= {"geqrf", "geqp3"}  # JAX does not export these.
# A `while_loop` and a foreign function have these parameters, whatever their primitives' names.
_UNCHECKED_CODE_PARAMS = {"cond_jaxpr", "target_name"}
_WHILE_COUNTS, _SCAN_OPTIONS = ("cond_nconsts", "body_nconsts"), ("length", "reverse", "unroll")
# Elsewhere an integer is a size or an index, which XLA does better to know.
_INTEGERS_AS_DATA = {"random_seed", "eq", "ne", "convert_element_type"}
_FAST_POWERS = {2.0, 3.0, 0.5, -0.5, -1.0}  # XLA has short cuts for these, if it sees them
LIFTED = "lifted"  # Replaces a `callback` parameter that has become the first operand.
_WHILE_TRIPS = 100  # a guess, for the cost alone


@dataclasses.dataclass(frozen=True)
class Static:
    """A value that stays in the program, and is compared by `key`."""

    key: Any
    value: Any = dataclasses.field(compare=False)


# A variable, by number; or constant i, as ~i; or a value.
Operand = int | Static


class Equation(NamedTuple):
    primitive: Any
    operands: tuple[Operand, ...]
    params: Static
    bodies: tuple[tuple["Program", tuple[int, ...]], ...]  # each with its constants
    context: Any


class Cost(NamedTuple):
    """What one evaluation takes, roughly."""

    operations: float = 0
    bytes: float = 0  # of all intermediate arrays, as if none were freed
    lapack: bool = False
    callbacks: bool = False  # other than those that can take a batch
    fragile: bool = False  # whether an absurd input may make it hang or raise


@dataclasses.dataclass(frozen=True)
class Program:
    """Variables are numbered as they appear: the inputs, then each equation's results."""

    inputs: tuple[Any, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Operand, ...]
    cost: Cost = dataclasses.field(compare=False)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.equations, self.outputs))

    def __hash__(self) -> int:
        return self._hash


# JAX hands out the same inner jaxprs again and again.
_read: weakref.WeakKeyDictionary[Any, tuple[Program, list[Any]]] = weakref.WeakKeyDictionary()
_known: weakref.WeakKeyDictionary[Program, Any] = weakref.WeakKeyDictionary()


def read(jaxpr: Any) -> tuple[Program, list[Any]]:
    """The program, and its constants: arrays, scalars and host callbacks."""
    if jaxpr not in _read:
        program, constants = _Reader(jaxpr).read()
        # Equal programs become one object, which `jit` then compares at once.
        program = _known.setdefault(program, weakref.ref(program))() or program
        _read[jaxpr] = program, constants
    return _read[jaxpr]


class _Reader:
    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr
        self.constants = list(getattr(jaxpr, "consts", ()))
        self.operands = {var: ~i for i, var in enumerate(jaxpr.constvars)}
        self.operands |= {var: i for i, var in enumerate(jaxpr.invars)}
        self.bodies: dict[Any, tuple[Program, tuple[int, ...]]] = {}

    def read(self) -> tuple[Program, list[Any]]:
        equations, costs, count = [], [Cost()], len(self.jaxpr.invars)
        for eqn in self.jaxpr.eqns:
            equations.append(self._equation(eqn))
            costs.append(_cost(eqn))
            self.operands.update(zip(eqn.outvars, range(count, 2**62), strict=False))
            count += len(eqn.outvars)
        inputs = tuple(var.aval for var in self.jaxpr.invars)
        outputs = tuple(self._operand(x, True, i) for i, x in enumerate(self.jaxpr.outvars))
        return Program(inputs, tuple(equations), outputs, add_costs(*costs)), self.constants

    def _lift(self, constant: Any) -> int:
        self.constants.append(constant)
        return -len(self.constants)

    def _operand(self, atom: Any, is_data: bool, origin: Any) -> Operand:
        if not isinstance(atom, core.Literal):
            return self.operands[atom]
        value = np.array(atom.val, _dtype(atom))
        key = atom.aval, value.tobytes()
        if not is_data or value.dtype == jax.float0:
            return Static(key, atom.val)
        # A Python loop repeats its numbers. Others stay apart: they may be equal by chance.
        if (origin, key) not in self.operands:
            self.operands[origin, key] = self._lift(value)
        return self.operands[origin, key]

    def _body(self, jaxpr: Any) -> tuple[Program, tuple[int, ...]]:
        if jaxpr not in self.bodies:
            program, constants = read(jaxpr)
            self.bodies[jaxpr] = program, tuple(map(self._lift, constants))
        return self.bodies[jaxpr]

    def _equation(self, eqn: Any) -> Equation:
        origin = eqn.source_info.traceback or eqn, eqn.primitive
        operands = tuple(
            self._operand(x, _is_data(eqn, i), (origin, i)) for i, x in enumerate(eqn.invars)
        )
        bodies, params = _open(eqn)
        if eqn.primitive.name in _CALLBACKS and "callback" in params:
            operands = (self._lift(params["callback"]), *operands)
            params = params | {"callback": LIFTED}
        static = Static(tuple((name, _key(x)) for name, x in params.items()), params)
        return Equation(eqn.primitive, operands, static, tuple(map(self._body, bodies)), eqn.ctx)


def _dtype(atom: Any) -> Any:
    return atom.aval.dtype


def _is_data(eqn: Any, position: int) -> bool:
    """Whether an operand, if it is a literal, is taken out of the program."""
    name, atom = eqn.primitive.name, eqn.invars[position]
    if not isinstance(atom, core.Literal) or _dtype(atom).kind in "iub":
        return name in _INTEGERS_AS_DATA or name in CALLS
    if name not in ("pow", "sub"):
        return True
    left, right = (np.asarray(getattr(x, "val", np.nan)).item() for x in eqn.invars)
    if name == "pow":
        return not (position == 1 and right in _FAST_POWERS)
    return not (left in _FAST_POWERS and right == 1)  # the n - 1 in the derivative of x ** n


def _open(eqn: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The bodies whose constants can be lifted, and the parameters that still matter.

    The gradient has been taken already, so derivative rules are dropped.
    """
    name, params = eqn.primitive.name, eqn.params
    bodies = tuple(filter(_is_jaxpr, params.values()))
    if name in CALLS and len(bodies) == 1 and not _is_ours(bodies[0]):
        return bodies, {"recomputes": bool(params.get("differentiated"))}
    if name == "cond" and [key for key in params if params[key] is not None] == ["branches"]:
        return params["branches"], {}
    if name == "while" and params.keys() >= {"cond_jaxpr", "body_jaxpr", *_WHILE_COUNTS}:
        counts = {key: params[key] for key in _WHILE_COUNTS}
        return (params["cond_jaxpr"], params["body_jaxpr"]), counts
    if name == "scan" and len(bodies) == 1 and params.keys() >= {*_SCAN_OPTIONS}:
        body = bodies[0]
        options = {key: params[key] for key in _SCAN_OPTIONS}
        stacked = {"xs": (eqn.invars, body.invars), "ys": (eqn.outvars, body.outvars)}
        for key, (outer, inner) in stacked.items():
            pairs = zip(outer, inner, strict=True)
            options[key] = sum(a.aval.shape != b.aval.shape for a, b in pairs)
        return (body,), options
    return (), params


def _is_ours(jaxpr: Any) -> bool:
    """This library's own rules hold no data, and run faster with their constants in sight."""
    source = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info or ""
    return __file__.rpartition("_tracing")[0] in source


def _key(value: Any) -> Any:
    """Stands for a parameter, or for a constant that stays in the program."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        program, constants = read(value)
        return program, _key(constants)
    if isinstance(value, tuple | list):
        return type(value), *map(_key, value)
    if isinstance(value, np.generic | float | complex):
        return type(value), np.asarray(value).tobytes()  # tells -0.0 from 0.0, and NaN equals NaN
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    # Otherwise by identity, which is safe while the key keeps the object alive.
    try:
        hash(value)
    except TypeError:
        return Static(id(value), value)
    return type(value), value


def add_costs(*costs: Cost) -> Cost:
    operations, sizes, *flags = zip(*costs, strict=True)
    return Cost(sum(operations), sum(sizes), *map(any, flags))


def _cost(eqn: Any) -> Cost:
    name, params = eqn.primitive.name, eqn.params
    results = [var.aval for var in eqn.outvars if hasattr(var.aval, "dtype")]
    operations = sum(aval.size for aval in results)
    if name == "dot_general" and "dimension_numbers" in params:
        summed = params["dimension_numbers"][0][0]
        operations *= 2 * math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
    elif name == "conv_general_dilated" and "dimension_numbers" in params:
        kernel, features = eqn.invars[1].aval, params["dimension_numbers"].rhs_spec[0]
        operations *= 2 * kernel.size / max(kernel.shape[features], 1)
    elif name in _LAPACK:
        operations *= max(eqn.invars[0].aval.shape[-2:], default=1)
    size = sum(aval.size * aval.dtype.itemsize for aval in results)
    # `jax.debug.print` has no `callback` parameter: it is an effect without a result.
    is_callback = "callback" in params or (bool(eqn.effects) and not eqn.outvars)
    alone = is_callback and params.get("vmap_method") in (None, "sequential")
    fragile = is_callback or name in _LAPACK or bool(_UNCHECKED_CODE_PARAMS & params.keys())
    own = Cost(operations, size, name in _LAPACK, alone, fragile)
    inner = [read(x)[0].cost for x in jax.tree.leaves(list(params.values())) if _is_jaxpr(x)]
    if params.get("branches_platforms"):  # each does the same work, and the last has no loop
        inner[:-1] = [cost._replace(operations=0, bytes=0) for cost in inner[:-1]]
    trips = {"scan": params.get("length", 1), "while": _WHILE_TRIPS}.get(name, 1)
    return add_costs(own, *(cost._replace(operations=trips * cost.operations) for cost in inner))


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def under_transformation() -> bool:
    """Whether the caller is inside `jit`, `vmap` or the like, where the host cannot step in."""
    # The arguments do not tell: the loss may close over a tracer.
    return bool(core.get_opaque_trace_state() != _top_level())


@functools.cache
def _top_level() -> Any:
    """A new thread is outside every transformation."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(core.get_opaque_trace_state).result()
