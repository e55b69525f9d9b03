"""Compare a converted model with the stock one, static pruning and top-k, in quality and time.

python benchmarks/conversion.py --model MODEL --data DATA --unlike OTHER_DATA --budgets [0.25]
"""

import copy
import inspect
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import torch
from floor import has_onednn, onednn_linear
from jsonargparse import auto_cli
from timing import hardware, interleaved, table
from torch import Tensor, nn

import bidroute
import bidroute.hf
from bidroute import BiddingRouter, Routing
from bidroute.conversion.replacing import replace_layers
from bidroute.conversion.surgery import ConvertedLayer, Handover
from bidroute.conversion.tuning import Tuner
from bidroute.fitting.losses import distance
from bidroute.kernels import use_triton
from bidroute.routers.selection import highest

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import pretrained_tasks
from convert_pretrained import picture
from hardware import DEVICE, autocast
from pretrained_tasks import Batch, Task

TUNE_LR = inspect.signature(bidroute.convert).parameters["tune_lr"].default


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
    """The dense model, with the fastest dense product in its feed-forward layers."""
    model = copy.deepcopy(stock)

    def forward(linear: nn.Linear, x: Tensor) -> Tensor:
        y = onednn_linear(x, linear.weight)
        return y if linear.bias is None else y.add_(linear.bias)

    for name, module in converted.named_modules():
        if isinstance(module, ConvertedLayer | Handover):
            linear = model.get_submodule(name)
            if isinstance(linear, nn.Linear) and has_onednn(linear.weight):
                linear.forward = partial(forward, linear)
    return model


@torch.inference_mode()
def speeds(task: Task, models: dict[str, nn.Module], test: list[Batch]) -> list[dict[str, Any]]:
    """Milliseconds of each model on held-out inputs."""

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
        stream = (batch for batch in cycle(batches) for _ in models)  # Lengths differ by batch.
        calls = {name: partial(run, model) for name, model in models.items()}
        times = interleaved(calls, partial(next, stream), seconds=8, warm_up=2, rounds=9)
        rows.append({"case": case, **times, "stock ÷ ours": times["stock"] / times["ours"]})
        rows[-1]["same kernels ÷ ours"] = times["same kernels"] / times["ours"]
    return rows


def pruned(
    task: Task, fitting: list[Batch], budget: float, steps: int, tune_steps: int
) -> nn.Module:
    """Static pruning's model: units in order of importance, trained as long as `convert` trains."""
    model = copy.deepcopy(task.model).requires_grad_(False)
    run = torch.no_grad()(partial(task.imitated, model))
    splits = replace_layers(model, run, fitting[:16], None, 24, 1, "attention_mask", ExitStack())
    total = steps + tune_steps
    tuner = Tuner(splits, steps, tune_steps, TUNE_LR, run(fitting[0]).shape[-1])
    with fixed_share(model, budget, static=True):
        for step, batch in zip(range(total), cycle(fitting), strict=False):
            if not (parameters := [p.requires_grad_() for p in tuner.prepare(step)]):
                continue
            with torch.no_grad():
                expected = task.imitated(task.model, batch)
            loss = distance(task.loss, model, partial(task.imitated, model, batch), expected)
            grads = dict(zip(parameters, torch.autograd.grad(loss, parameters), strict=True))
            tuner.update(step, grads, min(1, 2 - 2 * step / total))
    return model


def main(
    model: str,
    data: str,
    unlike: str,
    budgets: list[float],
    steps: int = 200,
    tune_steps: int = 0,
    num_experts: int = 24,
    test_samples: int = 1000,
    parts: tuple[Literal["quality", "speed"], ...] = ("quality", "speed"),
    out: Path = Path("runs/conversion"),
) -> None:
    """Convert for the first of `budgets`, and measure at each.

    Args:
        unlike: Data of another kind, on which accuracy is agreement with the stock model.
        parts: What to measure. Speed takes the model that quality left in `out`.
    """
    torch.manual_seed(0)
    task, target = pretrained_tasks.load(model, data), budgets[0]
    test, labels = task.read(data, "test", test_samples)
    print(f"{hardware()}. Quality is {task.measure}.")

    def measure(title: str, model: nn.Module, batches: list[Batch], original: Tensor) -> float:
        with bidroute.track(model) as usage:
            outputs = task.outputs(model, batches)
        truth = labels if batches is test else None
        stock, ours = (task.quality(each, original, truth) for each in (original, outputs))
        flops = f"{usage.flops / 1e9:.1f} of {usage.dense_flops / 1e9:.1f} GFLOPs, routers included"
        print(
            f"{title}: {ours:.4g} (stock {stock:.4g}) at compute {usage.compute:.3f}; {flops}",
            flush=True,
        )
        return usage.compute

    if "quality" in parts:
        fitting, start = task.fitting(data), time.perf_counter()
        options = {"steps": steps, "tune_steps": tune_steps, "num_experts": num_experts}
        with autocast():
            converted = bidroute.convert(
                copy.deepcopy(task.model),
                fitting,
                target_compute=target,
                loss=task.loss,
                forward=task.imitated,
                **options,
            )
        print(f"Converted in {time.perf_counter() - start:.0f} s")
        converted.save_pretrained(out / "model")
        picture(task, converted, test[0]).savefig(out / "items.png")
        held_out = test, task.outputs(task.model, test)
        for budget in budgets[::-1]:
            bidroute.set_compute(converted, budget)
            spent = measure(f"bids at {budget}", converted, *held_out)
        others, _ = task.read(unlike, "test", max(test_samples // 5, 16))
        measure("unlike data", converted, others, task.outputs(task.model, others))
        with fixed_share(converted, spent, static=False):
            measure("top-k", converted, *held_out)
        with autocast():
            static = pruned(task, fitting, spent, steps, tune_steps)
        with fixed_share(static, spent, static=True):
            measure("static pruning", static, *held_out)
    if "speed" in parts:
        converted = bidroute.hf.from_pretrained(out / "model").to(DEVICE)
        if DEVICE.type == "cuda":  # bfloat16, the Triton kernels, and batches 16 times as large
            use_triton()
            task.model, converted = task.model.bfloat16(), converted.bfloat16()
            test = [{k: torch.cat([v] * 16) for k, v in batch.items()} for batch in test[:8]]
        rivals = {"stock": task.model, "same kernels": on_our_kernels(task.model, converted)}
        print(table(speeds(task, rivals | {"ours": converted}, test)))


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
