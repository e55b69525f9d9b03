"""The networks of "Deconstructing Lottery Tickets", and their training, for supermask.py."""

from itertools import pairwise
from typing import NamedTuple

import image_data
import torch
import torch.nn.functional as F
from hardware import DEVICE, autocast
from image_data import Data, Split
from torch import Tensor, nn

from bidroute import LagrangianComputeController


class Network(NamedTuple):
    stages: list[int]  # the channels of each pair of convolutions
    hidden: list[int]
    lr: float  # Adam's rate for the weights, as in the paper
    mask_lr: float  # and for the scores of a threshold mask
    mask_batch: int


NETWORKS = {
    "fc": Network([], [300, 100], 1.2e-3, 3e-3, 240),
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
    smooth: bool = False,
    controller: LagrangianComputeController | None = None,
) -> nn.Module:
    """Adam, with a falling rate. `smooth` adds momentum, label smoothing and `varied` images."""
    parameters = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(parameters, lr, (0.97 if smooth else 0.9, 0.999), fused=True)
    epochs = range(steps * batch_size // len(split.labels) + 1)
    order = torch.cat([torch.randperm(len(split.labels)) for _ in epochs])
    for step, rows in enumerate(order.split(batch_size)[:steps]):
        optimizer.param_groups[0]["lr"] = lr * min(1, 2 - 2 * step / steps)
        x, y = split.images[rows], split.labels[rows]
        x = varied(x, step) if smooth else x
        with autocast():
            loss = F.cross_entropy(model(x), y, label_smoothing=0.1 * smooth)
        (loss + controller.penalty() if controller else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if controller:
            controller.step()
    return model


@torch.no_grad()
def accuracy(model: nn.Module, split: Split) -> float:
    with autocast(), nn.utils.parametrize.cached():
        guesses = torch.cat([model.eval()(x).argmax(1) for x in split.images.split(250)])
    return (guesses == split.labels).float().mean().item()
