"""What `minimize` and `multistart` return."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_rprop._run.state import Code, RunState
from optax_rprop._run.status import Status, message, status_of
from optax_rprop._support import models, ragged, rows
from optax_rprop._support.settings import without_debugging
from optax_rprop._support.trees import PyTree, is_concrete, is_traced


@dataclasses.dataclass(frozen=True)
class _Metadata:
    """The static part of a `Result`. A diagnosis does not make two structures differ."""

    rest: models.Rest | None
    nan_arguments: tuple[str, ...] = dataclasses.field(compare=False)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The outcome of a run. From `multistart`, every array has one row per start,
    and `result[i]` is the result of start i.

    Attributes:
        params: The best point evaluated; with a validation loss, the best by that.
        loss: The loss at `params`.
        aux: The loss function's auxiliary output at `params`.
        status: Why the run stopped.
        message: What happened and what to try. For a batch, a line per outcome.
        converged: Whether `params` was verified to be a local minimum.
        steps: Steps taken, earlier calls included when resuming.
        loss_evaluations: Evaluations of the loss, those in line searches included.
        grad_evaluations: How many of those also computed the gradient.
        history: The loss at each step of this call, then NaN up to the longest
            run's length (up to `max_steps` under a JAX transformation).
        evaluation_history: `loss_evaluations` at each entry of `history`, then 0.
        state: The state from which the run resumes.
    """

    history: jax.Array
    evaluation_history: jax.Array
    state: RunState
    _rest: models.Rest | None = None
    _nan_arguments: tuple[str, ...] = ()  # For `message`: the data that failed starts received.

    def __getattribute__(self, name: str) -> Any:
        """A history that is mostly padding is stored without it, until it is read."""
        value = object.__getattribute__(self, name)
        return value.as_array() if isinstance(value, ragged.Ragged) else value

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        names = ("history", "evaluation_history", "state")
        children = [(jax.tree_util.GetAttrKey(name), vars(self)[name]) for name in names]
        return children, _Metadata(self._rest, self._nan_arguments)

    @classmethod
    def tree_unflatten(cls, metadata: _Metadata, children: Any) -> "Result":
        history, evaluation_history, state = children
        return cls(history, evaluation_history, state, metadata.rest, metadata.nan_arguments)

    @property
    def params(self) -> PyTree:
        return models.merge(self.state.best.params, self._rest)

    @property
    def loss(self) -> jax.Array:
        return self.state.best.loss

    @property
    def aux(self) -> PyTree:
        return self.state.best.aux

    @property
    def status(self) -> Status:
        return status_of(self.state.code)

    @property
    def message(self) -> str:
        if is_traced(self):
            raise TypeError("A message needs numbers. Return the result from `jit`, then read it.")
        return message(self.state, self._nan_arguments)

    @property
    def converged(self) -> jax.Array:
        return self.state.code == int(Code.converged)

    @property
    def steps(self) -> jax.Array:
        return self.state.steps

    @property
    def loss_evaluations(self) -> jax.Array:
        return self.state.loss_evaluations

    @property
    def grad_evaluations(self) -> jax.Array:
        return self.state.grad_evaluations

    def best(self) -> "Result":
        """The start with the lowest loss (or validation loss). Failed starts come last."""
        score = self.state.best.score
        if score.ndim == 0:
            return self
        finite = jnp.isfinite(score)
        sound = finite & (self.status != "not_finite")
        with without_debugging():
            ranks = jnp.where(jnp.where(jnp.any(sound), sound, finite), score, jnp.inf)
            row = jnp.argmin(ranks)
            return self[row if score.ndim == 1 else jnp.unravel_index(row, score.shape)]

    def __getitem__(self, index: Any) -> "Result":
        if not np.ndim(self.steps):
            raise TypeError("This is the result of one fit, so it has no rows. Use `.params`.")
        if isinstance(index, list):
            index = np.array(index)
        if not is_traced(index) and not isinstance(index, slice | tuple) and not np.ndim(index):
            index = range(len(self.steps))[operator.index(index)]  # JAX would clamp it
        with without_debugging():  # the history is padded with NaN
            whole = jax.tree.map(jnp.asarray, self) if is_traced(index) else self
            return models.to_device(rows.take(whole, index))

    def __repr__(self) -> str:
        if not is_concrete(self.loss) or is_traced(self):
            return f"Result(loss={self.loss})"
        if self.loss.ndim:
            lowest = np.fmin.reduce(np.ravel(self.loss))
            return f"Result({self.loss.size} starts: {self.status}; lowest loss={lowest:.7g})"
        return (
            f"Result(status={self.status}, loss={float(self.loss):.7g}, steps={self.steps}, "
            f"loss_evaluations={self.loss_evaluations}, grad_evaluations={self.grad_evaluations})"
        )
