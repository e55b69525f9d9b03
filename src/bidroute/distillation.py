"""Losses that need no labels: how far a model's output is from its teacher's."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bidroute.batches import real_positions

DISTANCES = ("auto", "kl", "mse")


def distance(kind: str, output: Any, teacher: Any, batch: Any) -> Tensor:
    """KL divergence between logits, or squared error, over the batch's real positions."""
    if kind == "auto":
        kind = "mse" if _named_logits(output) is None else "kl"
    ours, theirs = (real_positions(main_tensor(t), batch).float() for t in (output, teacher))
    if kind == "mse":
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
