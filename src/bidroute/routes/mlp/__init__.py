"""The route "experts": a trained model's MLPs become mixtures. `upcycle` finds the same MLPs."""

from bidroute.routes.mlp.bids import fit_bids
from bidroute.routes.mlp.copies import upcycle
from bidroute.routes.mlp.route import MLPRoute
from bidroute.routes.mlp.stacked import stack_experts

__all__ = ["MLPRoute", "fit_bids", "stack_experts", "upcycle"]
