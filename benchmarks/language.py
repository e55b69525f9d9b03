"""Compare bidding with top-k and dense layers on the language-model example.

    python benchmarks/language.py --data shakespeare.txt

Finished runs are kept in --out, so the benchmark can be stopped and resumed.
"""

import copy
import json
import re
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from floor import DenseMLP
from jsonargparse import auto_cli
from timing import hardware, interleaved, table, workers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bidroute
from bidroute import FeedForwardExperts, MixtureOfExperts, TopKRouter, plot

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import language_model as lm


def top_k(k: int, **options: Any) -> nn.Module:
    router = TopKRouter(lm.DIM, lm.EXPERTS, k, **options)
    return MixtureOfExperts(FeedForwardExperts(lm.DIM, lm.HIDDEN, lm.EXPERTS), router)


def dense(experts: float) -> nn.Module:
    return DenseMLP(lm.DIM, round(experts * lm.HIDDEN), fast=False, chunk=lm.CONTEXT)


Size = tuple[str, float]  # a family, and its experts a token
NO_MLP = "no MLP"
# Each family builds its MLP from a mean number of experts a token.
FAMILIES: dict[str, tuple[Callable[[Any], nn.Module], list[float]]] = {
    "dense": (dense, [4, 8, 16]),
    "top-k, softmax": (partial(top_k, norm=2, scale=1.4), [2, 3, 4]),
    "top-k, sigmoid": (partial(top_k, scores="sigmoid", norm=2, scale=1.4), [4]),
    "bidding": (lambda _: lm.bidding_mlp(), [2, 3]),
}


def controller_of(model: nn.Module, family: str, experts: float) -> Any:
    if family == "dense":
        return None
    target = experts / lm.EXPERTS if family == "bidding" else None
    return bidroute.LagrangianComputeController(model, target, compute_weight=lm.COMPUTE_WEIGHT)


def train(
    data: Path, out: Path, steps: int, family: str, experts: float, seed: int
) -> dict[str, Any]:
    """Train one model, unless `out` has it already."""
    path = out / f"{family} {experts} seed {seed} steps {steps}.pt"
    if not path.exists():
        torch.manual_seed(seed)
        characters, tokens, held_out = lm.read(data)
        model = lm.gpt(len(characters), partial(FAMILIES[family][0], experts))
        lm.train(model, controller_of(model, family, experts), tokens, steps, seed)
        result = {"loss": lm.validate(model, held_out), "state": model.state_dict()}
        result["flops"] = mlp_flops(model, held_out)
        if family == "bidding":
            bidroute.calibrate(model, [lm.sample(tokens) for _ in range(2)], forward=lm.loss_on)
        torch.save(
            result | {"state": model.state_dict()} | halved(model, family, experts, held_out),
            path.with_suffix(".tmp"),
        )
        path.with_suffix(".tmp").replace(path)
    return torch.load(path, weights_only=True)


def halved(
    model: nn.Module, family: str, experts: float, held_out: torch.Tensor
) -> dict[str, float]:
    """The loss with half the experts, where that leaves at least one."""
    if family == "dense" or experts < 2:
        return {}
    model = copy.deepcopy(model)
    if family == "bidding":
        bidroute.set_compute(model, experts / 2 / lm.EXPERTS)
    for router in model.modules():
        if isinstance(router, TopKRouter):
            router.k //= 2
    return {"half_loss": lm.validate(model, held_out)}


def mlp_flops(model: nn.Module, held_out: torch.Tensor) -> float:
    """FLOPs for one token in the MLPs, routers included."""
    with FlopCounterMode(display=False) as counter:
        lm.validate(model, held_out)
    counts = counter.get_flop_counts()
    tokens = len(held_out.unfold(0, lm.CONTEXT + 1, lm.CONTEXT)[:2048]) * lm.CONTEXT
    return (
        sum(sum(each.values()) for name, each in counts.items() if name.endswith(".mlp")) / tokens
    )


def milliseconds(models: dict[Size, nn.Module], tokens: torch.Tensor) -> list[dict[Any, float]]:
    """Each model's time for a batch in inference, then for a whole training step."""
    draw = partial(lm.sample, tokens)
    with torch.no_grad():
        passes = {size: partial(lm.loss_on, model.eval()) for size, model in models.items()}
        passes[NO_MLP] = partial(lm.loss_on, without_mlps(next(iter(models.values()))))
        inference = interleaved(passes, draw, seconds=15, warm_up=8)
    # At a rate of 0 the optimizer does all its work, and the routers stay as they were trained.
    steps = {
        size: partial(
            lm.train_step, model.train(), lm.optimizer_for(model, 0), controller_of(model, *size)
        )
        for size, model in models.items()
    }
    return [inference, interleaved(steps, draw, seconds=40, warm_up=5)]


def without_mlps(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for block in model.modules():
        if isinstance(block, lm.Block):
            block.mlp = nn.Identity()
    return model


def main(
    data: Path, out: Path = Path("runs/language"), steps: int = 1000, seeds: int = 3, only: str = ""
) -> None:
    """Train every family at every size, then time them side by side.

    Args:
        only: Take just the models whose family and size match this pattern, such as "bidding 3".
    """
    characters, tokens, _ = lm.read(data)
    out.mkdir(parents=True, exist_ok=True)
    sizes = [(family, experts) for family, (_, each) in FAMILIES.items() for experts in each]
    sizes = [size for size in sizes if re.search(only, "{} {}".format(*size))]
    with workers() as pool:
        jobs = {
            size: [pool.submit(train, data, out, steps, *size, s) for s in range(seeds)]
            for size in sizes
        }
        runs = {size: [job.result() for job in each] for size, each in jobs.items()}

    models = {}
    for (family, experts), results in runs.items():
        model = lm.gpt(len(characters), partial(FAMILIES[family][0], experts))
        model.load_state_dict(results[0]["state"])
        models[family, experts] = model
    inference, training = milliseconds(models, tokens)

    rows, curves = [], {}
    for (family, experts), results in runs.items():
        losses, flops = [r["loss"] for r in results], statistics.mean(r["flops"] for r in results)
        rises = [r["half_loss"] - r["loss"] for r in results if "half_loss" in r]
        row = {"MLP": family, "experts a token": experts, "MLP kFLOPs": flops / 1e3}
        row["loss"] = f"{statistics.mean(losses):.4f} ± {statistics.pstdev(losses):.4f}"
        row["at half"] = f"{statistics.mean(rises):+.4f}" if rises else ""
        row["inference, ms"] = inference[family, experts]
        row["share in MLPs"] = 1 - inference[NO_MLP] / inference[family, experts]
        rows.append(row | {"training step, ms": training[family, experts]})
        curves.setdefault(family, []).append((flops, statistics.mean(losses)))
    print(f"{hardware()}\n\n{table(rows)}")
    (out / "metrics.json").write_text(json.dumps({"hardware": hardware(), "rows": rows}, indent=1))
    labels = {"xlabel": "FLOPs a token in MLPs and routers", "ylabel": "validation loss"}
    plot.quality(curves, **labels, log=True).savefig(out / "language.png")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
