"""Losses that need no labels: how far a model's output is from its teacher's."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

DISTANCES = ("auto", "kl", "mse")


def distance(kind: str, output: Any, teacher: Any, batch: Any) -> Tensor:
    """KL divergence between logits, or squared error, over the batch's real positions."""
    if kind == "auto":
        kind = "mse" if _named_logits(output) is None else "kl"
    ours, theirs = main_tensor(output).float(), main_tensor(teacher).float()
    if kind == "kl":
        errors = F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="none").sum(-1)
    else:
        errors = (ours - theirs).square().mean(-1)
    if isinstance(batch, Mapping):
        decodes = "decoder_input_ids" in batch
        mask = batch.get("decoder_attention_mask" if decodes else "attention_mask")
        if isinstance(mask, Tensor) and mask.shape == errors.shape:
            errors = errors[mask.to(errors.device, torch.bool)]
    return errors.mean()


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
