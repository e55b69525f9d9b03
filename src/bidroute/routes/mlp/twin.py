"""A converted layer's dense twin: the linear layers that it replaced, holding today's weights.

Experts only regroup hidden units, so their weights go there and back without loss.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

# Relative to its terms, the most that rounding to 16 bits leaves of a sum that should be zero.
_ROUNDING = 2**-7


class Projection(NamedTuple):
    """How a linear layer holds its weights."""

    rows: int  # its outputs
    transposed: bool
    biased: bool


class Twin(NamedTuple):
    """The linear layers that a `ConvertedLayer` stands for."""

    ups: tuple[Projection, ...]
    down: Projection
    hidden: int

    @classmethod
    def of(cls, linears: Sequence[nn.Module]) -> Twin:
        """Describe the up projections and the down projection, in this order."""
        projections = []
        for linear in linears:
            assert isinstance(linear.weight, Tensor)
            transposed = not isinstance(linear, nn.Linear)
            rows, columns = linear.weight.shape[:: -1 if transposed else 1]
            biased = isinstance(getattr(linear, "bias", None), Tensor)
            projections.append(Projection(rows, transposed, biased))
        return cls(tuple(projections[:-1]), projections[-1], hidden=columns)

    @property
    def lacks(self) -> list[str]:
        """The converted layer's parameters that the twin cannot follow if they train."""
        ups = [] if all(up.biased for up in self.ups) else ["mixture.experts.up_bias"]
        return ups + ([] if self.down.biased else ["mixture.experts.down_bias", "bias"])

    def join(
        self, experts: Mapping[str, Tensor], bias: Tensor, order: Sequence[int]
    ) -> list[dict[str, Tensor]] | None:
        """The `state_dict` of each linear layer, or None if they cannot hold these weights."""
        count, _, size = experts["down"].shape
        places = torch.tensor(order, device=bias.device).argsort()
        units = {
            "up": rearrange(experts["up"], "e (g h) d -> (e h) g d", h=size),
            "up_bias": rearrange(experts["up_bias"], "e (g h) -> (e h) g", h=size),
            "down": rearrange(experts["down"], "e d h -> (e h) d"),
        }
        if len(order) != count * size or any(
            t[places[self.hidden :]].any() for t in units.values()
        ):
            return None
        up, up_bias, down = (t[places[: self.hidden]] for t in units.values())
        rows = [each.rows for each in self.ups]
        ups = rearrange(up, "h g d -> (g h) d").split(rows)
        up_biases = rearrange(up_bias, "h g -> (g h)").split(rows)

        terms = torch.cat([bias[None], experts["down_bias"]]).cpu().double()
        total = terms.sum(0)
        if not self.down.biased:
            total *= total.abs() > _ROUNDING * terms.abs().sum(0)
        states = []
        for each, weight, own in zip(
            (*self.ups, self.down), (*ups, down.T), (*up_biases, total.to(bias)), strict=True
        ):
            if not each.biased and own.any():
                return None
            state = {"weight": (weight.T if each.transposed else weight).contiguous()}
            states.append(state | ({"bias": own} if each.biased else {}))
        return states

    def cut(
        self, states: Sequence[Mapping[str, Tensor]], order: Sequence[int], size: int
    ) -> dict[str, Tensor]:
        """The experts' weights that `join` made these `states` from, but for their `down_bias`."""
        weights, biases = [], []
        for each, state in zip((*self.ups, self.down), states, strict=True):
            weights.append(state["weight"].T if each.transposed else state["weight"])
            biases.append(state["bias"] if each.biased else state["weight"].new_zeros(each.rows))
        places = torch.tensor(order, device=weights[0].device)
        return stack(torch.cat(weights[:-1]), torch.cat(biases[:-1]), weights[-1], places, size)


def stack(up: Tensor, up_bias: Tensor, down: Tensor, order: Tensor, size: int) -> dict[str, Tensor]:
    """Make each run of `size` hidden units in `order` an expert, named as `FeedForwardExperts`."""
    hidden = down.shape[1]
    up, up_bias = rearrange(up, "(g h) d -> g d h", h=hidden), up_bias.view(-1, hidden)
    return {
        "up": rearrange(regroup(up, order, size), "g d e h -> e (g h) d").contiguous(),
        "up_bias": rearrange(regroup(up_bias, order, size), "g e h -> e (g h)").contiguous(),
        "down": rearrange(regroup(down, order, size), "d e h -> e d h").contiguous(),
    }


def regroup(units: Tensor, order: Tensor, size: int) -> Tensor:
    """From [..., hidden] to [..., experts, size]. Units of zeros fill the spare places."""
    padded = F.pad(units, (0, len(order) - units.shape[-1]))
    return rearrange(padded[..., order], "... (e h) -> ... e h", h=size)


def any_order(down: Tensor) -> list[int]:
    """An order for experts whose own is unknown: as they stand, with units of zeros as spares."""
    idle = (down == 0).all(1).flatten()
    return idle.byte().argsort(stable=True).argsort().tolist()
