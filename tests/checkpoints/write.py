"""Saves a state of every optimiser: `python -m tests.checkpoints.write FOLDER`.

Only the release whose format a folder holds may write into it.
"""

import collections
import functools
import itertools
import pickle
import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np

import optax_rprop as rp
from tests.helpers import OPTIMIZERS, step


def loss(w):
    return jnp.mean((jnp.cumsum(w, axis=1) - 0.3) ** 2)


@functools.cache
def setting(name):
    """A function that takes one step, and a checkpoint's empty form."""
    shape = (16, 16) if name == "rotated_rprop" else (2, 3)
    params = jnp.sin(jnp.arange(shape[0] * shape[1])).reshape(shape)
    if name == "minimize":

        def train(carry):
            state = rp.minimize(loss, params, state=carry[1], max_steps=1).state
            return state.params, state

        first = train((params, None))
    else:
        optimizer = OPTIMIZERS[name]()
        train = jax.jit(lambda carry: step(optimizer, loss, *carry))
        first = params, optimizer.init(params)
    return train, {"before": first, "after": first[:1]}


Layer = collections.namedtuple("Layer", "weights bias")  # not in alphabetical order


def network_loss(p):
    x = jnp.sin(jnp.outer(jnp.arange(30.0), jnp.arange(16)) / 9).cumsum(axis=1) / 4
    for layer in p["layers"]:
        x = jnp.tanh(x @ layer.weights + layer.bias)
    return jnp.mean((x - sum(p["terms"])) ** 2) + jnp.var(jnp.array(p["terms"]))


def restarts(optimizer=None, **options):
    """Two starts of a network whose leaves are hard to keep in order, with bounds."""
    rng, widths = np.random.default_rng(0), (16, 20, 16, 20, 3)
    layers = [
        Layer(rng.normal(0, 0.3, (2, m, n)), rng.normal(0, 0.3, (2, n)))
        for m, n in itertools.pairwise(widths)
    ]
    starts = {"terms": list(rng.normal(0, 0.1, (11, 2))), "layers": layers}
    optimizer = optimizer or rp.rotated_rprop(memory=2, longest_axis=16)
    return rp.multistart(network_loss, starts, optimizer, bounds=(-9, 9), **options)


def small_states():
    """For a pickle, which names the module of each class."""
    params = jnp.ones(2)
    states = {name: factory().init(params) for name, factory in OPTIMIZERS.items()}
    return jax.device_get({**states, "result": rp.minimize(jnp.sum, params, max_steps=1)})


if __name__ == "__main__":
    with Path(sys.argv[1], "states.pickle").open("xb") as file:
        pickle.dump(small_states(), file)
    before = restarts(max_steps=15).state
    after = restarts(max_steps=3, state=before).history
    with Path(sys.argv[1], "multistart.msgpack").open("xb") as file:
        file.write(flax.serialization.to_bytes({"before": before, "after": after}))
    for name in [*OPTIMIZERS, "minimize"]:
        train, blank = setting(name)
        before = train(train(train(train(blank["before"]))))
        saved = flax.serialization.to_bytes({"before": before, "after": train(before)[:1]})
        with Path(sys.argv[1], f"{name}.msgpack").open("xb") as file:
            file.write(saved)
