"""Rprop optimisers for JAX and Optax."""

from optax_rprop import baselines
from optax_rprop._default.rotated import rotated_rprop
from optax_rprop._default.rotated_state import RotatedState
from optax_rprop._driver.calls import minimize, multistart
from optax_rprop._driver.starts import draw_starts
from optax_rprop._migrate import migrate
from optax_rprop._rprop.bounds import BoundsState, with_bounds
from optax_rprop._rprop.momentum import MomentumState, with_momentum
from optax_rprop._rprop.variants import (
    RpropState,
    irprop_minus,
    irprop_plus,
    rprop_minus,
    rprop_plus,
)
from optax_rprop._run.result import Result
from optax_rprop._run.state import RunState
from optax_rprop._run.status import Status
from optax_rprop._uncertainty.errors import uncertainty
from optax_rprop._uncertainty.result import Uncertainty

__version__ = "0.2.0"

__all__ = [
    "BoundsState",
    "MomentumState",
    "Result",
    "RotatedState",
    "RpropState",
    "RunState",
    "Status",
    "Uncertainty",
    "baselines",
    "draw_starts",
    "irprop_minus",
    "irprop_plus",
    "migrate",
    "minimize",
    "multistart",
    "rotated_rprop",
    "rprop_minus",
    "rprop_plus",
    "uncertainty",
    "with_bounds",
    "with_momentum",
]
