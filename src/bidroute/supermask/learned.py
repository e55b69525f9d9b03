"""Supermasks: masks that are trained while the weights stay as they are."""

import copy
from collections.abc import Iterable

from torch import nn

from bidroute._utils import checks
from bidroute.supermask.masks import LearnedMask, maskable, put_mask, unmask


def learn(
    model: nn.Module,
    kind: str = "threshold",
    *,
    layers: Iterable[str] | None = None,
    start: float = 0.0,
) -> nn.Module:
    """Freeze `model`, and give its layers masks to train instead. Returns `model`.

    Each weight gets a score. A layer's kept weights are scaled up by its total over their number.
    Threshold masks train well with Adam at 1e-3 to 5e-3. Bernoulli masks take Adam at about 0.05
    in a convolutional network and 0.3 in a small MLP. A rate that is too low leaves many scores
    near 0, and then the mask of eval mode can be worse than a drawn one.

    Args:
        model: Any model, trained or not. Build the optimizer afterwards.
        kind: `"threshold"` keeps the positive scores, with a straight-through gradient.
            `"bernoulli"` keeps a weight with probability sigmoid(score) in train mode, as the
            paper does, and the positive scores in eval mode.
        layers: What to mask, as in `select`.
        start: The mean score at first. A lower one leads to a sparser mask.

    Examples:
        >>> model = learn(nn.Linear(4, 2))
        >>> [name for name, p in model.named_parameters() if p.requires_grad]
        ['parametrizations.weight.0.scores']
    """
    stochastic = checks.choice("kind", kind, ("threshold", "bernoulli")) == "bernoulli"
    checks.number("start", start, -20, 20)
    chosen = maskable(model, layers)
    model.requires_grad_(False)
    for weight in chosen.values():
        put_mask(weight, LearnedMask(unmask(weight), stochastic, start))
    return model


def mask_experts(module: nn.Module, num_experts: int, kind: str = "threshold") -> list[nn.Module]:
    """Return experts for a `MixtureOfExperts` that are learned masks over one frozen `module`.

    Each further expert takes one bit a weight in `save`. It costs the FLOPs of the dense module:
    zeros inside a product save nothing.

    Examples:
        >>> from bidroute import BiddingRouter, MixtureOfExperts
        >>> MixtureOfExperts(mask_experts(nn.Linear(8, 4), 3), BiddingRouter(8, 3)).costs
        tensor([64., 64., 64.])
    """
    base = copy.deepcopy(module)
    return [
        learn(copy.deepcopy(base, {id(p): p for p in base.parameters()}), kind)
        for _ in range(checks.whole("num_experts", num_experts))
    ]
