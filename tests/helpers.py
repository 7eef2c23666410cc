"""The table of optimisers, and plain loops to drive them."""

import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_rprop as rp

ROOT = Path(__file__).parent.parent
VARIANTS = {f.__name__: f for f in (rp.rprop_plus, rp.rprop_minus, rp.irprop_plus, rp.irprop_minus)}
# Every factory takes `eta_plus`, which stands for "some hyperparameter".
RPROPS = {
    **VARIANTS,
    "rotated_rprop": rp.rotated_rprop,
    "with_momentum": lambda eta_plus=1.2: rp.with_momentum(rp.irprop_plus(eta_plus=eta_plus)),
}
OPTIMIZERS = {
    **RPROPS,
    "with_bounds": lambda eta_plus=1.2: rp.with_bounds(rp.irprop_plus(eta_plus=eta_plus), -9, 9),
    "quickprop": lambda eta_plus=1.2: rp.baselines.quickprop(eta_plus / 12),
    "conjugate_gradient": lambda eta_plus=1.2: rp.baselines.conjugate_gradient(eta_plus / 1e3),
    "bfgs": lambda eta_plus=1.2: rp.baselines.bfgs(eta_plus / 1e3),
}
SETTINGS = types.SimpleNamespace(lam=0)


def from_four_starts(loss, start, *args, **options):
    starts = np.stack([np.multiply(start, factor) for factor in (1.0, 0.9, 1.1, 1.2)])
    return rp.multistart(loss, starts, *args, **options)


DRIVERS = {"minimize": rp.minimize, "multistart": from_four_starts}


def penalty(w):
    return SETTINGS.lam * w**2


def rosenbrock(w):
    return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2


def bowl(params):
    return sum(jnp.sum(jnp.abs(x - 1).astype(float) ** 2) for x in jax.tree.leaves(params))


def step(optimizer, loss, params, state):
    value, grads = jax.value_and_grad(loss)(params)
    grads = jax.tree.map(jnp.conj, grads)
    updates, state = optimizer.update(grads, state, params, value=value, value_fn=loss, unknown=1)
    return optax.apply_updates(params, updates), state


def path(optimizer, loss, params, steps):
    """The parameters after each step."""

    def body(carry, _):
        carry = step(optimizer, loss, *carry)
        return carry, carry[0]

    return jax.lax.scan(body, (params, optimizer.init(params)), length=steps)[1]


def fit(optimizer, loss, params, steps):
    return jax.tree.map(lambda x: x[-1], path(optimizer, loss, params, steps))


def feed(optimizer, grads, losses=None, dtype=jnp.float32):
    """The updates for a given sequence of gradients, and the final state."""
    grads = jnp.asarray(np.asarray(grads), dtype)
    state, updates = optimizer.init(jnp.zeros_like(grads[0])), []
    for i, grad in enumerate(grads):
        update, state = optimizer.update(grad, state, value=-i if losses is None else losses[i])
        assert update.dtype == dtype
        updates.append(update)
    return np.array(updates, float), state
