"""The methods with which Igel and Hüsken compare Rprop, as Optax transformations."""

from optax_rprop.baselines._descent import (
    BFGSState,
    ConjugateGradientState,
    bfgs,
    conjugate_gradient,
)
from optax_rprop.baselines._line_search import LineSearchResult, line_search
from optax_rprop.baselines._quickprop import QuickpropState, quickprop

__all__ = [
    "BFGSState",
    "ConjugateGradientState",
    "LineSearchResult",
    "QuickpropState",
    "bfgs",
    "conjugate_gradient",
    "line_search",
    "quickprop",
]
