"""The networks of "Deconstructing Lottery Tickets", and their training, for supermask.py."""

import math
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import image_data
import torch
import torch.nn.functional as F
from hardware import DEVICE, autocast
from image_data import Data, Split
from supermask_progress import save
from torch import Tensor, nn

from bidroute import LagrangianComputeController

VALIDATE_EVERY = 100
SAVE_EVERY = 500


class Network(NamedTuple):
    stages: list[int]  # the channels of each pair of convolutions
    hidden: list[int]
    lr: float  # Adam's rate for the weights, as in the paper
    mask_lr: float  # and for the scores of a threshold mask
    mask_batch: int
    bernoulli_lr: float = 0.05  # Adam's rate for the scores of a Bernoulli mask


NETWORKS = {
    "fc": Network([], [300, 100], 1.2e-3, 3e-3, 240, 0.3),
    "conv2": Network([64], [256, 256], 2e-4, 1.5e-3, 120),
    "conv4": Network([64, 128], [256, 256], 3e-4, 1.5e-3, 120),
    "conv6": Network([64, 128, 256], [256, 256], 3e-4, 1.5e-3, 120),
}


def load(source: str) -> Data:
    """The data, standardised, with channels first and on the device."""
    data = image_data.load(source)
    deviation, mean = torch.std_mean(data.train.images.float())
    splits = (
        Split(((images - mean) / deviation).permute(0, 3, 1, 2).to(DEVICE), labels.to(DEVICE))
        for images, labels in data[:3]
    )
    return Data(*splits, data.classes)


def build(network: Network, data: Data) -> nn.Module:
    layers, (channels, side, _) = [], data.train.images.shape[1:]
    for width in network.stages:
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
        channels, side = width, side // 2
    layers.append(nn.Flatten())
    for inputs, outputs in pairwise([channels * side**2, *network.hidden, len(data.classes)]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    model = nn.Sequential(*layers[:-1])
    for name, parameter in model.named_parameters():
        (nn.init.xavier_normal_ if name.endswith("weight") else nn.init.zeros_)(parameter)
    return model.to(DEVICE)


def varied(x: Tensor, step: int) -> Tensor:
    """Mirror every other batch of photos. Move digits by up to a pixel."""
    if x.shape[1] == 3:
        return x.flip(-1) if step % 2 else x
    return x.roll((step % 3 - 1, step // 3 % 3 - 1), (2, 3))


def train(
    model: nn.Module,
    split: Split,
    steps: int,
    lr: float,
    batch_size: int = 60,
    *,
    sgd: bool = False,
    falling: bool = True,
    smooth: bool = False,
    controller: LagrangianComputeController | None = None,
    checkpoint: Path | None = None,
    best: tuple[nn.Module, Split] | None = None,
) -> nn.Module:
    """Train with Adam, or with `sgd` and momentum.

    Args:
        falling: Whether the rate falls to 0 over the second half.
        smooth: Adds momentum, label smoothing and `varied` images.
        checkpoint: A file to continue from, and to save to.
        best: A copy of `model`, which gets the state with the least loss on this split.
    """
    parameters = [p for p in model.parameters() if p.requires_grad]
    if sgd:
        optimizer = torch.optim.SGD(parameters, lr, momentum=0.9, fused=True)
    else:
        optimizer = torch.optim.Adam(parameters, lr, (0.97 if smooth else 0.9, 0.999), fused=True)
    epochs = range(steps * batch_size // len(split.labels) + 1)
    batches = torch.cat([torch.randperm(len(split.labels)) for _ in epochs]).split(batch_size)
    done, least = 0, math.inf
    stateful = {"model": model, "optimizer": optimizer} | ({"best": best[0]} if best else {})
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for name, state in saved["states"].items():
            stateful[name].load_state_dict(state)
        done, least = saved["done"], saved["least"]
        torch.set_rng_state(saved["random"])

    model.train()
    for step in range(done, steps):
        optimizer.param_groups[0]["lr"] = lr * (min(1, 2 - 2 * step / steps) if falling else 1)
        x, y = split.images[batches[step]], split.labels[batches[step]]
        x = varied(x, step) if smooth else x
        with autocast():
            loss = F.cross_entropy(model(x), y, label_smoothing=0.1 * smooth)
        (loss + controller.penalty() if controller else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if controller:
            controller.step()

        done = step + 1
        if best and (done % VALIDATE_EVERY == 0 or done == steps):
            loss = F.cross_entropy(logits(model, best[1]), best[1].labels).item()
            if loss < least:
                least = loss
                best[0].load_state_dict(model.state_dict())
        if checkpoint and (done % SAVE_EVERY == 0 or done == steps):
            states = {name: part.state_dict() for name, part in stateful.items()}
            if done == steps:
                del states["optimizer"]
            random = torch.get_rng_state()
            save({"states": states, "done": done, "least": least, "random": random}, checkpoint)
    return model


@torch.no_grad()
def logits(model: nn.Module, split: Split) -> Tensor:
    """In the mode that `model` is in, under one draw of any Bernoulli masks."""
    with autocast(), nn.utils.parametrize.cached():
        return torch.cat([model(x) for x in split.images.split(250)]).float()


def accuracy(model: nn.Module, split: Split, draws: int = 0) -> float:
    """In eval mode, or the mean over `draws` of Bernoulli masks, which the paper reports."""
    model.train(draws > 0)
    guesses = torch.stack([logits(model, split).argmax(1) for _ in range(max(draws, 1))])
    return (guesses == split.labels).float().mean().item()
