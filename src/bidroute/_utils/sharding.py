"""Tells sharded tensors from whole ones, without importing `torch.distributed`."""

import sys

from torch import Tensor


def sharded(parameter: Tensor) -> bool:
    """Whether other ranks hold parts of it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(parameter, module.DTensor)
