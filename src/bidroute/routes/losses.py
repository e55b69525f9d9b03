"""Losses that need no labels: how far a model's output is from its teacher's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._torch import tree_leaves
from bidroute.core.masks import real_positions

DISTANCES = ("auto", "kl", "mse")


def distance(kind: str, model: nn.Module, run: Callable[[], Any], teacher: Any) -> Tensor:
    """KL divergence or squared error between `run()` and `teacher`, at `model`'s real positions."""
    return distances(kind, model, run, teacher).mean()


def distances(kind: str, model: nn.Module, run: Callable[[], Any], teacher: Any) -> Tensor:
    """`distance`, for each vector of the output."""
    with real_positions(model) as real:
        output = run()
    ours, theirs = (real(main_tensor(t)).float() for t in (output, teacher))
    if not is_distribution(kind, output):
        return (ours - theirs).square().mean(-1).flatten()
    odds = theirs.softmax(-1)
    # A class that the teacher rules out, as by a logit of -inf, adds nothing.
    apart = F.kl_div(ours.log_softmax(-1).where(odds != 0, 0), odds, reduction="none")
    return apart.sum(-1).flatten().clamp(min=0)  # Rounding can take a sum near zero below it.


def random_direction(kind: str, model: nn.Module, run: Callable[[], Any]) -> Tensor:
    """A random projection of `run()`, whose square on average is how `distance` grows nearby."""
    with real_positions(model) as real:
        output = run()
    values = real(main_tensor(output)).float()
    signs = torch.randn_like(values).sign()
    if is_distribution(kind, output):
        values = values.log_softmax(-1)
        signs, values = signs * (values.detach() / 2).exp(), values.nan_to_num(neginf=0)
    return (values * signs).sum()


def is_distribution(kind: str, output: Any) -> bool:
    """Whether this `kind` of distance takes the output for logits."""
    # A lone logit, as a reranker's, is a score: its softmax is always 1.
    logits = kind == "kl" or (kind == "auto" and field(output, "logits") is not None)
    return logits and main_tensor(output).shape[-1] > 1


def main_tensor(output: Any) -> Tensor:
    """An output's logits, or else its first floating-point tensor. A scalar, as a loss, is last."""
    leaves = tree_leaves([field(output, "logits"), output])
    if tensors := [t for t in leaves if isinstance(t, Tensor) and t.is_floating_point()]:
        return next((t for t in tensors if t.ndim), tensors[0][None])
    raise TypeError(
        f"The model's output, a {type(output).__name__}, holds no floating-point tensor. Pass a "
        "forward that returns one."
    )


def field(output: Any, name: str) -> Any:
    """An output's entry or attribute of this name, or None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
