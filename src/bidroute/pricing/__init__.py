"""One price for a whole model: finding it, holding it in training, and turning it."""

from bidroute.pricing.calibration import calibrate
from bidroute.pricing.controller import LagrangianComputeController
from bidroute.pricing.dial import budget, set_compute

__all__ = [
    "LagrangianComputeController",
    "budget",
    "calibrate",
    "set_compute",
]
