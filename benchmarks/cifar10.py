"""Compare BidNet's fitted bids with static networks and other routing, all on one recipe.

    python benchmarks/cifar10.py --config examples/configs/fitted_long.yaml

Finished epochs are kept in --out, so the benchmark can be stopped and resumed.
"""

import copy
import json
import math
import sys
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path

import torch
from jsonargparse import auto_cli
from timing import hardware, interleaved, table, workers
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils.flop_counter import FlopCounterMode

import bidroute
from bidroute import plot

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import cifar10_bidnet as example
import image_data
from cifar10_model import BidNet, Static, tower
from cifar10_training import train
from hardware import DEVICE, DTYPE

Point = tuple[float, float]  # cost, accuracy
STATIC = [(48, 88), (32, 96), (32, 64), (32, 48), (32, 32)]  # the widths of a trunk and a tower
FAMILIES = {"fitted": "fitted bids", "static": "static networks"}
END_TO_END = {"softmax": "bidding, end to end", "topk": "top-1, end to end"}
TIMED_BUDGETS = [0, 0.035, 0.05, 0.06, 0.075, 0.1, 0.15, 0.3]
TIMED_CALLS = {256: 4, 1: 200}  # in each round, by the size of a batch
LEVELS = [0.9, 0.91]
COSTS = ["M multiply-adds", "ms, batch 256", "ms, batch 1"]


def train_static(config: example.Config, trunk: int, width: int) -> Static:
    data = image_data.load(config.data)
    torch.manual_seed(config.seed)
    model = Static(trunk, tower(trunk, width, len(data.classes)))
    train(
        model,
        data.train,
        epochs=config.epochs,
        batch_size=config.batch_size,
        lr=config.lr,
        checkpoint=config.out / f"static {trunk} {width} epochs {config.epochs}.pt",
        validate=lambda: {"accuracy": score(model, data.validation)[1]},
    )
    return model


def train_routed(config: example.Config, routing_type: str) -> BidNet:
    config = replace(config, routing_type=routing_type, out=config.out / routing_type)
    example.main(config)
    state = torch.load(config.out / "model.pt", weights_only=True)
    model = BidNet(
        routing_type, config.trunk, config.guess, config.towers, len(state["head.6.bias"])
    )
    model.load_state_dict(state)
    return model.to(DEVICE, memory_format=torch.channels_last)


@torch.no_grad()
def logits_of(module: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([module(batch.to(DEVICE)) for batch in inputs.split(256)]).cpu()


def score(model: nn.Module, split: image_data.Split) -> Point:
    with FlopCounterMode(display=False) as counter:
        correct = logits_of(model.eval(), split.images).argmax(-1) == split.labels
    return counter.get_total_flops() / 2e6 / len(correct), correct.float().mean().item()


def simple_policies(model: BidNet, data: image_data.Data, base: float) -> dict[str, list[Point]]:
    """Random routing and a confidence threshold over the same towers, which add to `base`."""
    costs = torch.tensor(model.towers.meter.counted().own) / 2e6

    def outcomes(split: image_data.Split) -> tuple[Tensor, Tensor, Tensor]:
        features = logits_of(model.features, split.images)
        logits = torch.stack(
            [logits_of(p, features) for p in (model.head, *model.towers.experts)], 1
        ).float()
        return logits, 1 - logits[:, 0].softmax(-1).amax(-1), split.labels

    def point(won: Tensor, logits: Tensor, labels: Tensor) -> Point:
        second_look = model.towers.router.scale * (logits[:, 1:] * won[..., None]).sum(1)
        correct = (logits[:, 0] + second_look).argmax(-1) == labels
        return base + (won * costs).sum(1).mean().item(), correct.float().mean().item()

    (logits, doubt, labels), held = outcomes(data.test), outcomes(data.validation)
    sets = [s for n in range(len(costs)) for s in combinations(range(len(costs)), n + 1)]
    sets = [torch.isin(torch.arange(len(costs)), torch.tensor(s)) for s in sets]
    curves: dict[str, list[Point]] = {"random routing": [], "confidence threshold": []}
    for budget in example.BUDGETS:
        curves["random routing"].append(
            point(torch.rand(len(labels), len(costs)) < budget, logits, labels)
        )
        # Images in doubt get one set of towers. Validation data chooses the set and the threshold.
        options = [
            (s, held[1].quantile(max(1 - budget * costs.sum() / costs[s].sum(), 0))) for s in sets
        ]
        chosen, threshold = max(
            options, key=lambda o: point(o[0] & (held[1] >= o[1])[:, None], held[0], held[2])[1]
        )
        curves["confidence threshold"].append(
            point(chosen & (doubt >= threshold)[:, None], logits, labels)
        )
    return curves


def crossing(points: list[Point], accuracy: float) -> float:
    """The cost at which a curve first reaches `accuracy`, interpolated in log cost."""
    for (low, before), (high, after) in pairwise(sorted(points)):
        if before < accuracy <= after:
            return low * (high / low) ** ((accuracy - before) / (after - before))
    return math.nan


def deployed(model: Static) -> Static:
    """With batch norms folded, and all but the router in the examples' dtype."""
    for block in list(model.eval().modules()):
        if isinstance(block, nn.Sequential) and isinstance(block[0], nn.Conv2d):
            block[0] = fuse_conv_bn_eval(block[0], block[1])
            del block[1]
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.to(DTYPE, memory_format=torch.channels_last)
    return model


@torch.inference_mode()
def milliseconds(
    models: dict[str, nn.Module], images: Tensor, batch: int, seconds: float = 40
) -> dict[str, float]:
    """Each model's mean time for a batch. A mean, since few images are dear."""
    calls = TIMED_CALLS[batch]

    def draw() -> Tensor:
        return images[torch.randint(len(images), (calls, batch))].to(DEVICE)

    rivals = {name: lambda x, m=model: [m(each) for each in x] for name, model in models.items()}
    # oneDNN compiles a kernel for each new number of images, so the warm-up is long.
    times = interleaved(rivals, draw, seconds=seconds, warm_up=int(seconds) // 2)
    return {name: ms / calls for name, ms in times.items()}


def timings(models: dict[str, nn.Module], images: Tensor) -> list[dict[str, float]]:
    """At batch 256 and 1. One image can be faster in float32, so the better time counts."""
    wide = {f"{name} in float32": copy.deepcopy(model).float() for name, model in models.items()}
    single = milliseconds(models | wide, images, batch=1)
    best = {name: min(single[name], single[f"{name} in float32"]) for name in models}
    return [milliseconds(models, images, batch=256), best]


def compare(models: dict[str, Static], data: image_data.Data, out: Path) -> None:
    models = {name: deployed(model) for name, model in models.items()}
    fitted = models.pop("fitted")
    example.time_towers(fitted, data.validation.images)  # Now the machine is idle.
    bidroute.calibrate(fitted, data.validation.images.split(256))
    for budget in TIMED_BUDGETS:
        models[f"fitted at {budget}"] = turned = copy.deepcopy(fitted)
        bidroute.set_compute(turned, budget)
    points = {name: score(model, data.test) for name, model in models.items()}
    times = timings(models, data.test.images)
    costs = {name: (macs, *(each[name] for each in times)) for name, (macs, _) in points.items()}

    def curve(family: str, cost: int = 0) -> list[Point]:
        return [(costs[name][cost], points[name][1]) for name in models if name.startswith(family)]

    curves = {label: curve(family) for family, label in (FAMILIES | END_TO_END).items()}
    curves |= simple_policies(fitted, data, base=points["fitted at 0"][0])
    labels = {"xlabel": "mean multiply-adds an image, in millions", "ylabel": "test accuracy"}
    plot.quality(curves, **labels, log=True).savefig(out / "cifar10.png")

    rows = [
        {"model": name, "accuracy": f"{accuracy:.2%}"} | dict(zip(COSTS, costs[name], strict=True))
        for name, (_, accuracy) in points.items()
    ]
    timed = {label: family for family, label in FAMILIES.items()}
    needs = [
        {"to reach": f"{level:.0%}", "with": name, COSTS[0]: crossing(each, level)}
        | {
            COSTS[i]: crossing(curve(timed[name], i) if name in timed else [], level)
            for i in (1, 2)
        }
        for level in LEVELS
        for name, each in curves.items()
        if len(each) > 1
    ]
    overhead = dispatch(models["fitted at 0.1"], data)
    print(hardware(), table(rows), table(needs), table([overhead]), sep="\n\n")
    results = {"hardware": hardware(), "models": rows, "curves": curves}
    (out / "metrics.json").write_text(json.dumps(results, indent=1))


@torch.inference_mode()
def dispatch(model: BidNet, data: image_data.Data) -> dict[str, float]:
    """Time the model against its parts alone, on as many images each, already gathered."""

    def draw() -> tuple[Tensor, list[Tensor]]:
        images = data.test.images[torch.randint(len(data.test.images), (256,))].to(DEVICE)
        with bidroute.track(model) as usage:
            model(images)
        features = model.features(images)
        return images, [features[won] for won in usage.layers["towers"].won.T]

    def parts(inputs: tuple[Tensor, list[Tensor]]) -> None:
        model.head(model.features(inputs[0]))
        for expert, share in zip(model.towers.experts, inputs[1], strict=True):
            expert(share)

    times = interleaved({"routed": lambda x: model(x[0]), "parts alone": parts}, draw, seconds=8)
    return times | {"routed ÷ parts": times["routed"] / times["parts alone"]}


def main(config: example.Config) -> None:
    config = replace(config, out=config.out or Path("runs/cifar10"))
    config.out.mkdir(parents=True, exist_ok=True)
    with workers() as pool:
        jobs = {kind: pool.submit(train_routed, config, kind) for kind in ("fitted", *END_TO_END)}
        jobs |= {f"static {size}": pool.submit(train_static, config, *size) for size in STATIC}
        models = {name: job.result() for name, job in jobs.items()}
    compare(models, image_data.load(config.data), config.out)


if __name__ == "__main__":
    main(auto_cli(example.Config, as_positional=False))
