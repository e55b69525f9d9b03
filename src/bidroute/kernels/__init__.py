"""The one fast primitive: feed-forward experts, each run only on the items that it won.

Shapes in this package:

    N items    E experts    D features in    O features out    H hidden units of an expert
    U outputs of an expert's up projection: H, or 2H (gate, then value) when gated
    S slots: one for each winner, and some to spare
"""

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.choice import KERNELS, Kernel
from bidroute.kernels.flops import register_flops
from bidroute.kernels.gpu import asynchronous, use_triton
from bidroute.kernels.job import Gradients, Job, Needs, Parameters
from bidroute.kernels.operator import feed_forward

__all__ = [
    "ACTIVATIONS",
    "KERNELS",
    "Gradients",
    "Job",
    "Kernel",
    "Needs",
    "Parameters",
    "asynchronous",
    "feed_forward",
    "register_flops",
    "use_triton",
]
