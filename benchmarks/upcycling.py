"""Compare an upcycled language model with the dense one, trained on for the same FLOPs.

    python benchmarks/upcycling.py --data shakespeare.txt

Finished runs are kept in --out, so the benchmark can be stopped and resumed.
"""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from timing import hardware, table
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import bidroute

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import language_model as lm

HIDDEN, EXPERTS, COMPUTE = 128, 16, 0.25
# The routers add 1.6% to the model's FLOPs, so the dense model gets that many more steps.
ROUTERS_SHARE = 0.016


class GatedMLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(lm.DIM, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, lm.DIM, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def kept(path: Path, run: Callable[[], Any]) -> Any:
    """The result of `run`, unless `path` has it already."""
    if not path.exists():
        torch.save(run(), path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)
    return torch.load(path, weights_only=True)


def pretrain(data: Path, steps: int) -> dict[str, Tensor]:
    torch.manual_seed(0)
    characters, tokens, _ = lm.read(data)
    model = lm.gpt(len(characters), GatedMLP)
    lm.train(model, None, tokens, steps, seed=0, lr=4e-3)
    return model.state_dict()


def train_on(
    data: Path, state: dict[str, Tensor], steps: int, router: str, lr: float, seed: int
) -> dict[str, float]:
    """Upcycle the pretrained model, unless `router` is "dense", and train it further."""
    torch.manual_seed(seed)
    characters, tokens, held_out = lm.read(data)
    model, controller = lm.gpt(len(characters), GatedMLP), None
    model.load_state_dict(state)
    if router == "dense":
        steps = round(steps * (1 + ROUTERS_SHARE))
    else:
        batches = [lm.sample(tokens)[:, :-1] for _ in range(4)]
        bidroute.upcycle(model, batches, num_experts=EXPERTS, target_compute=COMPUTE, router=router)
        controller = bidroute.LagrangianComputeController(model, COMPUTE)
    lm.train(model, controller, tokens, steps, seed, lr)
    with FlopCounterMode(display=False) as counter:
        loss = lm.validate(model, held_out)
    count = len(held_out.unfold(0, lm.CONTEXT + 1, lm.CONTEXT)[:2048]) * lm.CONTEXT
    return {"loss": loss, "flops": counter.get_total_flops() / count}


def main(
    data: Path,
    out: Path = Path("runs/upcycling"),
    pretrain_steps: int = 600,
    steps: int = 800,
    rates: tuple[float, ...] = (2e-3, 4e-3),
    seeds: int = 2,
) -> None:
    """Pretrain a dense model. Train each family on at each rate, and at its best for each seed."""
    out.mkdir(parents=True, exist_ok=True)
    base = f"pretrained {pretrain_steps}"
    state = kept(out / f"{base}.pt", partial(pretrain, data, pretrain_steps))

    def run(router: str, lr: float, seed: int = 1) -> dict[str, float]:
        path = out / f"{base} {router} lr {lr} seed {seed} steps {steps}.pt"
        return kept(path, partial(train_on, data, state, steps, router, lr, seed))

    rows = []
    for router in "dense", "topk", "bidding":
        tried = {lr: run(router, lr)["loss"] for lr in rates}
        results = [run(router, min(tried, key=tried.get), seed + 1) for seed in range(seeds)]
        losses, flops = ([result[name] for result in results] for name in ("loss", "flops"))
        row = {"MLP": router, "kFLOPs a token": statistics.mean(flops) / 1e3}
        row |= {f"at {lr}": f"{loss:.4f}" for lr, loss in tried.items()}
        rows.append(row | {"best rate, each seed": ", ".join(f"{loss:.4f}" for loss in losses)})
    before = train_on(data, state, 0, "dense", 0.0, 0)["loss"]
    print(f"{hardware()}\n\nPretrained: {before:.4f}\n\n{table(rows)}")
    metrics = {"hardware": hardware(), "pretrained": before, "rows": rows}
    (out / "metrics.json").write_text(json.dumps(metrics, indent=1))


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
