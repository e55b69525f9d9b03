"""Losses that need no labels: how far a model's output is from its teacher's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bidroute.layers.masks import real_positions

DISTANCES = ("auto", "kl", "mse")


def distance(kind: str, model: nn.Module, run: Callable[[], Any], teacher: Any) -> Tensor:
    """KL divergence or squared error between `run()` and `teacher`, at `model`'s real positions."""
    with real_positions(model) as real:
        output = run()
    ours, theirs = (real(main_tensor(t)).float() for t in (output, teacher))
    # A lone logit, as a reranker's, is a score: its softmax is always 1.
    if kind == "mse" or ours.shape[-1] == 1 or (kind == "auto" and _named_logits(output) is None):
        return F.mse_loss(ours, theirs)
    return F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="none").sum(-1).mean()


def main_tensor(output: Any) -> Tensor:
    """An output's logits, or else its first floating-point tensor."""
    for tensor in tree_leaves([_named_logits(output), output]):
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            return tensor
    raise TypeError(
        f"The model's output, a {type(output).__name__}, holds no floating-point tensor. Pass a "
        "forward that returns one."
    )


def _named_logits(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
