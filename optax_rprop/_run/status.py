"""Why a run stopped: in a word, and in a sentence."""

import collections
import dataclasses
from typing import Any, Self

import jax
import numpy as np

from optax_rprop._run.state import Code, Finding, RunState
from optax_rprop._support.trees import is_concrete


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Status:
    """Why a run stopped. It prints as a word, and compares with one, also under `jit`.

    The words are `converged`, `stalled`, `target_reached`, `max_steps`,
    `max_evaluations`, `max_seconds`, `validation_stalled`, `not_finite`,
    `interrupted` and, inside a callback, `running`. The status of one fit is a
    string, which `json` takes. For a batch, `==` gives one boolean per start.
    """

    code: Any

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Status):
            return self.code == other.code
        if not isinstance(other, str) or other not in _WORDS:
            raise ValueError(f"{other!r} is no status. Use one of: {', '.join(_WORDS)}.")
        return self.code == int(Code[other])

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __getitem__(self, index: Any) -> "Status":
        return status_of(self.code[index])

    def tolist(self) -> Any:
        """The word, or a list with the word of each start."""
        return np.array([code.name for code in Code])[np.asarray(self.code)].tolist()

    def __repr__(self) -> str:
        if not is_concrete(self.code):
            return f"Status({self.code})"
        if np.ndim(self.code) == 0:
            return self.tolist()
        counts = collections.Counter(np.ravel(self.tolist())).most_common()
        return ", ".join(f"{count} {word}" for word, count in counts)


class _Word(Status, str):
    def __new__(cls, code: Any) -> Self:
        return str.__new__(cls, Status(code).tolist())

    def __reduce__(self) -> Any:
        return _Word, (self.code,)

    __hash__ = str.__hash__
    __getitem__ = str.__getitem__  # type: ignore[assignment]


jax.tree_util.register_pytree_node(
    _Word, lambda it: ([it.code], None), lambda _, it: status_of(*it)
)
_WORDS = [code.name for code in Code if code != Code.testing]


def status_of(code: Any) -> Any:
    is_one = is_concrete(code) and np.ndim(code) == 0 and code.dtype == np.int32
    return _Word(code) if is_one and 0 <= code < len(Code) else Status(code)


_GO_ON = "pass `state=result.state` to go on"
_STOPS = {
    Code.running: "The run is still going on.",
    Code.converged: "The run reached a local minimum.",
    Code.stalled: "The run stopped making progress.",
    Code.target_reached: "The loss reached `target_loss`.",
    Code.max_steps: f"The run used up `max_steps`: raise that, or {_GO_ON}.",
    Code.max_evaluations: f"The run used up `max_evaluations`: raise that, or {_GO_ON}.",
    Code.max_seconds: f"The run used up `max_seconds`: raise that, or {_GO_ON}.",
    Code.interrupted: f"The run was interrupted: {_GO_ON}.",
    Code.validation_stalled: (
        "The validation loss stopped improving, so its best point came back: "
        "to wait longer, raise `patience`."
    ),
    Code.not_finite: (
        "A gradient or a step was not finite, so the best point before it came back: look for "
        "NaN in the data, for `sqrt`, `log` or a norm at zero, and for steps that are too long."
    ),
}
_BAD_START = (
    "The loss is not finite at the start: check the data for NaN, "
    "and that the start lies in the loss's domain."
)
_NAN_DATA = (
    "The loss or its gradient is not finite, and there is NaN in {names}. `nansum` does not keep "
    "NaN out of a gradient: remove those entries before the call, or replace them with 0 and "
    "multiply their residuals by a mask. If the loss does that, check that the start and the "
    "steps lie in its domain."
)
_FINDINGS = {
    Finding.lower_loss: (
        "There is a lower loss nearby, which the optimiser does not reach: "
        "try the default one, or 64-bit mode."
    ),
    Finding.plateau: (
        "The loss is flat in some parameters there. Unless it is meant to be, they are too far "
        "from the data or it has no minimum: try a closer start, `bounds` or a penalty."
    ),
    Finding.endless_slope: (
        "The loss keeps falling in one direction, and seems to have no minimum: "
        "add `bounds` or a penalty."
    ),
    Finding.kink: (
        "The loss has a kink or noise there, so a minimum cannot be verified: "
        "smooth the loss, or compare several starts."
    ),
    Finding.domain_edge: (
        "The loss or its gradient is not finite right beside that point: "
        "give `bounds` that keep the parameters in its domain."
    ),
    Finding.unresolved: (
        "A minimum could not be verified, because the loss has a kink, or is too flat or noisy "
        "for this precision: try 64-bit mode, or a larger `rtol`."
    ),
    Finding.curved_valley: (
        "The point lies in a curved valley that is too narrow for this precision, and that may "
        "lead far lower: try 64-bit mode, or fewer parameters."
    ),
    Finding.no_move: "The optimiser made no move on a slope: check its settings.",
    Finding.crossed_bounds: "A lower bound is above its upper bound: correct `bounds`.",
}
_RUNAWAY = 1e12  # times its first size below zero, a loss that still falls is taken to be unbounded
_AT_START = "It never left its start."
_NO_EFFECT = "Some parameters have no effect on the loss, and are still at their start."


def message(state: RunState, nan_arguments: tuple[str, ...]) -> str:
    """For a batch, one line per outcome, with the number of starts."""
    best, shape = state.best, np.shape(state.code)

    def same(a: Any, b: Any) -> Any:
        return np.all(np.reshape(np.asarray(a) == np.asarray(b), (*shape, -1)), axis=-1)

    stayed = np.all(jax.tree.leaves(jax.tree.map(same, best.params, state.start)), axis=0)
    first = np.maximum(np.abs(state.watch.first_loss), 1)
    runs_away = (np.asarray(best.loss, float) / _RUNAWAY < -first) & (state.code != Code.converged)
    finding = np.where(
        runs_away & (state.watch.loss < np.inf), Finding.endless_slope, state.test.finding
    )
    facts = state.code, finding, np.isfinite(best.loss), stayed
    outcomes = collections.Counter(zip(*(np.ravel(x).tolist() for x in facts), strict=True))
    lines: collections.Counter[str] = collections.Counter()
    for outcome, count in outcomes.items():
        lines[_sentences(nan_arguments, *outcome)] += count
    if not shape:
        return next(iter(lines))
    return "\n".join(f"{count} of {lines.total()}: {line}" for line, count in lines.most_common())


def _sentences(
    nan_arguments: tuple[str, ...], code: Code, finding: Finding, finite: bool, stayed: bool
) -> str:
    if finding == Finding.crossed_bounds:
        return _FINDINGS[finding]
    if code == Code.not_finite and nan_arguments:
        return _NAN_DATA.format(names=", ".join(f"`{name}`" for name in nan_arguments))
    if code == Code.not_finite and not finite:
        return _BAD_START
    if code == Code.converged:
        return _STOPS[code] + (f" {_NO_EFFECT}" if finding == Finding.minimum_of_some else "")
    # A run that was cut short has gone on since its last test. Only a missing minimum still holds.
    holds = code == Code.stalled or finding == Finding.endless_slope
    parts = [
        _STOPS[code],
        _AT_START if stayed and code == Code.stalled else None,
        _FINDINGS.get(finding) if holds else None,
    ]
    return " ".join(filter(None, parts))
