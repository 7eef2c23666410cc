"""Evaluates a `Program` on any constants."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optax_rprop._support import devices
from optax_rprop._tracing import layout
from optax_rprop._tracing.program import CALLS, LIFTED, Equation, Operand, Program, Static


def evaluate(program: Program, constants: Sequence[Any], *inputs: Any) -> list[Any]:
    bind = layout.bind if devices.is_cpu() else layout.bind_as_written
    return list(map(layout.as_written, _evaluate(bind, program, constants, *inputs)))


def _evaluate(bind: Any, program: Program, constants: Sequence[Any], *inputs: Any) -> list[Any]:
    variables = list(inputs)

    def value(operand: Operand) -> Any:
        if isinstance(operand, Static):
            return operand.value
        return variables[operand] if operand >= 0 else constants[~operand]

    for equation in program.equations:
        bodies = [(body, list(map(value, its_own))) for body, its_own in equation.bodies]
        with equation.context.manager:
            variables += _apply(bind, equation, bodies, list(map(value, equation.operands)))
    return list(map(value, program.outputs))


def _apply(bind: Any, equation: Equation, bodies: list[Any], operands: list[Any]) -> list[Any]:
    primitive, params = equation.primitive, equation.params.value
    if bodies and primitive.name in CALLS:
        if params["recomputes"]:  # or XLA would store what `jax.checkpoint` wants recomputed
            operands = jax.lax.optimization_barrier(list(map(layout.as_written, operands)))
        return _evaluate(bind, *bodies[0], *operands)
    if bodies:
        # A loop would have to transpose what it carries at every turn.
        functions = [functools.partial(_evaluate, layout.bind_as_written, *body) for body in bodies]
        return _control_flow(equation, functions, list(map(layout.as_written, operands)))
    if params.get("callback") is LIFTED:
        callback = operands.pop(0) if callable(operands[0]) else _call_by_ticket
        params = params | {"callback": callback}
        if params.get("vmap_method", "") is None:
            params["vmap_method"] = "sequential"
    results = bind(primitive, operands, primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _control_flow(equation: Equation, bodies: list[Any], operands: list[Any]) -> list[Any]:
    params = equation.params.value
    if equation.primitive.name == "scan":
        return _scan(bodies[0], operands, len(equation.bodies[0][0].outputs), **params)
    if equation.primitive.name == "while":
        return _while(bodies[0], bodies[1], operands, **params)
    return jax.lax.switch(operands[0], bodies, *operands[1:])


def _scan(
    body: Callable[..., Any], operands: list[Any], results: int, xs: int, ys: int, **options: Any
) -> list[Any]:
    carried, end = results - ys, len(operands) - xs

    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = body(*operands[: end - carried], *carry, *rows)
        return outputs[:carried], outputs[carried:]

    carry, stacked = jax.lax.scan(step, operands[end - carried : end], operands[end:], **options)
    return carry + stacked


def _while(
    goes_on: Callable[..., Any],
    body: Callable[..., Any],
    operands: list[Any],
    cond_nconsts: int,
    body_nconsts: int,
) -> list[Any]:
    end = cond_nconsts + body_nconsts
    return jax.lax.while_loop(
        lambda carry: goes_on(*operands[:cond_nconsts], *carry)[0],
        lambda carry: body(*operands[cond_nconsts:end], *carry),
        operands[end:],
    )


@dataclasses.dataclass(eq=False)
class HostCallback:
    """Calls `function`, and keeps the exception of which XLA would pass on only the text."""

    function: Callable[..., Any]
    was_called: bool = False
    error: BaseException | None = None

    def __call__(self, *operands: Any) -> Any:
        self.was_called = True
        try:
            return self.function(*operands)
        except BaseException as error:
            self.error = error
            raise


# A compiled program is handed a ticket in place of each host callback. So it serves
# a new callback too, and keeps none alive.
_callbacks: weakref.WeakValueDictionary[int, HostCallback] = weakref.WeakValueDictionary()
_tickets = itertools.count()


def ticket_for(callback: HostCallback) -> np.int32:
    """Valid for as long as the caller keeps `callback`."""
    ticket = next(_tickets) % 2**31
    _callbacks[ticket] = callback
    return np.int32(ticket)


def _call_by_ticket(ticket: Any, *operands: Any) -> Any:
    return _callbacks[np.asarray(ticket).item(0)](*operands)  # `vmap` may have repeated it
