"""Time a ViT whose tokens bid beside the stock one, in bfloat16. See gpu.py."""

import copy
import json
from functools import partial
from pathlib import Path

import gpu_graphs
import torch
import transformers as tf
from jsonargparse import auto_cli
from timing import hardware, interleaved, table
from torch import Tensor, nn

import bidroute


def vit_and_images(model: str | None, data: str | None, count: int) -> tuple[nn.Module, Tensor]:
    """Without names, ViT-B with random weights and images: its times count, its answers don't."""
    if model is None or data is None:
        vit = tf.ViTForImageClassification(tf.ViTConfig(num_labels=1000))
        return vit, torch.randn(count, 3, 224, 224)
    from tasks import photos

    task = photos(model, data, "test", count)
    images = torch.cat([batch["pixel_values"] for batch in task.fitting])
    return task.model, images[torch.arange(count) % len(images)]


def main(
    model: str | None = None,
    data: str | None = None,
    compute: float = 0.5,
    batch_size: int = 128,
    steps: int = 50,
    seconds: float = 10,
    device: str = "cuda",
    out: Path = Path("runs/conversion.json"),
) -> None:
    """Convert on two batches of images, and time two others.

    Args:
        model: A ViT classifier, as tokens.py takes it. By default, ViT-B with random weights.
        data: Its photos.
        steps: Of fitting the bids.
        seconds: The least time to spend on each row.
    """
    torch.manual_seed(0)
    stock, images = vit_and_images(model, data, 4 * batch_size)
    fitting, timed = images.to(device).chunk(2)
    routed = copy.deepcopy(stock.eval().to(device))
    bidroute.convert(routed, fitting.split(8), target_compute=compute, route="tokens", steps=steps)
    stock, routed, fitting = (
        stock.bfloat16(),
        routed.bfloat16(),
        fitting.bfloat16().split(batch_size),
    )
    bidroute.calibrate(routed, fitting)
    bidroute.set_compute(routed, compute)
    x, rows = timed[:batch_size].bfloat16(), []

    def logits(model: nn.Module) -> list[Tensor]:
        return [model(x).logits]

    def draw() -> None:
        x.copy_(timed[torch.randperm(len(timed))[:batch_size]])

    def measure(case: str, graphed: bool = False) -> None:
        with bidroute.track(routed) as usage:
            routed(x)
        steps = {"stock ms": partial(logits, stock), "bids ms": partial(logits, routed)}
        if graphed:
            steps = {name: gpu_graphs.capture(step) for name, step in steps.items()}
        calls = {name: lambda _, step=step: step() for name, step in steps.items()}
        times = interleaved(calls, draw, seconds=seconds)
        rows.append({"case": case, "FLOPs": usage.flops / usage.dense_flops, **times})
        rows[-1]["stock ÷ bids"] = times["stock ms"] / times["bids ms"]
        # After each row, so that a graph that fails costs no other figures.
        results = {"hardware": hardware(), "model": model or "random ViT-B", "rows": rows}
        out.write_text(json.dumps(results | {"batch_size": batch_size}, indent=1))

    out.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        measure("priced")
        with bidroute.fixed_counts(routed, fitting):
            measure("fixed counts")
            measure("fixed counts, both in CUDA graphs", graphed=True)
    print(f"{hardware()}, {model or 'random ViT-B'}, batch {batch_size}\n\n{table(rows)}")


if __name__ == "__main__":
    auto_cli(main)
