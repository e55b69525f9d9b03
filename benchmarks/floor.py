"""The floor of a sparse layer: a dense SwiGLU MLP of the same FLOPs, on the fastest kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def has_onednn(x: Tensor) -> bool:
    """Whether `onednn_linear` takes `x`. In 16 bits `F.linear` is on oneDNN already."""
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and torch.backends.mkldnn.is_available() and x.is_cpu and x.dtype == torch.float32


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` outside autograd. That one goes to MKL, which leaves half of an AMD core idle."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class DenseMLP(nn.Module):
    """On `F.linear`, or with `fast` on oneDNN. `chunk` tokens at a time stay in cache."""

    def __init__(self, dim: int, hidden: int, *, fast: bool, chunk: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(dim, hidden, bias=False), nn.Linear(dim, hidden, bias=False)
        self.down = nn.Linear(hidden, dim, bias=False)
        self.linear, self.chunk = OneDnnLinear.apply if fast else F.linear, chunk

    def forward(self, x: Tensor) -> Tensor:
        outputs = [self.mlp(rows) for rows in x.split(self.chunk, dim=-2)]
        return torch.cat(outputs, dim=-2) if len(outputs) > 1 else outputs[0]

    def mlp(self, x: Tensor) -> Tensor:
        gate = F.silu(self.linear(x, self.gate.weight), inplace=not torch.is_grad_enabled())
        return self.linear(gate.mul_(self.linear(x, self.up.weight)), self.down.weight)


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        x, grads = x.flatten(0, -2), grad.flatten(0, -2)
        # oneDNN copies a transposed first operand, so that should be the narrower one.
        if x.shape[1] < grads.shape[1]:
            return onednn_linear(grad, weight.T), onednn_linear(x.T, grads.T).T
        return onednn_linear(grad, weight.T), onednn_linear(grads.T, x.T)


def dense_mlps(dim: int, hidden: int, like: Tensor) -> list[DenseMLP]:
    """Every way to run the MLP on `like`. The floor is the fastest."""
    tokens = like.shape[-2]
    chunks = {tokens, min(tokens, 512)} if like.is_cpu else {tokens}
    kernels = {False, has_onednn(like)}
    return [DenseMLP(dim, hidden, fast=f, chunk=c).to(like) for f in kernels for c in chunks]
