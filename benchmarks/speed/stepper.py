"""Takes an optimiser's steps in one of the ways that users call it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

# An instruction that runs as a kernel of its own, and writes more than a scalar.
_KERNEL = re.compile(r" = .*?\[\d.*? (?:fusion|copy)\(")


class Footprint(NamedTuple):
    """What the compiler says of one call."""

    held: float = np.nan  # bytes of state and temporaries
    moved: float = np.nan  # bytes read and written, each counted once
    kernels: float = np.nan


class Stepper:
    """Calling it takes `steps` steps, through three gradients that were made beforehand."""

    def __init__(self, optimizer: Any, mode: str, grads: list[Any], steps: int) -> None:
        optimizer = optax.with_extra_args_support(optimizer)

        def step(carry: Any, grads: Any, value: Any) -> Any:
            moves, state = optimizer.update(grads, carry[1], carry[0], value=value)
            return optax.apply_updates(carry[0], moves), state

        def scanned(carry: Any, stacked: Any, value: Any) -> Any:
            def body(i: Any, carry: Any) -> Any:
                return step(carry, [rows[i % 3] for rows in stacked], value + i % 2)

            return jax.lax.fori_loop(0, steps, body, carry)

        function: Any
        init, function, self.grads, self.calls = optimizer.init, step, grads, steps
        if mode == "vmap":
            init, function = jax.vmap(init), jax.vmap(step, (0, 0, None))
        if mode == "scan":
            function, self.calls = scanned, 1
            self.grads = [jax.tree.map(lambda *rows: jnp.stack(rows), *grads)]
        params = jax.tree.map(jnp.ones_like, grads[0])
        self.carry = params, jax.tree.map(jnp.copy, init(params))
        self.values = jnp.zeros(()), jnp.ones(())
        self.function: Any = function if mode == "eager" else jax.jit(function, donate_argnums=0)

    def __call__(self) -> Any:
        for i in range(self.calls):
            self.carry = self.function(self.carry, self.grads[i % 3], self.values[i % 2])
        return self.carry

    def footprint(self) -> Footprint:
        if not hasattr(self.function, "lower"):
            return Footprint()
        program = self.function.lower(self.carry, self.grads[0], self.values[0]).compile()
        memory = program.memory_analysis()
        return Footprint(
            memory.temp_size_in_bytes + sum(x.nbytes for x in jax.tree.leaves(self.carry[1])),
            memory.argument_size_in_bytes + memory.output_size_in_bytes,
            len(_KERNEL.findall(program.as_text().partition("\nENTRY ")[2])) or np.nan,
        )


def copying(array: jax.Array, steps: int) -> Callable[[], Any]:
    """Reads and writes an array in place, which is as fast as memory gets."""
    negate, array = jax.jit(jnp.negative, donate_argnums=0), jnp.copy(array)

    def loop() -> jax.Array:
        nonlocal array
        for _ in range(steps):
            array = negate(array)
        return array

    return loop


def torch_rprop(grads: list[Any], steps: int, foreach: bool) -> Callable[[], None]:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    tensors = [torch.tensor(np.array(leaves[0]), device=device) for leaves in grads]
    weights = torch.ones_like(tensors[0], requires_grad=True)
    optimizer = torch.optim.Rprop([weights], foreach=foreach)

    def loop() -> None:
        for i in range(steps):
            weights.grad = tensors[i % 3]
            optimizer.step()
        weights.detach().ravel()[0].item()  # waits for a GPU

    return loop
