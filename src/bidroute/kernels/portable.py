"""The operator in standard operators, so that an exported graph needs nothing of bidroute."""

import warnings

import torch
from torch import Tensor

from bidroute._utils.passes import beforehand
from bidroute.kernels import reference
from bidroute.kernels.job import Job


def feed_forward(job: Job) -> Tensor:
    """Trace the reference. Each expert gathers the items that it won, so losers don't run."""
    if not torch.onnx.is_in_onnx_export():
        return reference.feed_forward(job)
    # ONNX Runtime quantises a product only if its weight is a constant, and a slice of one isn't.
    experts = beforehand(reference.unstacked, job.parameters, job.x.dtype)
    if experts is None and not torch.compiler.is_dynamo_compiling():
        warnings.warn(
            "The experts' weights are computed in the graph, so ONNX Runtime's quantiser will "
            "leave them in float. Merge adapters and remove parametrizations before the export.",
            stacklevel=2,
        )
    return reference.feed_forward(job, experts)
