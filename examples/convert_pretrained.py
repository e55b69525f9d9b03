"""Convert a pretrained model, and see what each budget costs in quality and saves in time.

    python examples/convert_pretrained.py --data stanfordnlp/sst2 \
        --model distilbert/distilbert-base-uncased-finetuned-sst-2-english
"""

import copy
import json
import statistics
import time
from pathlib import Path

import pretrained_tasks
import rich
import torch
from hardware import autocast
from jsonargparse import auto_cli
from jsonargparse.typing import ClosedUnitInterval, NonNegativeInt, PositiveInt
from matplotlib.figure import Figure
from pretrained_tasks import Batch, Task
from rich.table import Table
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bidroute
from bidroute import plot


@torch.no_grad()
def cost(model: nn.Module, batches: list[Batch]) -> dict[str, float]:
    """The whole model's GFLOPs and milliseconds for one batch, in float32."""
    with FlopCounterMode(display=False) as counter:
        for batch in batches:
            model(**batch)
    times = []
    for batch in batches:
        start = time.perf_counter()
        model(**batch)[0].cpu()
        times.append(1e3 * (time.perf_counter() - start))
    return {"GFLOPs": counter.get_total_flops() / len(batches) / 1e9, "ms": statistics.mean(times)}


@torch.no_grad()
def picture(task: Task, model: nn.Module, batch: Batch) -> Figure:
    """The compute that each patch or token of one batch received."""
    with bidroute.track(model) as usage:
        model(**batch)
    flops = usage.item_flops[:8]
    figure = Figure((12, 3.4), layout="constrained")
    if "pixel_values" in batch:
        side = int(flops.shape[1] ** 0.5)  # The patches follow a class token.
        panels = figure.subplots(2, len(flops), squeeze=False).T
        for (top, bottom), image, patches in zip(panels, batch["pixel_values"], flops, strict=True):
            top.imshow(image.permute(1, 2, 0).cpu() / 2 + 0.5)
            bottom.imshow(patches[-side * side :].view(side, side), cmap="Reds", vmin=0)
    else:
        axes, shown = figure.subplots(), flops[:, :18]
        axes.imshow(shown, cmap="Reds", vmin=0, vmax=1.5 * shown.max(), aspect="auto")
        for row, column in shown.nonzero().tolist():
            word = task.tokenizer.decode(batch["input_ids"][row, column]).strip()
            axes.text(column, row, word, ha="center", va="center", size=8, parse_math=False)
    for axes in figure.axes:
        axes.set_axis_off()
    figure.suptitle("Redder items got more compute")
    return figure


def main(
    model: str,
    data: str,
    out: Path = Path("runs/convert"),
    target_compute: ClosedUnitInterval = 0.25,
    steps: PositiveInt = 200,
    tune_steps: NonNegativeInt = 0,
    test_samples: PositiveInt = 1000,
) -> None:
    """Convert a pretrained model.

    Args:
        model: A hub id or folder: an image or text classifier, text encoder or language model.
        data: A hub id or folder of a data set, or a text file.
        out: The folder for the converted model, metrics.json and plots.
    """
    torch.manual_seed(0)
    task = pretrained_tasks.load(model, data)
    test, labels = task.read(data, "test", test_samples)
    original = task.outputs(task.model, test)

    with autocast():
        converted = bidroute.convert(
            copy.deepcopy(task.model),
            task.fitting(data),
            target_compute=target_compute,
            steps=steps,
            tune_steps=tune_steps,
            loss=task.loss,
            forward=task.imitated,
        )
    converted.save_pretrained(out / "model")
    picture(task, converted, test[0]).savefig(out / "items.png")

    stock = {task.measure: task.quality(original, original, labels), **cost(task.model, test[:4])}
    rows = {"stock": stock}
    for budget in sorted({0.1, 0.25, 0.5, 0.75, target_compute}):
        bidroute.set_compute(converted, budget)
        quality = task.quality(task.outputs(converted, test), original, labels)
        rows[f"{budget:g}"] = {task.measure: quality, **cost(converted, test[:4])}
    table = Table("compute", *stock)
    for name, row in rows.items():
        table.add_row(name, *(f"{value:.4g}" for value in row.values()))
    rich.print(table)
    (out / "metrics.json").write_text(json.dumps(rows, indent=2))
    for unit in "GFLOPs", "ms":
        points = [(row[unit], row[task.measure]) for row in rows.values()]
        curves = {"converted": points[1:], "stock": points[:1]}
        plot.quality(curves, xlabel=f"{unit} a batch", ylabel=task.measure).savefig(
            out / f"{unit}.png"
        )
    print(f"The model, plots and metrics.json are in {out}")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
