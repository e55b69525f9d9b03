"""The place before one block where a sample bids, and may leave."""

import torch
from torch import Tensor

from bidroute._utils.tensors import FullPrecisionBuffers

KNOTS = 24


class Exit(FullPrecisionBuffers):
    """Two linear maps of a sample's features, and a curve that gives its bid.

    Attributes:
        guess, guess_bias: Give what the model would read from the last block.
        probe, probe_bias: Give the model's output, for the bid alone.
        knots: Rising values of `standing`, between which the curve is straight.
        log_bids: The curve at each knot. It is level beyond the ends.
    """

    guess: Tensor
    guess_bias: Tensor
    probe: Tensor
    probe_bias: Tensor
    knots: Tensor
    log_bids: Tensor

    def __init__(self, features: int, dim: int, outputs: int) -> None:
        super().__init__()
        shapes = {
            "guess": (features, dim),
            "guess_bias": (dim,),
            "probe": (features, outputs),
            "probe_bias": (outputs,),
            **dict.fromkeys(["knots", "log_bids"], (KNOTS,)),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))

    def bids(self, features: Tensor, classes: bool) -> Tensor:
        """[b], the loss that going on would avoid, for each mean block that it takes."""
        at = standing(torch.addmm(self.probe_bias, features, self.probe), classes)
        knots, log_bids = self.knots, self.log_bids
        passed = (at[:, None] - knots[:-1]) / (knots[1:] - knots[:-1]).clamp(min=1e-12)
        rises = passed.clamp(0, 1) * (log_bids[1:] - log_bids[:-1])
        return (rises.sum(1) + log_bids[0]).exp()

    def guesses(self, features: Tensor) -> Tensor:
        """[b, D]."""
        return torch.addmm(self.guess_bias, features, self.guess)


def standing(outputs: Tensor, classes: bool) -> Tensor:
    """The one number of each output [b, C] that its bid depends on.

    That is the lead of the best of some `classes`, a lone score itself, or else the length.
    """
    if outputs.shape[1] == 1:
        return outputs[:, 0]
    if not classes:
        return outputs.square().sum(1).sqrt()
    best = outputs.topk(2).values
    return best[:, 0] - best[:, 1]
