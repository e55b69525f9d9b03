"""Time the whole layer, router included, beside transformers' MoE block and the floor.

python benchmarks/layer.py                    # the shapes that the kernels were tuned on
python benchmarks/layer.py --held_out true    # others
python benchmarks/layer.py --only fine --compiled false
"""

import json
import re
import statistics
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from floor import dense_mlps
from jsonargparse import auto_cli
from timing import hardware, interleaved, peak_megabytes, table
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import bidroute
from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts, TopKRouter
from bidroute.kernels import KERNELS, use_triton


class Shape(NamedTuple):
    kind: str
    dim: int
    hidden: int
    experts: int
    k: int
    tokens: int
    skewed: bool = False


SHAPES = [
    Shape("few", 512, 256, 64, 8, 1),
    Shape("few", 512, 256, 64, 8, 8),
    Shape("few", 512, 256, 64, 8, 64),
    Shape("few", 512, 1024, 8, 2, 1),
    Shape("few", 512, 1024, 8, 2, 32),
    Shape("fine", 512, 256, 64, 8, 256),
    Shape("fine", 512, 256, 64, 8, 1024),
    Shape("fine", 256, 128, 64, 8, 2048),
    Shape("fine", 256, 128, 64, 8, 2048, skewed=True),
    Shape("fine", 384, 96, 128, 8, 4096),
    Shape("fine", 256, 128, 64, 4, 16384),
    Shape("coarse", 512, 1024, 8, 2, 2048),
    Shape("coarse", 512, 1024, 8, 2, 2048, skewed=True),
]
# The kernels were tuned on the shapes above, and never on these.
HELD_OUT_SHAPES = [
    Shape("few", 768, 192, 48, 6, 1),
    Shape("few", 768, 192, 48, 6, 5),
    Shape("few", 768, 192, 48, 6, 48),
    Shape("few", 640, 1536, 6, 2, 12),
    Shape("fine", 640, 96, 96, 8, 300),
    Shape("fine", 448, 224, 40, 6, 1500, skewed=True),
    Shape("fine", 200, 72, 100, 10, 2500),
    Shape("fine", 320, 160, 80, 4, 3000),
    Shape("coarse", 640, 1536, 6, 2, 1200),
]
GPU_SHAPES = [
    Shape("few", 2048, 768, 128, 8, 1),
    Shape("few", 2048, 768, 128, 8, 64),
    Shape("fine", 2048, 768, 128, 8, 16384),
    Shape("fine", 2048, 768, 128, 8, 16384, skewed=True),
    Shape("fine", 1536, 256, 128, 8, 16384),
    Shape("fine", 768, 128, 24, 6, 16384),
    Shape("fine", 1000, 360, 60, 4, 5000),
    Shape("coarse", 4096, 14336, 8, 2, 8192),
]
# batched_mm copies an expert's weights for every winner. Past this it only fills the memory.
BATCHED_BYTES = 2e8


def peer(shape: Shape, layer: MixtureOfExperts, implementation: str) -> nn.Module:
    config = Qwen3MoeConfig(
        hidden_size=shape.dim,
        moe_intermediate_size=shape.hidden,
        num_experts=shape.experts,
        num_experts_per_tok=shape.k,
        norm_topk_prob=True,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config)
    weights = {
        "gate.weight": layer.router.weight,
        "experts.gate_up_proj": layer.experts.up,
        "experts.down_proj": layer.experts.down,
    }
    # Copies: a rival that shared our weights would find them in the cache.
    block.load_state_dict({name: w.detach().clone() for name, w in weights.items()}, assign=True)
    return block


def rivals(shape: Shape, draw: Callable[[int], Tensor], compiled: bool) -> dict[str, nn.Module]:
    x, size = draw(shape.tokens), (shape.dim, shape.experts)
    experts = partial(FeedForwardExperts, shape.dim, shape.hidden, shape.experts, device=x.device)
    topk = MixtureOfExperts(experts(), TopKRouter(*size, shape.k, scale=1)).to(x)
    bidding = MixtureOfExperts(experts(), BiddingRouter(*size)).to(x)
    bidding.router.weight.data.copy_(topk.router.weight)
    bidroute.calibrate(bidding, [draw(1024)])
    bidroute.set_compute(bidding, shape.k / shape.experts)

    names = ["eager", "grouped_mm"]
    if shape.tokens * shape.k * topk.experts.up[0].nbytes < BATCHED_BYTES:
        names.append("batched_mm")
    peers = {f"peer {name}": peer(shape, topk, name) for name in names}
    if compiled:
        torch.compiler.reset()
        # The eager loop breaks the graph, and grouped_mm compiles only in bfloat16.
        for name in names[1 if x.dtype == torch.bfloat16 else 2 :]:
            peers[f"compiled {name}"] = torch.compile(peer(shape, topk, name), dynamic=False)
    with torch.no_grad():
        check_agreement(topk, peers, x)
    with x.device:
        floors = dense_mlps(shape.dim, shape.k * shape.hidden, x)
    return {
        "top-k": topk,
        "bidding": bidding,
        **peers,
        **{f"floor {i}": m for i, m in enumerate(floors)},
    }


def check_agreement(ours: nn.Module, peers: dict[str, nn.Module], x: Tensor) -> None:
    expected, tolerance = ours(x).float(), 1e-4 if x.dtype == torch.float32 else 0.03
    for name, module in peers.items():
        errors = (module(x) - expected).norm(dim=-1) / expected.norm(dim=-1)
        # The peer rounds its logits to bfloat16, so some tokens choose another k-th expert.
        strays = 0.002 if x.dtype == torch.float32 else 0.1
        if (errors > tolerance).sum() > strays * errors.numel() + (x.dtype != torch.float32):
            raise RuntimeError(f"{name} disagrees with our layer: relative errors {errors}")


def run(module: nn.Module, train: bool, x: Tensor) -> None:
    with torch.set_grad_enabled(train):
        y = module(x.requires_grad_(train))
    if train:
        y.backward(x.detach())
        module.zero_grad()


def fastest(times: dict[str, float], kind: str) -> float:
    return min((ms for name, ms in times.items() if name.startswith(kind)), default=0)


def measure(
    shape: Shape, dtype: torch.dtype, device: torch.device, compiled: bool, seconds: float
) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    # A direction that all tokens share makes some experts several times as popular as others.
    lean = 0.7 * torch.randn(shape.dim, device=device) * shape.skewed

    def draw(tokens: int = shape.tokens) -> Tensor:
        return (torch.randn(1, tokens, shape.dim, device=device) + lean).to(dtype)

    modules, rows = rivals(shape, draw, compiled), []
    for train in [False, True] if shape.kind != "few" or shape.tokens >= 32 else [False]:
        calls = {name: partial(run, module, train) for name, module in modules.items()}
        # A first look drops the variants that are far behind the best of their kind.
        times = interleaved(calls, draw, seconds=0, warm_up=1, rounds=1)
        close = {n: calls[n] for n, ms in times.items() if ms < 2.5 * fastest(times, n.split()[0])}
        times |= interleaved(close, draw, seconds=seconds, warm_up=6, rounds=7)
        row = {"shape": shape, "dtype": str(dtype)[6:], "pass": "train" if train else "infer"}
        row["ms"] = times
        if train:
            best = min((name for name in times if name.startswith("peer")), key=times.__getitem__)
            row["peak_mb"] = {
                name: peak_megabytes(partial(calls[name], draw()), device)
                for name in ("top-k", best)
            }
            row["gradient_mb"] = sum(p.nbytes for p in modules["top-k"].parameters()) / 1e6
        rows.append(row)
    return rows


def summary(row: dict[str, Any]) -> dict[str, Any]:
    shape, times = row["shape"], row["ms"]
    best = {kind: ms for kind in ("peer", "compiled", "floor") if (ms := fastest(times, kind))}
    line = {"shape": f"{shape[1:6]}{' skewed' * shape.skewed}", "dtype": row["dtype"]}
    line |= {"pass": row["pass"], "top-k": times["top-k"], "bidding": times["bidding"]}
    line |= {kind: best.get(kind, "") for kind in ("peer", "compiled", "floor")}
    line["peer ÷ top-k"] = best["peer"] / times["top-k"]
    line["top-k ÷ floor"] = times["top-k"] / best["floor"] if shape.tokens >= 1024 else ""
    if "peak_mb" in row:
        megabytes = *row["peak_mb"].values(), row["gradient_mb"]
        line["MB: ours, peer, gradients"] = ", ".join(f"{mb:.0f}" for mb in megabytes)
    return line


def main(
    only: str = "",
    held_out: bool = False,
    numba: bool = True,
    compiled: bool = True,
    seconds: float = 1.5,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    triton: bool = True,
    out: Path = Path("runs/layer.json"),
) -> None:
    """Time the layer.

    Args:
        only: Run just the cases whose printed name matches this pattern, such as fine or bfloat16.
        held_out: Whether to take the shapes that the kernels were not tuned on.
        numba: False runs our layer as it would without the extra `cpu`.
        compiled: Whether to time the peer under torch.compile too, which needs a C++ compiler.
        seconds: The least time to spend on each row.
        triton: Whether to use the Triton kernels, on a GPU.
    """
    rows, cases = (
        [],
        product([torch.float32, torch.bfloat16], HELD_OUT_SHAPES if held_out else SHAPES),
    )
    if not numba:
        del KERNELS["numba"]
    if torch.device(device).type == "cuda":
        cases = product([torch.bfloat16], GPU_SHAPES)
        use_triton(triton)
    for dtype, shape in cases:
        if re.search(only, f"{shape} {dtype}"):
            print(shape, dtype, flush=True)
            rows += measure(shape, dtype, torch.device(device), compiled, seconds)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({"hardware": hardware(), "rows": rows}, indent=1))
    print(f"\n{hardware()}. Shapes are (dim, hidden, experts, k, tokens); times are ms.\n")
    print(table([summary(row) for row in rows]), end="\n\n")
    for kind, mode in dict.fromkeys((row["shape"].kind, row["pass"]) for row in rows):
        lines = [summary(r) for r in rows if (r["shape"].kind, r["pass"]) == (kind, mode)]
        means = [
            statistics.geometric_mean(x["peer"] / x[ours] for x in lines)
            for ours in ("top-k", "bidding")
        ]
        print(
            f"{kind}, {mode}: top-k {means[0]:.2f}×, bidding {means[1]:.2f}× the fastest eager peer"
        )


if __name__ == "__main__":
    auto_cli(main)
