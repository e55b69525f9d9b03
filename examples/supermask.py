"""Repeat the comparisons of "Deconstructing Lottery Tickets" (Zhou et al., 2019).

python examples/supermask.py                                      # 300-100 on MNIST
python examples/supermask.py --network conv2 --data uoft-cs/cifar10
"""

import copy
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import image_data
import torch
import torch.nn.functional as F
from hardware import DEVICE, autocast
from image_data import Split
from jsonargparse import auto_cli
from jsonargparse.typing import PositiveInt
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

from bidroute import BiddingRouter, LagrangianComputeController, MixtureOfExperts, supermask, track

# The paper's networks: channels of each pair of convolutions, hidden units, and Adam's rate.
NETWORKS = {
    "fc": ([], [300, 100], 1.2e-3),
    "conv2": ([64], [256, 256], 2e-4),
    "conv4": ([64, 128], [256, 256], 3e-4),
    "conv6": ([64, 128, 256], [256, 256], 3e-4),
}
# Each comparison retrains tickets with these options of select and apply.
COMPARISONS = {
    "criteria": {name: (name, {}) for name in supermask.CRITERIA},
    "signs": {
        f"{kept}{', signs kept' * sign}": ("large_final", {"kept": kept, "keep_sign": sign})
        for kept in ("redraw", "constant")
        for sign in (False, True)
    },
    "pruned weights": {
        p: ("large_final", {"pruned": p}) for p in ("zero", "initial", "zero_if_shrunk")
    },
}
UNTRAINED_KEEP = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8]


def build(network: str, shape: torch.Size, classes: int) -> nn.Module:
    stages, hidden, _ = NETWORKS[network]
    layers, (channels, side, _) = [], shape
    for width in stages:
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        channels, side = width, side // 2
    layers.append(nn.Flatten())
    for inputs, outputs in zip([channels * side**2, *hidden], [*hidden, classes], strict=True):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    model = nn.Sequential(*layers[:-1])
    for name, parameter in model.named_parameters():
        (nn.init.xavier_normal_ if name.endswith("weight") else nn.init.zeros_)(parameter)
    return model.to(DEVICE)


def train(
    model: nn.Module,
    split: Split,
    steps: int,
    lr: float,
    batch_size: int = 60,
    controller: LagrangianComputeController | None = None,
) -> nn.Module:
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr, fused=True)
    for step, rows in enumerate(torch.randint(len(split.labels), (steps, batch_size))):
        optimizer.param_groups[0]["lr"] = lr * min(1, 2 - 2 * step / steps)
        with autocast():
            loss = F.cross_entropy(model.train()(split.images[rows]), split.labels[rows])
        (loss + controller.penalty() if controller else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if controller:
            controller.step()
    return model


@torch.no_grad()
def accuracy(model: nn.Module, split: Split) -> float:
    with autocast():
        guesses = torch.cat([model.eval()(x).argmax(1) for x in split.images.split(1000)])
    return (guesses == split.labels).float().mean().item()


def bands(curves: dict[str, dict[float, list[float]]], title: str) -> Figure:
    """The mean accuracy at each share of weights kept, in a band that spans the seeds."""
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        seeds = torch.tensor(list(points.values()))
        (line,) = axes.plot(list(points), seeds.mean(1), marker=".", label=name)
        axes.fill_between(list(points), *seeds.aminmax(dim=1), color=line.get_color(), alpha=0.15)
    axes.set(title=title, xlabel="share of weights kept", ylabel="test accuracy", xscale="log")
    axes.invert_xaxis()
    figure.legend(loc="outside right", frameon=False)
    return figure


def mask_experts(fresh: Callable[[], nn.Module], data: list[Split], steps: int) -> dict[str, float]:
    """Four masks over one random network, with one for each image: a single mask's FLOPs."""
    pixels = data[0].images[0].numel()
    router = BiddingRouter(pixels, 4, device=DEVICE)
    layer = MixtureOfExperts(
        supermask.mask_experts(fresh(), 4),
        router,
        pool=nn.Flatten(),
        example_input=data[0].images[:1],
    )
    train(layer, data[0], steps, 0.01, 240, LagrangianComputeController(layer, 0.25))
    with track(layer) as usage:
        score = accuracy(layer, data[2])
    return {"accuracy": score, "flops": usage.flops / len(data[2].labels)}


def main(
    data: str = "ylecun/mnist",
    out: Path = Path("runs/supermask"),
    network: Literal["fc", "conv2", "conv4", "conv6"] = "fc",
    steps: PositiveInt = 2000,
    ticket_steps: PositiveInt = 500,
    mask_steps: PositiveInt = 4000,
    keep: tuple[float, ...] = (0.3, 0.1, 0.03),
    seeds: PositiveInt = 2,
) -> None:
    """Compare lottery tickets and supermasks.

    Args:
        data: A hub id or a folder.
        out: The folder for metrics.json and plots.
        steps: Training steps of the dense network.
        ticket_steps: Training steps of each ticket.
        mask_steps: Training steps of each learned mask.
        keep: The shares of weights that tickets keep.
    """
    loaded = image_data.load(data)
    pixels = loaded.train.images.float()
    mean, deviation = pixels.mean(), pixels.std()
    splits = [
        Split(((s.images - mean) / deviation).permute(0, 3, 1, 2).to(DEVICE), s.labels.to(DEVICE))
        for s in loaded[:3]
    ]
    (training, validation, test), lr = splits, NETWORKS[network][2]
    curves = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    figures = defaultdict(list)
    variants = [(title, *v) for title, each in COMPARISONS.items() for v in each.items()]

    def fresh() -> nn.Module:
        return build(network, training.images.shape[1:], len(loaded.classes))

    def ticket(share: float, criterion: str, **options: object) -> nn.Module:
        masks = supermask.select(dense, initial, share, criterion, seed=seed)
        return supermask.apply(copy.deepcopy(dense), masks, initial, seed=seed, **options)

    for seed in range(seeds):
        torch.manual_seed(seed)
        dense = fresh()
        initial = copy.deepcopy(dense.state_dict())
        figures["untrained_accuracy"].append(accuracy(dense, test))
        figures["trained_accuracy"].append(accuracy(train(dense, training, steps, lr), test))
        for title, name, (criterion, options) in tqdm(variants, f"seed {seed}: tickets"):
            for share in keep:
                model = train(ticket(share, criterion, **options), training, ticket_steps, lr)
                curves[title][name][share].append(accuracy(model, test))

        signed = {"criterion": "large_final_same_sign", "kept": "constant", "keep_sign": True}
        untrained = {name: {"criterion": name} for name in supermask.CRITERIA} | {
            "signed constants": signed
        }
        for name, options in tqdm(untrained.items(), f"seed {seed}: untrained"):
            for share in UNTRAINED_KEEP:
                curves["untrained"][name][share].append(accuracy(ticket(share, **options), test))
        best = max(UNTRAINED_KEEP, key=lambda share: accuracy(ticket(share, **signed), validation))
        figures["criterion_accuracy"].append(curves["untrained"]["signed constants"][best][-1])
        for name, kind, rate in ("learned", "threshold", 0.003), ("bernoulli", "bernoulli", 0.3):
            model = supermask.learn(ticket(1, **signed), kind)
            figures[f"{name}_accuracy"].append(
                accuracy(train(model, training, mask_steps, rate, 240), test)
            )

    metrics = {name: sum(values) / seeds for name, values in figures.items()}
    metrics["mask_experts"] = mask_experts(fresh, splits, mask_steps)
    print(json.dumps(metrics, indent=2))
    out.mkdir(parents=True, exist_ok=True)
    (out / "metrics.json").write_text(json.dumps(metrics | {"curves": curves}, indent=2))
    for title, each in curves.items():
        bands(each, title).savefig(out / f"{title.replace(' ', '_')}.png")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
