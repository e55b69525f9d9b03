"""Repeat the comparisons of "Deconstructing Lottery Tickets" (Zhou et al., 2019).

python examples/supermask.py                                      # 300-100 on MNIST
python examples/supermask.py --network conv2 --data uoft-cs/cifar10
"""

import copy
import json
import statistics
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Literal

import torch
from hardware import DEVICE
from image_data import Data
from jsonargparse import auto_cli
from jsonargparse.typing import ClosedUnitInterval, PositiveInt
from matplotlib.figure import Figure
from supermask_networks import NETWORKS, Network, accuracy, build, load, train
from torch import nn
from tqdm import tqdm

from bidroute import BiddingRouter, LagrangianComputeController, MixtureOfExperts, supermask, track

# Each curve's tickets: the criterion, then what kept weights start from, whether they keep their
# sign, and what pruned weights are frozen at.
RETRAINED = {
    "criteria": {name: (name, "rewind", False, "zero") for name in supermask.CRITERIA},
    "signs": {"rewind": ("large_final", "rewind", False, "zero")}
    | {
        f"{kept}{', signs kept' * sign}": ("large_final", kept, sign, "zero")
        for kept in ("reshuffle", "constant")
        for sign in (False, True)
    },
    "pruned weights": {
        p: ("large_final", "rewind", False, p) for p in ("zero", "initial", "zero_if_shrunk")
    },
}
SIGNED = "large_final_same_sign", "constant", True, "zero"
UNTRAINED = RETRAINED["criteria"] | {"same sign, on signed constants": SIGNED}
UNTRAINED_KEEP = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.9]

Curves = dict[str, dict[float, list[float]]]  # accuracies by name, share kept and seed


def signed_constants(model: nn.Module) -> nn.Module:
    """Keep only the signs of an untrained model's weights."""
    initial = copy.deepcopy(model.state_dict())
    masks = supermask.select(model, initial, keep=1)
    return supermask.bake(supermask.apply(model, masks, initial, kept="constant", keep_sign=True))


def compare(
    network: Network, data: Data, seed: int, steps: list[int], keep: tuple[float, ...], curves: dict
) -> dict[str, float]:
    """Add one seed's accuracies to `curves`, and return its headline figures."""
    torch.manual_seed(seed)
    dense_steps, ticket_steps, mask_steps = steps
    dense = build(network, data)
    untrained, initial = copy.deepcopy(dense), copy.deepcopy(dense.state_dict())
    train(dense, data.train, dense_steps, network.lr)

    def ticket(share: float, criterion: str, kept: str, sign: bool, pruned: str) -> nn.Module:
        masks = supermask.select(dense, initial, share, criterion, seed=seed)
        options = {"kept": kept, "keep_sign": sign, "pruned": pruned, "seed": seed}
        return supermask.apply(copy.deepcopy(dense), masks, initial, **options)

    @cache
    def retrained(share: float, *recipe: str | bool) -> float:
        model = train(ticket(share, *recipe), data.train, ticket_steps, network.lr)
        return accuracy(model, data.test)

    named = [(title, *pair) for title, each in RETRAINED.items() for pair in each.items()]
    for title, name, recipe in tqdm(named, f"seed {seed}: tickets"):
        curves[title][name][1].append(retrained(1, *RETRAINED["signs"]["rewind"]))
        for share in keep:
            curves[title][name][share].append(retrained(share, *recipe))
    for name, recipe in tqdm(UNTRAINED.items(), f"seed {seed}: untrained"):
        for share in UNTRAINED_KEEP:
            curves["untrained"][name][share].append(accuracy(ticket(share, *recipe), data.test))

    best = max(UNTRAINED_KEEP, key=lambda share: accuracy(ticket(share, *SIGNED), data.validation))
    models = {"untrained": untrained, "trained": dense, "criterion": ticket(best, *SIGNED)}
    kinds = [("learned", "threshold", network.mask_lr), ("bernoulli", "bernoulli", 0.3)]
    for name, kind, lr in tqdm(kinds, f"seed {seed}: learned masks"):
        model = supermask.learn(signed_constants(copy.deepcopy(untrained)), kind)
        smooth = kind == "threshold"
        models[name] = train(model, data.train, mask_steps, lr, network.mask_batch, smooth=smooth)
    return {f"{name}_accuracy": accuracy(model, data.test) for name, model in models.items()}


def mask_experts(network: Network, data: Data, steps: int) -> dict[str, dict[str, float]]:
    """Eight masks over one narrow network, two an image on average, beside one mask as dear."""
    image, recipe = data.train.images[:1], (data.train, steps, network.mask_lr, network.mask_batch)
    narrow = signed_constants(build(network._replace(hidden=[32, 32]), data))
    layer = MixtureOfExperts(
        supermask.mask_experts(narrow, 8),
        BiddingRouter(image.numel(), 8, device=DEVICE),
        pool=nn.Flatten(),
        example_input=image,
    )
    train(layer, *recipe, smooth=True, controller=LagrangianComputeController(layer, 0.25))
    with track(layer) as usage:
        experts = {"accuracy": accuracy(layer, data.test)}
    experts["flops"] = usage.flops / len(data.test.labels)

    def flops(width: int) -> int:
        return 2 * width * (image.numel() + width + len(data.classes))

    width = next(width for width in range(1, 1000) if flops(width) >= experts["flops"])
    single = supermask.learn(signed_constants(build(network._replace(hidden=[width] * 2), data)))
    score = accuracy(train(single, *recipe, smooth=True), data.test)
    return {"mask_experts": experts, "single_mask": {"accuracy": score, "flops": flops(width)}}


def bands(curves: Curves, title: str) -> Figure:
    """The mean accuracy at each share of weights kept, in a band that spans the seeds."""
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (name, points) in enumerate(curves.items()):
        shares, seeds = list(points), torch.tensor(list(points.values()))
        color = f"C{index}" if index < 10 else "black"
        axes.plot(shares, seeds.mean(1), marker=".", label=name, color=color)
        axes.fill_between(shares, *seeds.aminmax(dim=1), color=color, alpha=0.15, linewidth=0)
    axes.set(title=title, xlabel="share of weights kept", ylabel="test accuracy", xscale="log")
    axes.set_xticks(shares, [f"{share:.0%}" for share in shares])
    axes.minorticks_off()
    axes.invert_xaxis()
    figure.legend(loc="outside right", frameon=False)
    return figure


def main(
    data: str = "ylecun/mnist",
    out: Path = Path("runs/supermask"),
    network: Literal["fc", "conv2", "conv4", "conv6"] = "fc",
    steps: PositiveInt = 2000,
    ticket_steps: PositiveInt = 700,
    mask_steps: PositiveInt = 8000,
    keep: tuple[ClosedUnitInterval, ...] = (0.3, 0.1, 0.03),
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
    images, budget = load(data), [steps, ticket_steps, mask_steps]
    out.mkdir(parents=True, exist_ok=True)
    shares = tuple(sorted(set(keep) - {1}, reverse=True))
    curves = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    runs = [compare(NETWORKS[network], images, s, budget, shares, curves) for s in range(seeds)]
    metrics = {name: statistics.mean(run[name] for run in runs) for name in runs[0]}
    if network == "fc":
        metrics |= mask_experts(NETWORKS[network], images, mask_steps // 2 + 1)
    print(json.dumps(metrics, indent=2))
    everything = metrics | {"seeds": runs, "curves": curves}
    (out / "metrics.json").write_text(json.dumps(everything, indent=2))
    for title, each in curves.items():
        bands(each, title).savefig(out / f"{title.replace(' ', '_')}.png")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
