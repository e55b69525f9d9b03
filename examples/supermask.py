"""Repeat the comparisons of "Deconstructing Lottery Tickets" (Zhou et al., 2019).

python examples/supermask.py                                      # 300-100 on MNIST
python examples/supermask.py --network conv2 --data uoft-cs/cifar10
python examples/supermask.py --parts [iterative] --only signs     # hours
"""

import copy
import json
import re
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from choices import choice
from hardware import DEVICE
from image_data import Data
from jsonargparse import auto_cli
from jsonargparse.typing import ClosedUnitInterval, OpenUnitInterval, PositiveFloat, PositiveInt
from matplotlib.figure import Figure
from supermask_networks import NETWORKS, Network, accuracy, build, load, train
from supermask_progress import Progress, fingerprint
from supermask_pruning import Recipe, prune
from torch import nn
from tqdm import tqdm

from bidroute import BiddingRouter, LagrangianComputeController, MixtureOfExperts, supermask, track

NetworkName = choice(*NETWORKS)
OptimizerName = choice("sgd", "adam")
Part = choice("one_shot", "threshold", "bernoulli", "experts", "iterative")

# The recipe of each curve's tickets.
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


def dense_pair(
    network: Network, data: Data, progress: Progress, steps: int
) -> tuple[nn.Module, nn.Module]:
    """A network before and after training."""
    torch.manual_seed(progress.seed)
    untrained = build(network, data)
    file = progress.file("dense", steps)
    return untrained, train(
        copy.deepcopy(untrained), data.train, steps, network.lr, checkpoint=file
    )


def one_shot(
    network: Network,
    data: Data,
    progress: Progress,
    curves: dict[str, Curves],
    *,
    steps: int,
    ticket_steps: int,
    keep: list[float],
) -> dict[str, float]:
    """Add one seed's accuracies to `curves`, and return its headline figures."""
    untrained, dense = dense_pair(network, data, progress, steps)
    initial, seed = untrained.state_dict(), progress.seed

    def ticket(share: float, criterion: str, kept: str, sign: bool, pruned: str) -> nn.Module:
        masks = supermask.select(dense, initial, share, criterion, seed=seed)
        options = {"kept": kept, "keep_sign": sign, "pruned": pruned, "seed": seed}
        return supermask.apply(copy.deepcopy(dense), masks, initial, **options)

    def score(share: float, recipe: Recipe, more_steps: int) -> float:
        def compute() -> float:
            model = train(ticket(share, *recipe), data.train, more_steps, network.lr)
            return accuracy(model, data.test)

        return progress.once(compute, "ticket", steps, more_steps, share, *recipe)

    named = [(title, *pair) for title, each in RETRAINED.items() for pair in each.items()]
    for title, name, recipe in tqdm(named, f"seed {seed}: tickets"):
        curves[title][name][1].append(score(1, RETRAINED["signs"]["rewind"], ticket_steps))
        for share in keep:
            curves[title][name][share].append(score(share, recipe, ticket_steps))
    for name, recipe in tqdm(UNTRAINED.items(), f"seed {seed}: untrained"):
        for share in UNTRAINED_KEEP:
            curves["untrained"][name][share].append(score(share, recipe, 0))

    best = max(UNTRAINED_KEEP, key=lambda share: accuracy(ticket(share, *SIGNED), data.validation))
    models = {"untrained": untrained, "trained": dense, "criterion": ticket(best, *SIGNED)}
    return {f"{name}_accuracy": accuracy(model, data.test) for name, model in models.items()}


def learned(
    network: Network, data: Data, progress: Progress, kind: str, steps: int, lr: float, sgd: bool
) -> nn.Module:
    """The untrained network's signs, under a trained mask."""
    torch.manual_seed(progress.seed)
    model = supermask.learn(signed_constants(build(network, data)), kind)
    options = {"sgd": sgd, "checkpoint": progress.file(kind, steps, lr, sgd)}
    print(f"seed {progress.seed}: {kind} mask", flush=True)
    smooth = kind == "threshold"
    return train(model, data.train, steps, lr, network.mask_batch, smooth=smooth, **options)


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
    ticks = shares[:: len(shares) // 10 + 1]
    axes.set_xticks(ticks, [f"{100 * share:.3g}%" for share in ticks])
    axes.minorticks_off()
    axes.invert_xaxis()
    figure.legend(loc="outside right", frameon=False)
    return figure


def main(
    data: str = "ylecun/mnist",
    out: Path = Path("runs/supermask"),
    network: NetworkName = "fc",
    steps: PositiveInt = 2000,
    ticket_steps: PositiveInt = 700,
    mask_steps: PositiveInt = 8000,
    keep: tuple[ClosedUnitInterval, ...] = (0.3, 0.1, 0.03),
    seeds: PositiveInt = 2,
    parts: tuple[Part, ...] = ("one_shot", "threshold", "bernoulli", "experts"),
    bernoulli_optimizer: OptimizerName = "adam",
    bernoulli_lr: PositiveFloat | None = None,
    rounds: PositiveInt = 24,
    rate: OpenUnitInterval = 0.2,
    round_steps: PositiveInt = 50_000,
    only: str = "",
) -> None:
    """Compare lottery tickets and supermasks. Run it again to continue after an interruption.

    Args:
        data: A hub id or a folder.
        out: The folder for metrics.json, plots and checkpoints.
        steps: Training steps of the dense network.
        ticket_steps: Training steps of each one-shot ticket.
        mask_steps: Training steps of each learned mask.
        keep: The shares of weights that one-shot tickets keep.
        parts: What to run. Mask experts need the network fc.
        bernoulli_optimizer: The paper's is SGD with momentum, which needs far more steps.
        bernoulli_lr: By default the network's own for Adam, and the paper's 100 for SGD.
        rounds: Of iterative pruning.
        rate: The share of a hidden linear layer's weights that each round prunes.
        round_steps: Training steps of each round.
        only: Prune iteratively just for the curves whose title/name matches this pattern.
    """
    recipes = {
        (title, name): recipe
        for title, each in RETRAINED.items()
        for name, recipe in each.items()
        if re.search(only, f"{title}/{name}")
    }
    if not recipes:
        names = [f"{title}/{name}" for title, each in RETRAINED.items() for name in each]
        raise SystemExit(f"--only {only!r} matches none of {names}")
    images, net, sgd = load(data), NETWORKS[network], bernoulli_optimizer == "sgd"
    bernoulli_lr = bernoulli_lr or (100 if sgd else net.bernoulli_lr)
    folder = out / "checkpoints" / f"{network}-{fingerprint(images)}"
    shares = sorted(set(keep) - {1}, reverse=True)
    curves, runs = defaultdict(lambda: defaultdict(lambda: defaultdict(list))), []
    for seed in range(seeds):
        progress, run = Progress(folder, seed), {}
        setting = net, images, progress
        if "one_shot" in parts:
            run |= one_shot(*setting, curves, steps=steps, ticket_steps=ticket_steps, keep=shares)
        if "threshold" in parts:
            model = learned(*setting, "threshold", mask_steps, net.mask_lr, sgd=False)
            run["learned_accuracy"] = accuracy(model, images.test)
        if "bernoulli" in parts:
            model = learned(*setting, "bernoulli", mask_steps, bernoulli_lr, sgd)
            run["bernoulli_accuracy"] = accuracy(model, images.test, draws=10)
            run["bernoulli_eval_mode_accuracy"] = accuracy(model, images.test)
            run["bernoulli_validation_accuracy"] = accuracy(model, images.validation, draws=10)
        if "iterative" in parts:
            for (title, name), recipe in recipes.items():
                found = prune(*setting, recipe, rounds=rounds, rate=rate, steps=round_steps)
                for share, score in found.items():
                    curves[f"{title}, iterative"][name][share].append(score)
        runs.append(run)

    metrics = {name: statistics.mean(run[name] for run in runs) for name in runs[0]}
    if "experts" in parts and network == "fc":
        compute = partial(mask_experts, net, images, mask_steps // 2 + 1)
        metrics |= Progress(folder, 0).once(compute, "experts", mask_steps)
    print(json.dumps(metrics, indent=2))
    everything = metrics | {"seeds": runs, "curves": curves}
    (out / "metrics.json").write_text(json.dumps(everything, indent=2))
    for title, each in curves.items():
        bands(each, title).savefig(out / f"{re.sub('[, ]+', '_', title)}.png")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
