"""BidNet: a shared trunk and a cheap first guess, then a second look from the towers that win."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute import BiddingRouter, DenseRouter, MixtureOfExperts, TopKRouter


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def stages(inputs: int, width: int, classes: int) -> nn.Sequential:
    """From 16×16 features to logits, through stages at 8×8 and 4×4."""
    layers = []
    for before, after in pairwise([inputs, width, 2 * width]):
        layers += [conv(before, after, stride=2), Residual(conv(after, after), conv(after, after))]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, classes)]
    return nn.Sequential(*layers)


def tower(inputs: int, width: int, classes: int) -> nn.Sequential:
    """Only towers work at 16×16, where a multiply-add takes the most time."""
    return nn.Sequential(conv(inputs, inputs), *stages(inputs, width, classes))


class Static(nn.Module):
    """The trunk and one head. With a tower for its head, it is BidNet's static baseline."""

    def __init__(self, trunk: int, head: nn.Module) -> None:
        super().__init__()
        self.trunk, self.head = conv(3, trunk, size=4, stride=2), head

    def features(self, images: Tensor) -> Tensor:
        """`images` are [batch, 32, 32, 3] bytes, which makes every activation channels-last."""
        pixels = images.permute(0, 3, 1, 2).to(self.trunk[0].weight.dtype, copy=True)
        return self.trunk(pixels.div_(64).sub_(2))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self(images), labels)


class BidNet(Static):
    def __init__(
        self, routing_type: str, trunk: int, guess: int, towers: Sequence[int], classes: int
    ) -> None:
        super().__init__(trunk, stages(trunk, guess, classes))
        self.fitted = routing_type == "fitted"
        size = 2 * classes, len(towers)
        router = {
            "dense": lambda: DenseRouter(*size),
            "topk": lambda: TopKRouter(*size, k=1),
            "softmax": lambda: BiddingRouter(*size, min_experts=0, scale=1),
            # A tower knows better than the first guess, so it counts twice.
            "fitted": lambda: BiddingRouter(*size, bids="value", scale=2),
        }[routing_type]()
        experts = [tower(trunk, width, classes) for width in towers]
        self.towers = MixtureOfExperts(experts, router, example_input=torch.zeros(1, trunk, 16, 16))

    def first_look(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What every image gets: its features, the first guess, and what the router sees."""
        features = self.features(images)
        guess = self.head(features)
        # The router sees which classes the first guess wavers between, and how much.
        odds = guess.detach().float().softmax(-1)
        return features, guess, torch.cat([odds, odds.sort(-1).values], dim=-1)

    def forward(self, images: Tensor) -> Tensor:
        features, guess, doubts = self.first_look(images)
        second_look, routing = self.towers(features, route_on=doubts, return_routing=True)
        return (guess + second_look) / (1 + routing.weights.sum(-1, keepdim=True))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if not self.fitted:
            return super().loss(images, labels)
        # Every tower learns from every image. The bids are fitted afterwards.
        features = self.features(images)
        logits = [part(features).float() for part in (self.head, *self.towers.experts)]
        ensemble = torch.stack(logits[1:]).mean(0).detach().softmax(-1)
        lesson = F.cross_entropy(logits[0], ensemble)
        return sum(cross_entropy(each, labels) for each in logits) + lesson


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)
