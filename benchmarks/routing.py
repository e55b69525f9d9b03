"""What routing itself gains: `speed_up`'s choice against the same model and runtime at compute 1.

python benchmarks/routing.py --task sentiment --model NAME --data FOLDER

`speed_up` sees only training data. FLOPs, time and the task's own measure are taken on test data.
"""

import time
from functools import partial
from typing import Any

import torch
from conversion import at, by_length, real_loss, spread
from jsonargparse import auto_cli
from prompt_tasks import PROMPT_TASKS
from tasks import TASKS, Batch, Run, Task, singles, sorted_pieces
from text_tasks import TEXT_TASKS
from timing import hardware, mean_milliseconds, table
from torch import nn

import bidroute
from bidroute._utils.probes import count_flops


def workloads(task: Task) -> dict[str, tuple[Run, list[Batch]]]:
    """What is timed. Batches are sorted, so that skipping padding is no part of the gain."""
    title, (run, batches) = next(iter(task.timed.items()))
    found = dict(task.timed)
    if task.unsorted:
        found[f"{title}, sorted into eights"] = (
            run,
            [p for b in batches for p in sorted_pieces(b, 8)],
        )
        del found[title]
    if "attention_mask" in batches[0]:
        found["batch 1"] = run, singles(batches)
    return found


@torch.no_grad()
def measure(task: Task, models: dict[str, nn.Module], seconds: float) -> list[dict[str, Any]]:
    """A row for each model. The first is what the others' loss and gain are measured against."""
    rows: dict[str, dict[str, Any]] = {name: {"model": name} for name in models}
    first = next(iter(models))
    # Sorting changes no answer, and halves the wait.
    quick = {n: partial(by_length, m, 8) if task.unsorted else m for n, m in models.items()}
    for title, batches in task.judged.items():
        answers = {name: [task.answer(m, b) for b in batches] for name, m in quick.items()}
        for name, own in answers.items():
            found = task.score(own, answers[first])
            rows[name] |= {f"{key}, {title}": f"{value:.4g}" for key, value in found.items()}
            lost, noise = real_loss(task, own, answers[first])
            rows[name][f"loss on {title}, %"] = f"{lost:.2f} ± {noise:.2f}"
    for title, (run, batches) in workloads(task).items() if seconds else ():
        calls = {name: partial(run, model) for name, model in models.items()}
        times = mean_milliseconds(calls, batches, seconds)
        some = spread(batches, 32 if title == "batch 1" else 4)
        flops = {name: sum(count_flops(partial(calls[name], b)) for b in some) for name in models}
        for name, row in rows.items():
            row[f"FLOPs, {title}"] = flops[name] / flops[first]
            row[f"ms, {title}"] = times[name]
            row[f"gain, {title}"] = times[first] / times[name]
    return list(rows.values())


def main(
    task: str,
    model: str,
    data: str,
    split: str = "test",
    samples: int = 1000,
    alone: bool = False,
    options: dict[str, Any] | None = None,
    computes: tuple[float, ...] = (),
    tried: bool = False,
    seconds: float = 20,
    seed: int = 0,
    save: str | None = None,
) -> None:
    """Print the table.

    Args:
        task: A name in tasks.py or text_tasks.py.
        model: Its name on the hub, or a folder.
        data: The data set, likewise.
        split: "test", or "train" to judge on the end of the training data.
        samples: How many to judge on.
        alone: Whether to search at batch 1.
        options: For `speed_up`, such as '{"routes": ["depth"], "runtime": "torch-int8"}'.
        computes: Other budgets to measure, besides the chosen one.
        tried: Whether to measure every budget that the search tried, too.
        seconds: How long to time each workload for. With 0, only the loss is measured.
        seed: For the fit, and for which training data is held out.
        save: A folder for the model that `speed_up` leaves.
    """
    torch.manual_seed(seed)
    loaded = (TASKS | TEXT_TASKS | PROMPT_TASKS)[task](model, data, split, samples)
    start = time.perf_counter()
    loaded.speed_up(loaded.model, alone, **options or {})
    report = bidroute.report(loaded.model)
    chosen = report.chosen
    print(f"{hardware()}. speed_up took {time.perf_counter() - start:.0f} s.", flush=True)
    if save:
        loaded.model.save_pretrained(save)
    if not chosen.routes:
        print(f"It chose {chosen.runtime} with no route.")
        return
    alike = [
        row for row in report.rows if (row.route, row.runtime) == (chosen.route, chosen.runtime)
    ]
    estimates = {row.compute: 100 * row.loss for row in alike if tried or row == chosen}
    budgets = {
        f"{chosen.route} at {compute:.2f} in {chosen.runtime}": compute
        for compute in (1, *estimates, *computes)
    }
    models = {name: at(loaded.model, compute) for name, compute in budgets.items()}
    rows = measure(loaded, models, seconds)
    print(table([row | {"estimate, %": estimates.get(budgets[row["model"]], "")} for row in rows]))


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
