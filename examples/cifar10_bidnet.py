"""Train BidNet on CIFAR-10: towers bid for each image, and only the winners run.

    python examples/cifar10_bidnet.py --config examples/configs/softmax.yaml --epochs 3

A run that was interrupted resumes from the checkpoint in its --out folder.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import image_data
import torch
from choices import choice
from cifar10_model import BidNet
from cifar10_training import train
from hardware import DEVICE, autocast
from image_data import Split
from jsonargparse import auto_cli
from jsonargparse.typing import ClosedUnitInterval, NonNegativeFloat, PositiveFloat, PositiveInt
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import bidroute
from bidroute import plot

RoutingType = choice("dense", "topk", "softmax", "fitted")
BUDGETS = [0, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1]


@dataclass
class Config:
    """Train BidNet on CIFAR-10.

    Args:
        routing_type: dense runs every tower, topk the best bidder and softmax those whose bid
            beats the price, all trained end to end. fitted trains the towers, then the bids.
        target_compute: The towers' budget, from 0 to 1 (softmax and fitted).
        lambda_compute: The first price (softmax).
        lambda_lr: How fast the price moves; 0 keeps it fixed (softmax).
        trunk: Channels of the shared trunk.
        guess: Channels of the first guess, which double in its second stage.
        towers: Channels of each expert, likewise.
        data: A hub id or a folder.
        out: The folder for the checkpoint, metrics.json and plots. Default: runs/ROUTING_TYPE.
    """

    routing_type: RoutingType = "fitted"
    target_compute: ClosedUnitInterval = 0.2
    lambda_compute: NonNegativeFloat = 1.0
    lambda_lr: ClosedUnitInterval = 0.3
    trunk: PositiveInt = 32
    guess: PositiveInt = 32
    towers: list[PositiveInt] = field(default_factory=lambda: [64, 96])
    epochs: PositiveInt = 6
    batch_size: PositiveInt = 256
    lr: PositiveFloat = 0.05
    seed: int = 0
    data: str = "uoft-cs/cifar10"
    out: Path | None = None

    def __post_init__(self) -> None:
        if empty := [name for name, value in vars(self).items() if value is None and name != "out"]:
            raise SystemExit(f"{', '.join(empty)} has no value. Give it one, or leave it out.")


@torch.no_grad()
def evaluate(model: BidNet, split: Split) -> tuple[dict[str, float], bidroute.LayerUsage]:
    model.eval()
    bids = []
    with (
        model.towers.router.register_forward_hook(lambda _, __, routing: bids.append(routing.bids)),
        autocast(),
        FlopCounterMode(display=False) as counter,
        bidroute.track(model) as usage,
    ):
        logits = torch.cat([model(images.to(DEVICE)) for images in split.images.split(256)])
    figures = {
        "accuracy": (logits.argmax(-1).cpu() == split.labels).float().mean().item(),
        "flops": counter.get_total_flops() / len(logits),
        "active_experts": usage.layers["towers"].loads.sum().item() / len(logits),
        "routing_entropy": torch.distributions.Categorical(torch.cat(bids)).entropy().mean().item(),
        "lambda": float(getattr(model.towers.router, "price", 0)),
    }
    return figures, usage.layers["towers"]


def time_towers(model: BidNet, images: Tensor) -> None:
    """Price the towers by their time on as few images as they get from a batch."""
    with torch.no_grad():
        model.towers.time_experts(model.eval().features(images[:32].to(DEVICE)))


def fit(model: BidNet, images: Tensor, target_compute: float) -> None:
    """Fit the bids on images that the towers have not trained on. No labels are needed."""
    with autocast():
        time_towers(model, images)
        bidroute.fit_bids(
            model, images.split(128), target_compute=target_compute, steps=200, loss="kl", noise=2
        )


def extremes(images: Tensor, flops: Tensor, count: int = 24) -> Figure:
    """The images that got the least and the most compute."""
    figure = Figure((9, 4), layout="constrained")
    order = flops.argsort(stable=True)
    ends = {"least": order[:count], "most": order[-count:]}
    for axes, (name, rows) in zip(figure.subplots(2), ends.items(), strict=True):
        axes.imshow(torch.cat([torch.cat(list(row), 1) for row in images[rows].chunk(2)]).numpy())
        axes.set_title(f"{name} compute: {flops[rows].mean() / 2e6:.0f}M multiply-adds in towers")
        axes.set_axis_off()
    return figure


def claim_folder(config: Config) -> Path:
    """Make the output folder, unless it holds a checkpoint of a run with other settings."""
    out = config.out or Path("runs", config.routing_type)
    settings = {k: v for k, v in asdict(config).items() if k not in ("data", "out")}
    if (out / "checkpoint.pt").exists():
        saved = json.loads((out / "config.json").read_text())
        if others := {k: v for k, v in saved.items() if v != settings.get(k)}:
            raise SystemExit(f"{out} holds a run with {others}. Pass another --out, or delete it.")
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(settings, indent=2))
    return out


def main(config: Config) -> None:
    data = image_data.load(config.data)
    if (shape := list(data.train.images.shape[1:])) != [32, 32, 3]:
        raise SystemExit(f"--data must hold images of shape [32, 32, 3], got {shape}")
    out = claim_folder(config)
    torch.manual_seed(config.seed)
    model = BidNet(
        config.routing_type, config.trunk, config.guess, config.towers, len(data.classes)
    )

    controller = None
    if config.routing_type == "softmax":
        controller = bidroute.LagrangianComputeController(
            model,
            config.target_compute,
            lambda_compute=config.lambda_compute,
            lambda_lr=config.lambda_lr,
            compute_weight=1.0,
        )
    elif config.routing_type != "fitted":
        controller = bidroute.LagrangianComputeController(model)  # It only balances the load.
    history = train(
        model,
        data.train,
        epochs=config.epochs,
        batch_size=config.batch_size,
        lr=config.lr,
        checkpoint=out / "checkpoint.pt",
        validate=lambda: evaluate(model, data.validation)[0],
        controller=controller,
    )

    dial = []
    if config.routing_type == "fitted":
        fit(model, data.validation.images, config.target_compute)
        for budget in BUDGETS:
            bidroute.set_compute(model, budget)
            dial.append({"budget": budget, **evaluate(model, data.test)[0]})
        bidroute.set_compute(model, config.target_compute)
    test, usage = evaluate(model, data.test)
    torch.save(model.state_dict(), out / "model.pt")
    metrics = {
        "test_accuracy": test["accuracy"],
        "test_macs": test["flops"] / 2,
        "test_compute": usage.compute,
        "epochs": history["epochs"],
        "dial": dial,
    }
    (out / "metrics.json").write_text(json.dumps(metrics, indent=2))

    curves = {name: [epoch[name] for epoch in history["epochs"]] for name in history["epochs"][0]}
    plot.training_curves(curves).savefig(out / "training.png")
    plot.expert_usage(usage.won, data.test.labels, data.classes).savefig(out / "usage.png")
    extremes(data.test.images, usage.item_flops).savefig(out / "extremes.png")
    if controller:
        target = controller.target_compute
        plot.budget(history["compute"], history["lambda"], target).savefig(out / "budget.png")
    if dial:
        points = {"fitted bids": [(point["flops"] / 2, point["accuracy"]) for point in dial]}
        figure = plot.quality(points, xlabel="multiply-adds", ylabel="test accuracy", log=True)
        figure.savefig(out / "dial.png")
    print(
        f"{test['accuracy']:.2%} test accuracy at {test['flops'] / 2e6:.1f}M multiply-adds an image"
    )
    print(f"Plots and metrics.json are in {out}")


if __name__ == "__main__":
    main(auto_cli(Config, as_positional=False))
