"""A function as a pytree: its program is the structure, and its constants are the leaves."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from optax_rprop._support import devices
from optax_rprop._support.batching import in_turn_on_cpu
from optax_rprop._support.trees import PyTree, nodes
from optax_rprop._tracing.interpreter import HostCallback, evaluate, ticket_for
from optax_rprop._tracing.program import Program, read, under_transformation

# A kind of fit takes up to four, and each holds some hundred memory maps, of which
# Linux gives a process 65,530.
_MOST_COMPILED = 48
# One small fit spends its time compiling. Up to so many operations a step, LLVM optimises less:
# level 1 saves up to a quarter at the same speed. Level 0, or XLA's older emitters while it has
# them, saves far more, but slows the work on long arrays. The two must not be combined: they then
# round each copy of a shared subexpression differently, which adds noise to the gradient.
_LEVEL = "xla_backend_optimization_level"
_OLDER_EMITTERS = {_LEVEL: 1, "xla_cpu_use_fusion_emitters": False}
_OPTIONS: dict[float, Any] = {
    2e4: _OLDER_EMITTERS if jax.__version_info__ < (0, 11) else {_LEVEL: 0},
    1e8: {_LEVEL: 1},
    math.inf: None,
}


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("arrays",),
    meta_fields=("program", "places", "structure"),
    drop_fields=("callbacks",),
)
@dataclasses.dataclass(frozen=True)
class Traced:
    """Called like the function that was traced, it computes what that did at the time."""

    arrays: list[Any]
    program: Program
    places: tuple[Any, ...]  # for each constant, its place in `arrays`, or a callback itself
    structure: Any  # of the result
    callbacks: Any = None  # keeps their tickets valid, so keep this object while its copies run

    def __call__(self, *args: PyTree) -> PyTree:
        constants = [it if callable(it) else self.arrays[it] for it in self.places]
        function = functools.partial(evaluate, self.program, constants)
        if self.program.cost.lapack:
            function = functools.partial(_in_turn, self.program, constants)
        return jax.tree.unflatten(self.structure, function(*jax.tree.leaves(args)))


def _in_turn(program: Program, constants: list[Any], *inputs: Any) -> list[Any]:
    """The constants are operands too: the caller's `vmap` may have batched them."""

    def function(arrays: list[Any], inputs: Any) -> list[Any]:
        pairs = zip(constants, arrays, strict=True)
        return evaluate(program, [x if array is None else array for x, array in pairs], *inputs)

    return in_turn_on_cpu(function)([None if callable(x) else x for x in constants], inputs)


def _use_full_precision() -> contextlib.AbstractContextManager[object]:
    """Stops a GPU or a TPU from rounding the operands of products, unless the caller chose to.

    Under a transformation the platform is unknown, since the caller may lower for any.
    """
    is_cpu_only = jax.default_backend() == "cpu" and not under_transformation()
    if is_cpu_only or jax.default_matmul_precision.value is not None:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def _expand_high_level_primitives(jaxpr: core.ClosedJaxpr, inputs: list[Any]) -> core.ClosedJaxpr:
    """Returns `jaxpr` without the primitives that hide their body and its data in an object.

    `jax_custom_jvp3`, `jax_custom_vjp3` and `jax_remat3` produce those.
    """
    if not jaxpr.jaxpr.is_high:
        return jaxpr

    def evaluate_jaxpr(constants: list[Any], inputs: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, constants, *inputs)

    constants = list(jaxpr.consts)
    expanded = core.jaxpr_as_fun(jax.jit(evaluate_jaxpr).trace(constants, inputs).lojax.jaxpr)
    return jax.make_jaxpr(lambda *inputs: expanded(*constants, *inputs))(*inputs)


def trace(function: Callable[..., Any], *args: PyTree) -> tuple[Traced, PyTree]:
    """Returns the traced function, and the shapes of its result."""
    # JAX would answer from its cache if it knew the function.
    with _use_full_precision():
        jaxpr, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
        jaxpr = _expand_high_level_primitives(jaxpr, jax.tree.leaves(args))
    program, constants = read(jaxpr)
    arrays: dict[int, tuple[int, Any]] = {}
    callbacks = []

    def place(constant: Any) -> Any:
        if callable(constant):
            if under_transformation():  # the caller's program outlives any ticket
                return constant
            callbacks.append(HostCallback(constant))
            constant = ticket_for(callbacks[-1])
        return arrays.setdefault(id(constant), (len(arrays), constant))[0]

    places = tuple(map(place, constants))
    leaves = [array for _, array in arrays.values()]
    return Traced(leaves, program, places, jax.tree.structure(shapes), callbacks), shapes


def compiled(
    function: Callable[..., Any], inputs: PyTree, *settings: Any, work: float = 1
) -> Callable[..., Any]:
    """`jit` of `function(*settings, ...)`, from a bounded cache.

    `inputs` holds the `Traced` functions that will be among the arguments.
    `work` is what the program will have to do, as a share of one fit's steps.
    """
    traced = nodes(inputs, Traced)
    holds_callbacks = any(callable(place) for node in traced for place in node.places)
    find = _compiled.__wrapped__ if holds_callbacks else _compiled
    programs = tuple(node.program for node in traced)
    operations = work * sum(it.cost.operations + 1 for it in programs)
    size = min(most for most in _OPTIONS if operations <= most)
    # A `jit` inside another takes no options.
    quick = devices.is_cpu() and not under_transformation()
    return find(function, settings, programs, size if quick else math.inf)


@functools.lru_cache(_MOST_COMPILED)
def _compiled(
    function: Callable[..., Any], settings: Any, programs: Any, size: float
) -> Callable[..., Any]:
    # JAX drops what it has compiled for a function when that function goes.
    options = _get_supported_options(size)
    return jax.jit(lambda *args: function(*settings, *args), compiler_options=options)


@functools.cache
def _get_supported_options(size: float) -> dict[str, Any] | None:
    """Returns the compiler options for `size`, or `None` if this version of XLA rejects one."""
    if _OPTIONS[size] is None:
        return None
    try:
        jax.jit(lambda: None).lower().compile(_OPTIONS[size])
    except jax.errors.JaxRuntimeError:
        return None
    return _OPTIONS[size]
