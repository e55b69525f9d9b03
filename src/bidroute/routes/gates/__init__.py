"""The route "gates": a dial for transformers' own MoE models. It needs the extra `hf`."""

from bidroute.routes.gates.bids import fit_gates
from bidroute.routes.gates.route import GateRoute, swap_experts

__all__ = ["GateRoute", "fit_gates", "swap_experts"]
