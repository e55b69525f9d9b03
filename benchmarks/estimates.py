"""The loss that `speed_up` estimates on training data, beside the real one on test data.

python benchmarks/estimates.py --task photos --model google/vit-base-patch16-224 --data FOLDER \\
    --budgets [0.66,0.57,0.5,0.42] --held 19

A model is fitted once, on a third of the training data. Each seed holds out other batches of the
rest. Outputs are kept in `out`, so a change of the estimate can be tried in seconds.
"""

import copy
import hashlib
import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from conversion import at, real_loss, unpadded
from jsonargparse import auto_cli
from tasks import TASKS
from text_tasks import TEXT_TASKS
from timing import table
from torch import Tensor, nn

import bidroute
import bidroute.hf
from bidroute.search.judge import Judge
from bidroute.search.trial import resolved


class Remembered(nn.Module):
    """A model whose outputs are kept in a folder."""

    def __init__(self, model: nn.Module, folder: Path) -> None:
        super().__init__()
        self.model, self.folder = model, folder
        folder.mkdir(parents=True, exist_ok=True)

    def forward(self, **batch: Tensor) -> Any:
        file = (
            self.folder / hashlib.sha256(next(iter(batch.values())).numpy().tobytes()).hexdigest()
        )
        if not file.exists():
            torch.save(dict(unpadded(self.model, batch)), file)
        return torch.load(file)


def main(
    task: str,
    model: str,
    data: str,
    budgets: list[float],
    held: int,
    samples: tuple[int, int] = (400, 400),
    route: str = "tokens",
    steps: int = 40,
    max_loss: float = 0.01,
    out: Path = Path("runs/estimates"),
) -> None:
    """Print the estimate and the real loss at each budget, and at the one that each seed allows.

    Args:
        task: A function of tasks.py or text_tasks.py whose model doesn't generate.
        budgets: From high to low. Between them, figures are interpolated.
        held: How many batches each seed holds out.
        samples: How many training samples to draw those from, and how many to test on.
    """
    torch.manual_seed(0)
    load, out = partial((TASKS | TEXT_TASKS)[task], model, data), out / task
    pool, test = load("pool", samples[0]), load("test", samples[1])
    if not (out / "model").exists():
        options = {"route": route, "steps": steps, "forward": pool.forward}
        middle, ours = budgets[len(budgets) // 2], copy.deepcopy(pool.model)
        bidroute.convert(ours, pool.fitting, target_compute=middle, **options)
        ours.save_pretrained(out / "model")
    ours, stock = bidroute.hf.from_pretrained(out / "model"), Remembered(pool.model, out / "stock")
    models = [Remembered(at(ours, compute), out / str(compute)) for compute in budgets]

    with torch.inference_mode():
        (batches,), (tested,) = pool.judged.values(), test.judged.values()
        answers = [[test.answer(each, batch) for batch in tested] for each in (stock, *models)]
        real, noise = zip(*(real_loss(test, each, answers[0]) for each in answers[1:]), strict=True)
        rows = [
            {"compute": compute, "real loss, %": lost, "its noise, %": error}
            for compute, lost, error in zip(budgets, real, noise, strict=True)
        ]
        kind, chosen = resolved(pool.kind, pool.model, pool.forward(stock, batches[0])), []
        for seed in range(3):
            judge = Judge(stock, pool.forward, random.Random(seed).sample(batches, held), kind)
            losses = [judge(partial(pool.forward, each)) for each in models]
            for row, loss in zip(rows, losses, strict=True):
                row[f"estimate {seed}, %"] = 100 * loss.estimate
            bounds = np.maximum.accumulate([0, *(loss.bound for loss in losses)])
            columns = {"compute": [1, *budgets], "real loss, %": [0, *real], "noise": [0, *noise]}
            found = {name: np.interp(max_loss, bounds, each) for name, each in columns.items()}
            chosen.append({"seed": seed, **found})
    print(judge, table(rows), table(chosen), sep="\n\n")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
