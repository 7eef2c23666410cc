"""What mini-batches do to methods that expect the full batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from benchmarks import methods
from benchmarks.problems import data, tasks
from benchmarks.problems.networks import FeedForward
from optax_rprop import irprop_plus, rotated_rprop


def run(trials: int = 20) -> dict[str, pd.DataFrame]:
    """The median error on sunspots after 2,000 steps, when each step sees a random batch."""
    problem, network = tasks.sunspots(), FeedForward((5, 1))
    x, y = (jnp.asarray(rows.T) for rows in data.sunspots())

    def batches(optimizer: Any, size: int) -> Any:
        """Replaces the full batch's loss and gradient by a random batch's."""
        inner = optax.with_extra_args_support(optimizer)

        def update(grads: Any, state: Any, params: Any = None, **_: Any) -> Any:
            key, drawn = jax.random.split(state[0])
            pick = jax.random.choice(drawn, y.size, (size,), replace=False).sort()
            loss, grads = jax.value_and_grad(
                lambda p: optax.squared_error(
                    jnp.asarray(network.apply(p, x[:, pick])), y[:, pick]
                ).mean()
            )(params)
            moves, inner_state = inner.update(grads, state[1], params, value=loss)
            return moves, (key, inner_state)

        return optax.GradientTransformationExtraArgs(
            lambda params: (jax.random.PRNGKey(0), inner.init(params)), update
        )

    entrants = {
        "iRprop+": irprop_plus(),
        methods.ROTATED: rotated_rprop(),
        "Adam": optax.adam(0.03),
    }
    table = []
    for size in (y.size, 32):
        results = {
            name: methods.train(problem, problem.starts(trials), batches(it, size), max_steps=2000)
            for name, it in entrants.items()
        }
        errors = {name: problem.to_percent * np.median(r.loss) for name, r in results.items()}
        table.append({"batch": size, **errors})
    return {"noise": pd.DataFrame(table)}
