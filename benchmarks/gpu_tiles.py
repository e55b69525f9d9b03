"""Search each Triton product's tiles on one shape, from those that tiles.py chooses. See gpu.py."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from jsonargparse import auto_cli
from timing import hardware, interleaved, table
from torch import Tensor
from triton.runtime.errors import OutOfResources, PTXASError

from bidroute import FeedForwardExperts
from bidroute.kernels import Job, Parameters
from bidroute.kernels.gpu import passes, tiles

SIDES = [16, 32, 64, 128, 256]
KNOBS = {
    "HEIGHT": SIDES,
    "WIDTH": SIDES,
    "DEPTH": SIDES,
    "num_warps": [2, 4, 8, 16],
    "num_stages": [1, 2, 3, 4, 5],
}
# A step must gain this much, so that the search doesn't follow noise.
GAIN = 1.02
Options = dict[str, int]
Product = Callable[[], Tensor]


def products(job: Job) -> dict[str, Product]:
    """Each of a training step's kinds of product, as a function that launches it alone."""
    x, (up, down, *_) = job.x, job.parameters
    slots, grad = passes._lay_out(job), torch.randn_like(x)
    pre, hidden = (x.new_empty(len(slots.items), n) for n in (up.shape[1], down.shape[2]))
    grad_up = torch.empty_like(up)

    def project_up() -> Tensor:
        passes._up(job, slots, pre, hidden)
        return hidden

    def weight_gradient() -> Tensor:
        passes._weight_gradient(slots, pre, x, grad_up)
        return grad_up

    project_up()
    return {
        "up": project_up,
        "project": lambda: passes._project(job, slots, hidden, down),
        "hidden_gradient": lambda: passes._through_down(job, slots, grad, pre)[1],
        "weight_gradient": weight_gradient,
    }


def neighbours(options: Options) -> Iterator[Options]:
    for knob, values in KNOBS.items():
        index = values.index(options[knob])
        for value in values[max(index - 1, 0) : index] + values[index + 1 : index + 2]:
            yield options | {knob: value}


def launch(product: Product, options: Options, times: int = 1) -> Tensor:
    with patch.object(tiles, "options", lambda *_: dict(options)):
        for _ in range(times):
            out = product()
    return out


def search(product: Product, seconds: float, launches: int, rounds: int) -> dict[str, Any]:
    """Climb from the default tiles, one knob at a time, until none gains or the time is up."""
    with patch.object(tiles, "options", wraps=tiles.options) as asked:
        expected = product().float()
    default = best = tiles.options(*asked.call_args.args)

    def race(*rivals: Options) -> list[float]:
        calls = {
            str(index): lambda _, options=options: launch(product, options, launches)
            for index, options in enumerate(rivals)
        }
        times = interleaved(calls, lambda: None, seconds=0, warm_up=0, rounds=rounds)
        return [ms / launches for ms in times.values()]

    tried, deadline = [default], time.monotonic() + seconds
    while rival := next((each for each in neighbours(best) if each not in tried), None):
        tried.append(rival)
        try:
            error = (launch(product, rival).float() - expected).norm() / expected.norm()
        except OutOfResources, PTXASError:
            continue
        if not error < 0.02:
            raise RuntimeError(f"The tiles {rival} change the result, by {error:.3g} of its norm")
        before, after = race(best, rival)
        best = rival if before > GAIN * after else best
        if time.monotonic() > deadline:
            break
    before, after = race(default, best)
    return {"default": default, "ms": before, "best": best, "best ms": after, "tried": len(tried)}


@torch.no_grad()
def main(
    dim: int,
    hidden: int,
    experts: int,
    k: int,
    tokens: int,
    seconds: float = 100,
    launches: int = 5,
    rounds: int = 5,
    device: str = "cuda",
    out: Path = Path("runs/tiles.json"),
) -> None:
    """Write the fastest tiles found for each product, beside the default ones.

    Args:
        seconds: The time after which a product's search ends.
        launches: In a row, for each timing.
        rounds: Timings of each rival, of which the median counts.
    """
    torch.manual_seed(0)
    stack = FeedForwardExperts(dim, hidden, experts, device=device, dtype=torch.bfloat16)
    x = torch.randn(tokens, dim, device=device, dtype=torch.bfloat16)
    weights = torch.rand(tokens, experts, device=device)
    won = torch.zeros_like(weights, dtype=torch.bool).scatter_(1, weights.topk(k).indices, True)
    job = Job(x, won, weights, Parameters(stack.up, stack.down), stack.activation, k)
    rows = [
        {"product": name, **search(product, seconds, launches, rounds)}
        for name, product in products(job).items()
    ]
    results = {"hardware": hardware(), "shape": [dim, hidden, experts, k, tokens], "rows": rows}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(results, indent=1))
    print(f"{hardware()}, {results['shape']}\n\n{table(rows)}")


if __name__ == "__main__":
    auto_cli(main)
