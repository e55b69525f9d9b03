"""Compare a converted model with the stock one, static pruning and top-k, in quality and time.

python benchmarks/conversion.py --model MODEL --data DATA --unlike OTHER_DATA --budgets [0.25]
"""

import copy
import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli
from timing import hardware, interleaved, table
from torch import Tensor, nn

import bidroute
from bidroute import BiddingRouter, Routing
from bidroute.conversion.surgery import ConvertedLayer, Handover
from bidroute.conversion.tuning import tune
from bidroute.kernels import private
from bidroute.routers.base import highest

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import pretrained_tasks
from convert_pretrained import picture
from hardware import autocast
from pretrained_tasks import Batch, Task


@contextmanager
def fixed_share(model: nn.Module, budget: float, static: bool) -> Iterator[None]:
    """Give every item as many experts: the first, which matter most, or its best bidders."""

    def route(router: BiddingRouter, _: object, routing: Routing) -> Routing:
        rank = torch.arange(router.num_experts, 0, -1.0).to(routing.bids).expand_as(routing.bids)
        won = highest(rank if static else routing.bids, round(budget * router.num_experts))
        return Routing(routing.bids, won, won.float())

    with ExitStack() as stack:
        for router in model.modules():
            if isinstance(router, BiddingRouter):
                stack.enter_context(router.register_forward_hook(route))
        yield


def on_our_kernels(stock: nn.Module, converted: nn.Module) -> nn.Module:
    """The dense model, with the matrix product that our experts use in its feed-forward layers."""
    model = copy.deepcopy(stock)

    def forward(linear: nn.Linear, x: Tensor) -> Tensor:
        y = private.linear(x, linear.weight)
        return y if linear.bias is None else y.add_(linear.bias)

    for name, module in converted.named_modules():
        if isinstance(module, ConvertedLayer | Handover):
            linear = model.get_submodule(name)
            if isinstance(linear, nn.Linear) and private.allows_linear(linear.weight):
                linear.forward = partial(forward, linear)
    return model


@torch.inference_mode()
def speeds(task: Task, models: dict[str, nn.Module], test: list[Batch]) -> list[dict[str, Any]]:
    """Float32 milliseconds of each model on held-out inputs."""

    def first(batch: Batch) -> Batch:
        length = int(batch["attention_mask"][0].sum()) if "attention_mask" in batch else None
        return {name: tensor[:1, :length] for name, tensor in batch.items()}

    def decode(model: nn.Module, batch: Batch) -> None:
        model.generate(batch["input_ids"][:1, :8], min_new_tokens=16, max_new_tokens=16)

    def call(model: nn.Module, batch: Batch) -> None:
        model(**batch)

    cases = {
        f"batch {len(next(iter(test[0].values())))}": (call, test),
        "batch 1": (call, list(map(first, test))),
    }
    if task.measure == "perplexity":
        cases["decoding 16 tokens"] = decode, test
    rows = []
    for case, (run, batches) in cases.items():
        stream = cycle(batches)
        calls = {name: partial(run, model) for name, model in models.items()}
        times = interleaved(calls, partial(next, stream), seconds=6, warm_up=2)
        rows.append({"case": case, **times, "stock ÷ ours": times["stock"] / times["ours"]})
        rows[-1]["same kernels ÷ ours"] = times["same kernels"] / times["ours"]
    return rows


def main(
    model: str,
    data: str,
    unlike: str,
    budgets: list[float],
    steps: int = 200,
    tune_steps: int = 200,
    test_samples: int = 1000,
    out: Path = Path("runs/conversion"),
) -> None:
    """Convert for the first of `budgets`, and measure at each.

    Args:
        unlike: Data of another kind, on which accuracy is agreement with the stock model.
    """
    torch.manual_seed(0)
    task, target = pretrained_tasks.load(model, data), budgets[0]
    fitting, _ = task.read(data, "train", 2048 if task.tokenizer is None else 8192)
    sets = {"held out": task.read(data, "test", test_samples)}
    sets["unlike"] = task.read(unlike, "test", test_samples // 5)
    originals = {name: task.outputs(task.model, batches) for name, (batches, _) in sets.items()}
    rows = [
        {
            "model": "stock",
            **{n: f"{task.quality(o, o, sets[n][1]):.4g}" for n, o in originals.items()},
        }
    ]

    def measure(title: str, names: tuple[str, ...] = ("held out",)) -> None:
        rows.append({"model": title})
        for name in names:
            with bidroute.track(converted) as usage:
                outputs = task.outputs(converted, sets[name][0])
            rows[-1][name] = f"{task.quality(outputs, originals[name], sets[name][1]):.4g}"
            rows[-1][f"{name}, compute"] = usage.compute
        print(rows[-1], flush=True)

    options = {"target_compute": target, "forward": task.forward}
    options["loss"] = "mse" if task.measure == "cosine" else "kl"
    start = time.perf_counter()
    with autocast():
        converted = bidroute.convert(copy.deepcopy(task.model), fitting, steps=steps, **options)
    seconds = time.perf_counter() - start
    measure(f"bids at {target}", ("held out",) if tune_steps else tuple(sets))
    for title, static in ("static pruning", True), ("top-k", False):
        with fixed_share(converted, target, static):
            measure(f"{title} at {target}")
    if tune_steps:  # As convert(tune_steps=...) does. The baselines must not get tuned experts.
        layers = [m for m in converted.modules() if isinstance(m, ConvertedLayer)]
        start = time.perf_counter()
        with autocast():
            tune(converted, task.model, layers, fitting[::-1], steps=tune_steps, lr=1e-4, **options)
        seconds += time.perf_counter() - start
        measure(f"bids and tuning at {target}", tuple(sets))
    for budget in budgets[1:]:
        bidroute.set_compute(converted, budget)
        measure(f"turned to {budget}")

    bidroute.set_compute(converted, target)
    converted.save_pretrained(out / "model")
    test = sets["held out"][0]
    picture(task, converted, test[0]).savefig(out / "items.png")
    rivals = {"stock": task.model, "same kernels": on_our_kernels(task.model, converted)}
    times = speeds(task, rivals | {"ours": converted}, test)
    print(f"{hardware()}. Converted in {seconds:.0f} s. Quality is {task.measure}.")
    print(f"\n{table(rows)}\n\n{table(times)}")
    results = {"hardware": hardware(), "seconds": seconds, "quality": rows, "ms": times}
    (out / "metrics.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
