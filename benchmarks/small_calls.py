"""What one token costs in a routed layer, beyond reading the weights of its winners.

    python benchmarks/small_calls.py

The token goes through many layers in turn, as in a model, so their weights are never in cache. The
floor reads as many bytes in one call: the quicker of a sum and a matrix product.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jsonargparse import auto_cli
from timing import hardware, interleaved, table
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

import bidroute
from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts, TopKRouter

DIM, HIDDEN, EXPERTS, WINNERS = 576, 64, 24, 8  # The MLPs of SmolLM2-135M have so many units.


def drop_in(router: Callable[[], nn.Module]) -> nn.Module:
    layer = MixtureOfExperts(FeedForwardExperts(DIM, HIDDEN, EXPERTS), router()).eval()
    if layer.auction is not None:
        bidroute.calibrate(layer, [torch.randn(1024, DIM)])
        bidroute.set_compute(layer, WINNERS / EXPERTS)
    return layer


def converted() -> nn.Module:
    config = LlamaConfig(hidden_size=DIM, intermediate_size=HIDDEN * EXPERTS, num_attention_heads=9)
    mlp, data = LlamaMLP(config).eval(), [torch.randn(4, 64, DIM)]
    return bidroute.convert(mlp, data, target_compute=WINNERS / EXPERTS, route="experts", steps=2)


LAYERS = {
    "bidding": partial(drop_in, partial(BiddingRouter, DIM, EXPERTS)),
    "top-k": partial(drop_in, partial(TopKRouter, DIM, EXPERTS, WINNERS)),
    "a converted MLP": converted,
}


def each(calls: list[Callable[[Tensor], Any]], tokens: Tensor) -> None:
    for call, token in zip(calls, tokens, strict=True):
        call(token)


def measure(build: Callable[[], nn.Module], count: int, seconds: float) -> dict[str, float]:
    first = build()
    layers = [copy.deepcopy(first) for _ in range(count)]
    with torch.no_grad():
        with bidroute.track(first) as usage:
            first(torch.randn(1, 4096, DIM))
        rows = round(usage.compute * EXPERTS * HIDDEN * 3)
        sums, products = ([torch.randn(rows, DIM) for _ in layers] for _ in range(2))
        calls = {
            "layer": layers,
            "sum": [lambda _, w=w: w.sum() for w in sums],
            "product": [partial(nn.functional.linear, weight=w) for w in products],
        }
        rivals = {name: partial(each, own) for name, own in calls.items()}
        times = interleaved(rivals, lambda: torch.randn(count, 1, 1, DIM).unbind(), seconds=seconds)
    layer, floor = (
        1e3 * ms / count for ms in (times["layer"], min(times["sum"], times["product"]))
    )
    return {"layer, µs": layer, "floor, µs": floor, "beyond the floor, µs": layer - floor}


def main(layers: int = 30, seconds: float = 4) -> None:
    """Print a row for each kind of layer, in float32."""
    torch.manual_seed(0)
    rows = [{"": name} | measure(build, layers, seconds) for name, build in LAYERS.items()]
    print(f"{hardware()}\n\n{table(rows)}")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
