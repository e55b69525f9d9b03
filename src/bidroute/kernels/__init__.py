"""The one fast primitive: feed-forward experts, each run only on the items that it won.

Shapes in this package:

    N items    E experts    D features in    O features out    H hidden units of an expert
    U outputs of an expert's up projection: H, or 2H (gate, then value) when gated
    S slots: one for each winner, and some to spare
"""

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.backends import use_triton
from bidroute.kernels.flops import register_flops
from bidroute.kernels.job import Job, Parameters
from bidroute.kernels.operator import feed_forward

__all__ = ["ACTIVATIONS", "Job", "Parameters", "feed_forward", "register_flops", "use_triton"]
