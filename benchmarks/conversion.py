"""`speed_up` with default settings, by each task's own measure, beside ONNX Runtime.

python benchmarks/conversion.py --task photos --model google/vit-base-patch16-224 --data FOLDER
"""

import copy
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any, Literal

import mute_telemetry  # noqa: F401
import torch
from jsonargparse import auto_cli
from onnxruntime.quantization import quantize_dynamic
from safetensors.torch import load_file
from tasks import TASKS, Batch, Task
from text_tasks import TEXT_TASKS
from timing import hardware, mean_milliseconds, table
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

import bidroute
import bidroute.hf
from bidroute import onnx
from bidroute._utils.probes import copy_sharing
from bidroute.checkpoint.records import read_all
from bidroute.pricing.dial import dial_of
from bidroute.routes.registry import route_of
from bidroute.search.bench import resolved
from bidroute.search.judge import Judge

Part = Literal["speed_up", "export", "export_ours", "export_by_token", "quality", "speed", "int8"]
FILES = {
    "ONNX float32": "stock.onnx",
    "ONNX int8": "stock8.onnx",
    "ours, ONNX int8": "ours8.onnx",
    "ONNX int8 by token": "rows8.onnx",
}


def exported_part(model: nn.Module) -> nn.Module:
    """Generation stays in PyTorch, so of an encoder-decoder only the encoder is exported."""
    return model.get_encoder() if model.config.is_encoder_decoder else model


def stock_int8(source: Path, target: Path) -> None:
    """ONNX Runtime's own quantiser. Its 8-bit weights would overflow on x86 without VNNI."""
    quantize_dynamic(source, target, ["MatMul"], per_channel=True, reduce_range=True)


def in_runtime(stock: nn.Module, path: Path, example: Batch) -> nn.Module:
    """The stock model, with the file in the place of its `exported_part`."""
    model, session = copy_sharing(stock), onnx.Session(path)

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(example, args, strict=False)) | kwargs
        output = session({name: given[name] for name in example})
        return BaseModelOutput(**output) if stock.config.is_encoder_decoder else output

    exported_part(model).forward = forward
    return model


def one_pass(model: nn.Module, batch: Batch) -> Any:
    return exported_part(model)(**batch)


def real_loss(task: Task, ours: list[Any], stock: list[Any]) -> tuple[float, float]:
    """In percent of the task's first measure, with a standard error between the batches."""

    def lost(answers: list[Any]) -> float:
        mine, theirs = (next(iter(task.score(each, stock).values())) for each in (answers, stock))
        return 100 - 100 * mine / theirs

    parts = [lost([*stock[:at], own, *stock[at + 1 :]]) for at, own in enumerate(ours)]
    return lost(ours), statistics.pstdev(parts) * len(parts) ** 0.5


def unpadded(model: nn.Module, batch: Batch) -> Any:
    """A text classifier's output sooner, from a few samples of about one length at a time."""
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return model(**batch)
    order = batch["attention_mask"].sum(1).argsort()
    parts = [{name: t[rows] for name, t in batch.items()} for rows in order.split(4)]
    logits = torch.cat([model(**part)["logits"] for part in regrouped(parts, None)])
    return {"logits": logits[order.argsort()]}


def remembering(model: nn.Module) -> nn.Module:
    """A copy that runs each batch only once, for both the task's measure and the estimate."""
    if model.config.is_encoder_decoder or model.get_output_embeddings() is not None:
        return model  # It generates, or its logits would fill the memory.
    twin, outputs = copy_sharing(model), {}

    def forward(**batch: torch.Tensor) -> Any:
        key = id(next(iter(batch.values())))
        if key not in outputs:
            outputs[key] = unpadded(model, batch)
        return outputs[key]

    twin.forward = forward
    return twin


def quality(task: Task, models: dict[str, nn.Module]) -> None:
    """Print each model's quality and, unless it generates, `speed_up`'s estimate of its loss."""
    rows = []
    for title, batches in task.judged.items():
        stock, judge = None, None
        for name, model in ((name, remembering(model)) for name, model in models.items()):
            answers = [task.answer(model, batch) for batch in batches]
            if stock is None and not model.config.is_encoder_decoder:
                kind = resolved(task.kind, model, task.forward(model, batches[0]))
                judge = Judge(model, task.forward, batches, kind)
            stock = stock or answers
            scores = task.score(answers, stock)
            lost, noise = real_loss(task, answers, stock)
            rows.append({"data": title, "model": name, **scores, "loss, %": lost, "±": noise})
            if judge is not None and name != "stock":
                rows[-1]["estimate, %"] = 100 * judge(partial(task.forward, model)).estimate
            print(rows[-1], flush=True)
    print(table(rows), end="\n\n")


def at(model: nn.Module, compute: float) -> nn.Module:
    """A copy with a dial of its own."""
    prices = {t: t.clone() for name, t in model.named_buffers() if name.endswith(".price")}
    twin = copy_sharing(model, prices)
    bidroute.set_compute(twin, compute)
    return twin


def speed(timed: dict[str, Any], models: dict[str, nn.Module], seconds: float) -> None:
    """Print each model's speed-up over the stock one."""
    rows = []
    for case, (run, batches) in timed.items():
        calls = {name: partial(run, model) for name, model in models.items()}
        times = mean_milliseconds(calls, batches, seconds)
        stock = times.pop("stock")
        rows.append({"case": case, "stock, ms": stock, **{n: stock / t for n, t in times.items()}})
    print(table(rows), end="\n\n")


def regrouped(batches: list[Batch], size: int | None) -> list[Batch]:
    """Batches of another size, with no more padding than they need."""
    if size and len(next(iter(batches[0].values()))) < size:
        groups = (batches[at : at + size] for at in range(0, len(batches) - size + 1, size))
        return [{k: torch.cat([b[k] for b in group]) for k in group[0]} for group in groups]
    parts = [{k: t[:size] for k, t in batch.items()} for batch in batches]
    ends = [int(p["attention_mask"].sum(1).max()) if "attention_mask" in p else None for p in parts]
    return [{k: t[:, :end] for k, t in p.items()} for p, end in zip(parts, ends, strict=True)]


def main(
    task: str,
    model: str,
    data: str,
    split: Literal["train", "test"] = "test",
    samples: int = 1000,
    budgets: tuple[float, ...] = (),
    parts: tuple[Part, ...] = ("speed_up", "export", "quality", "speed"),
    options: dict[str, Any] | None = None,
    seconds: float = 20,
    seed: int = 0,
    out: Path = Path("runs/conversion"),
) -> None:
    """Speed a model up, save it, load it, and measure it.

    Args:
        task: A function of tasks.py or text_tasks.py, which says what `data` must be.
        split: Judge on test, or to choose settings on a quarter of train that is held out.
        samples: The most to judge on.
        budgets: Others at which to compare the estimated loss with the real one.
        parts: What to do, with what earlier parts left in `out`. int8 times the int8 files at
            batch 1 and 8. export_by_token writes the stock model with our quantiser, and the other
            exports use ONNX Runtime's.
        options: For `speed_up`, if not its defaults.
        seconds: The least time to spend on each timing.
        seed: For the fit, and for the order of the training data, and so for what is held out.
    """
    torch.manual_seed(seed)
    loaded = (TASKS | TEXT_TASKS)[task](model, data, split, samples)
    stock, test = loaded.model, next(iter(loaded.judged.values()))
    print(hardware())
    if "speed_up" in parts:
        ours, start = copy.deepcopy(stock), time.perf_counter()
        loaded.speed_up(ours, **options or {})
        print(f"speed_up took {time.perf_counter() - start:.0f} s")
        ours.save_pretrained(out / "model")
    models = {"stock": stock}
    weights = out / "model" / "model.safetensors"
    if weights.exists() and read_all(load_file(weights)):
        models["ours"] = ours = bidroute.hf.from_pretrained(out / "model")
        print(f"Ours has {route_of(ours)} at compute {dial_of(ours)[1]:.2f}.")

    if "export" in parts:
        path = onnx.export(exported_part(stock), test[0], out / FILES["ONNX float32"])
        stock_int8(path, out / FILES["ONNX int8"])
    if "export_ours" in parts:
        path = onnx.export(exported_part(ours), test[0], out / "ours.onnx")
        stock_int8(path, out / FILES["ours, ONNX int8"])
    if "export_by_token" in parts:
        onnx.export(exported_part(stock), test[0], out / FILES["ONNX int8 by token"], int8=True)
    files = {name: out / file for name, file in FILES.items() if (out / file).exists()}
    served = {name: in_runtime(stock, path, test[0]) for name, path in files.items()}

    with torch.inference_mode():
        if "quality" in parts:
            others = {f"ours at {b}": at(ours, b) for b in budgets} if "ours" in models else {}
            quality(loaded, models | others | {n: m for n, m in served.items() if "int8" in n})
        if "speed" in parts:
            full = {"ours at compute 1": at(ours, 1)} if "ours" in models else {}
            speed(dict([next(iter(loaded.timed.items()))]), models | full | served, seconds)
        if "int8" in parts:
            rivals = {"stock": stock} | {n: m for n, m in served.items() if "int8" in n}
            cases = {f"batch {n}": (one_pass, regrouped(test, n)) for n in (1, 8)}
            speed(cases, rivals, seconds)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
