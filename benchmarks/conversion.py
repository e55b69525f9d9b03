"""`speed_up` with default settings beside the best stock runtimes, by each task's own measure.

python benchmarks/conversion.py --task photos --model google/vit-base-patch16-224 --data FOLDER

The rivals are in rivals.py. OpenVINO's need the extra `rivals`.
"""

import copy
import json
import random
import shutil
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any, Literal

import rivals
import torch
import transformers as tf
from jsonargparse import auto_cli
from rivals import FLOAT, STATIC, Rival, called
from tasks import TASKS, Batch, Task, pieces, singles
from text_tasks import TEXT_TASKS
from timing import hardware, interleaved, table
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

import bidroute
import bidroute.hf
from bidroute._utils.probes import copy_sharing

Part = Literal["rivals", "speed_up", "quality", "speed"]
Row = dict[str, Any]
LOSS, MAX_LOSS = "loss, %", 1.0


def timed_part(model: nn.Module) -> nn.Module:
    """Generation stays in PyTorch, so of an encoder-decoder only the encoder is compared."""
    return model.get_encoder() if model.config.is_encoder_decoder else model


def whole(stock: nn.Module, rival: Rival, names: list[str]) -> Any:
    """The stock model with a rival as its `timed_part`, which takes the inputs in `names`."""
    if not stock.config.is_encoder_decoder:
        return rival

    def forward(*args: Any, **kwargs: Any) -> BaseModelOutput:
        given = dict(zip(names, args, strict=False)) | kwargs
        return BaseModelOutput(**rival(**{name: given[name] for name in names}))

    model = copy_sharing(stock)
    model.get_encoder().forward = forward
    return model


def by_length(model: Rival, size: int, /, **batch: Tensor) -> Batch:
    """A text classifier's logits, from `size` samples of about one length at a time."""
    order = batch["attention_mask"].sum(1).argsort()
    parts = pieces({name: t[order] for name, t in batch.items()}, size)
    return {"logits": torch.cat([model(**part)["logits"] for part in parts])[order.argsort()]}


def unpadded(model: nn.Module, batch: Batch) -> Any:
    """The model's output, sooner if it is a text classifier."""
    classifies = type(model).__name__.endswith("ForSequenceClassification")
    return by_length(model, 4, **batch) if classifies else model(**batch)


def at(model: nn.Module, compute: float) -> nn.Module:
    """A copy with a dial of its own."""
    prices = {t: t.clone() for name, t in model.named_buffers() if name.endswith(".price")}
    twin = copy_sharing(model, prices)
    bidroute.set_compute(twin, compute)
    return twin


def spread(batches: list[Batch], count: int) -> list[Batch]:
    """At most `count` of the batches, evenly from the smallest to the largest."""
    ranked, count = sorted(batches, key=volume), min(max(count, 1), len(batches))
    return [ranked[int((index + 0.5) * len(ranked) / count)] for index in range(count)]


def volume(batch: Batch) -> int:
    return next(iter(batch.values())).numel()


def fastest_cuts(models: dict[str, Rival], batches: list[Batch], out: Path) -> dict[str, int]:
    """Each model's fastest size for `by_length`, measured once for each number of threads."""
    file = out / "rivals" / f"cuts-{torch.get_num_threads()}.json"
    cuts = json.loads(file.read_text()) if file.exists() else {}
    (batch,) = spread(batches, 1)
    for name in models.keys() - cuts.keys():
        by_length(models[name], 4, **batch)
        calls = {n: partial(called, partial(by_length, models[name], n)) for n in (1, 2, 4, 8)}
        times = interleaved(calls, lambda: batch, seconds=4, warm_up=0, rounds=1)
        cuts[name] = min(times, key=times.get)
    file.write_text(json.dumps(cuts))
    return cuts


def real_loss(task: Task, ours: list[Any], stock: list[Any]) -> tuple[float, float]:
    """In percent of the task's first measure, with a standard error between the batches."""

    def score(answers: list[Any]) -> float:
        return next(iter(task.score(answers, stock).values()))

    full = score(stock)

    def lost(answers: list[Any]) -> float:
        return 100 - 100 * score(answers) / full

    parts = [lost([*stock[:at], own, *stock[at + 1 :]]) for at, own in enumerate(ours)]
    return lost(ours), statistics.pstdev(parts) * len(parts) ** 0.5


def scores(task: Task, answers: list[Any], stock: list[Any]) -> Row:
    lost, noise = real_loss(task, answers, stock)
    return {LOSS: lost, "±": noise, **task.score(answers, stock)}


def print_losses(losses: dict[str, Row]) -> None:
    print(table([{"model": name, **row} for name, row in losses.items()]), end="\n\n", flush=True)


def judge_rivals(task: Task, calibration: int, out: Path, judged: Path) -> None:
    """Keep in `judged` the rivals' answers and losses, and the batches to time them on."""
    stock, test = timed_part(task.model), task.test
    example = pieces(spread(test, 1)[0], 4 if task.unsorted else 32)[0]
    rivals.build(stock, spread(singles(task.training), calibration), example, out / "rivals")
    task.model.save_pretrained(out / "stock")
    judged.mkdir(exist_ok=True)
    torch.save((spread(test, 32), spread(singles(test), 64), task.unsorted), judged / "batches.pt")
    models, answers = rivals.load(stock, out / "rivals"), {}
    with torch.inference_mode():
        if task.unsorted:
            cuts = fastest_cuts(models, test, out)
            models = {name: partial(by_length, each, cuts[name]) for name, each in models.items()}
        for name, rival in models.items():
            if not (file := judged / f"{name}.pt").exists():
                model, start = whole(task.model, rival, list(test[0])), time.perf_counter()
                torch.save([task.answer(model, batch) for batch in test], file)
                print(f"{name} answered in {time.perf_counter() - start:.0f} s", flush=True)
            answers[name] = torch.load(file)
    losses = {name: scores(task, each, answers[FLOAT]) for name, each in answers.items()}
    (judged / "losses.json").write_text(json.dumps(losses))
    print_losses(losses)


def speed_up(task: Task, folder: Path, alone: bool, options: dict[str, Any]) -> None:
    ours, start = copy.deepcopy(task.model), time.perf_counter()
    task.speed_up(ours, alone, **options)
    print(f"speed_up took {time.perf_counter() - start:.0f} s", flush=True)
    shutil.rmtree(folder, ignore_errors=True)  # with the losses that `quality` left there
    ours.save_pretrained(folder)


def quality(task: Task, out: Path, judged: Path) -> None:
    """Print the loss of each saved model beside the rivals', and keep it in the model's folder."""
    losses = json.loads((judged / "losses.json").read_text())
    stock = torch.load(judged / f"{FLOAT}.pt")
    for name, folder in {"ours": out / "model", "ours, alone": out / "model-alone"}.items():
        if not folder.exists():
            continue
        ours = bidroute.hf.from_pretrained(folder)
        if hasattr(bidroute, "report"):
            print(bidroute.report(ours), end="\n\n")
        with torch.inference_mode():
            losses[name] = scores(task, [task.answer(ours, batch) for batch in task.test], stock)
        (folder / f"{judged.name}.json").write_text(json.dumps(losses[name]))
    print_losses(losses)


def race(models: dict[str, Rival], batches: list[Batch], seconds: float) -> dict[str, float]:
    """Each model's milliseconds for a mean batch: the median of its turns, after one to warm up.

    A turn is a pass over the same few batches. Rivals that are far behind get only one.
    """
    deadline = time.perf_counter() + seconds

    def turn(name: str, batches: list[Batch]) -> float:
        time.sleep(0.03)  # for the last model's threads to stop spinning
        start = time.perf_counter()
        for batch in batches:
            models[name](**batch)
        return (time.perf_counter() - start) / len(batches)

    middle = spread(batches, 1)
    usual = turn(FLOAT, middle) * statistics.mean(map(volume, batches)) / volume(middle[0])
    chosen = spread(batches, int(seconds / 12 / usual))
    for name in models:
        turn(name, chosen)
    times = {name: [turn(name, chosen)] for name in models}
    best = min(each[0] for name, each in times.items() if not name.startswith("ours"))
    close = [n for n in models if n.startswith(("ours", STATIC)) or times[n][0] < 1.5 * best]
    while len(times[close[0]]) < 2 or time.perf_counter() < deadline:
        for name in random.sample(close, len(close)):
            times[name].append(turn(name, chosen))
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def verdict(times: dict[str, float], losses: dict[str, Row]) -> Row:
    """How many times as fast ours is as the rivals that matter."""
    ours = min(each for name, each in times.items() if name.startswith("ours"))
    fair = [n for n in times if not n.startswith("ours") and losses[n][LOSS] <= MAX_LOSS]
    best = min(fair, key=times.get)
    row = {"fastest rival within 1%": best, "ours against it, ×": times[best] / ours}
    return row | ({f"against {STATIC}, ×": times[STATIC] / ours} if STATIC in times else {})


def speed(out: Path, judged: Path, seconds: float) -> None:
    """Print the time and loss of each model, at the task's batch size and at batch 1."""
    (architecture,) = tf.AutoConfig.from_pretrained(out / "stock").architectures
    stock = getattr(tf, architecture).from_pretrained(out / "stock")
    losses = json.loads((judged / "losses.json").read_text())
    batches, alone, unsorted = torch.load(judged / "batches.pt")
    size = max(len(next(iter(batch.values()))) for batch in batches)
    cases, rows, verdicts = {size: batches, 1: alone}, [], []
    loaded = rivals.load(timed_part(stock), out / "rivals")
    for size, batches in cases.items():
        models = {name: each for name, each in loaded.items() if name in losses}
        special = size == 1 and (out / "model-alone").exists()
        if (folder := out / ("model-alone" if special else "model")).exists():
            ours, file = bidroute.hf.from_pretrained(folder), folder / f"{judged.name}.json"
            own_loss = json.loads(file.read_text()) if file.exists() else {}
            losses |= {"ours": own_loss, "ours, sorted": own_loss}
        with torch.inference_mode():
            if cut := unsorted and size > 1:
                cuts = fastest_cuts(models, batches, out)
                models = {n: partial(by_length, each, cuts[n]) for n, each in models.items()}
            if folder.exists():
                models["ours"] = timed_part(ours)
                models |= {"ours, sorted": partial(by_length, ours, cuts[FLOAT])} if cut else {}
            times = race(models, batches, seconds if size > 1 or len(cases) == 1 else seconds / 2)
        rows += [{"batch": size, "model": n, "ms": ms, **losses[n]} for n, ms in times.items()]
        verdicts += [{"batch": size, **verdict(times, losses)}] if folder.exists() else []
    print(*map(table, filter(None, [rows, verdicts])), *rivals.caveats(), sep="\n\n")


def main(
    task: str,
    model: str,
    data: str,
    split: Literal["train", "test"] = "test",
    samples: int = 1000,
    calibration: int = 300,
    parts: tuple[Part, ...] = ("rivals", "speed_up", "quality", "speed"),
    alone: bool = False,
    options: dict[str, Any] | None = None,
    seconds: float = 16,
    seed: int = 0,
    out: Path = Path("runs/conversion"),
) -> None:
    """Speed a model up, save it, load it, and measure it beside its rivals.

    Args:
        task: A function of tasks.py or text_tasks.py, which says what `data` must be.
        split: Judge on test, or to choose settings on a quarter of train that is held out.
        samples: The most to judge on.
        calibration: How many training samples OpenVINO's static int8 sees.
        parts: What to do, with what earlier parts left in `out`. quality and speed need rivals.
        alone: Give `speed_up` one sample at a time. That model is the one timed at batch 1.
        options: For `speed_up`, if not its defaults.
        seconds: The least time to spend on timing the batches. Batch 1 gets half as much.
        seed: For the fit, and for the order of the training data, and so for what is held out.
    """
    judged = out / f"{split}-{samples}"
    if {"quality", "speed"} & set(parts) and "rivals" not in parts and not judged.exists():
        raise FileNotFoundError(f"{judged} is missing. Run the part rivals with these settings.")
    torch.manual_seed(seed)
    print(hardware())
    if set(parts) - {"speed"}:
        loaded = (TASKS | TEXT_TASKS)[task](model, data, split, samples)
    if "rivals" in parts:
        judge_rivals(loaded, calibration, out, judged)
    if "speed_up" in parts:
        speed_up(loaded, out / ("model-alone" if alone else "model"), alone, options or {})
    if "quality" in parts:
        quality(loaded, out, judged)
    if "speed" in parts:
        speed(out, judged, seconds)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
