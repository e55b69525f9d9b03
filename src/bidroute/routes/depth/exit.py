"""The place before one block where a sample bids, and may leave."""

import torch
from torch import Tensor

from bidroute._utils.tensors import FullPrecisionBuffers

KNOTS = 24


class Exit(FullPrecisionBuffers):
    """Linear maps of a sample's features, and a curve that gives its bid.

    The curve is kept as a sum of ramps, which takes the fewest operators. At batch 1, those count.

    Attributes:
        summary: If there is one, it gives the few numbers that a guess is made from. A guess from
            all the features reads as many bytes as a block in int8, and at batch 1 takes as long.
        guess, guess_bias: Give what the model would read from the last block.
        probe, probe_bias: Give the model's output, for the bid alone.
        starts, scales, rises: Where each ramp starts, one over its width, and its height.
        level: The log of the bid before the first ramp.
    """

    summary: Tensor | None
    guess: Tensor
    guess_bias: Tensor
    probe: Tensor
    probe_bias: Tensor
    starts: Tensor
    scales: Tensor
    rises: Tensor
    level: Tensor

    def __init__(self, features: int, dim: int, outputs: int, summary: int = 0) -> None:
        super().__init__()
        shapes = {
            "guess": (summary or features, dim),
            "guess_bias": (dim,),
            "probe": (features, outputs),
            "probe_bias": (outputs,),
            **dict.fromkeys(["starts", "scales", "rises"], (KNOTS - 1,)),
            "level": (1,),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))
        self.register_buffer(
            "summary", self.guess.new_zeros(features, summary) if summary else None
        )

    def set_curve(self, knots: Tensor, log_bids: Tensor) -> None:
        """Straight between these rising values of `standing`, and level beyond the ends."""
        self.starts.copy_(knots[:-1])
        self.scales.copy_(1 / knots.diff().clamp(min=1e-12))
        self.rises.copy_(log_bids.diff())
        self.level.copy_(log_bids[:1])

    def bids(self, features: Tensor, classes: bool) -> Tensor:
        """[b], the loss that going on would avoid, for each mean block that it takes."""
        at = standing(torch.addmm(self.probe_bias, features, self.probe), classes)
        ramps = (at - self.starts).mul_(self.scales).clamp_(0, 1)
        return torch.addmv(self.level, ramps, self.rises).exp_()

    def guesses(self, features: Tensor) -> Tensor:
        """[b, D]."""
        inputs = features if self.summary is None else features @ self.summary
        return torch.addmm(self.guess_bias, inputs, self.guess)


def standing(outputs: Tensor, classes: bool) -> Tensor:
    """[b, 1], the one number of each output [b, C] that its bid depends on.

    That is how far the second of some `classes` trails the best, a lone score, or else the length.
    """
    if outputs.shape[1] == 1:
        return outputs
    return outputs.topk(2).values.diff() if classes else outputs.norm(dim=1, keepdim=True)
