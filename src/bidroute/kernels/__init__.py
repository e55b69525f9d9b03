"""The one fast primitive: feed-forward experts, each run only on the items that it won.

Shapes in this package:

    N items    E experts    D features in    O features out    H hidden units of an expert
    U outputs of an expert's up projection: H, or 2H (gate, then value) when gated
    S slots: one for each winner, plus padding
"""

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.operator import feed_forward
from bidroute.kernels.parameters import Parameters

__all__ = ["ACTIVATIONS", "Parameters", "feed_forward"]
