"""Runs modules to learn about them, and leaves no trace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put these modules in eval mode, then give each the mode that it had."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Switch off the gradients of `model`'s parameters, then give each the flag that it had."""
    flags = {p: p.requires_grad for p in model.parameters()}
    try:
        model.requires_grad_(False)
        yield
    finally:
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)


def probe(module: nn.Module, x: Tensor) -> tuple[Tensor, int]:
    """Return `module(x)` and its FLOPs. Random state and batch-norm statistics stay as they are."""
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton, which is slow.

    like = next(module.parameters(), x)
    floating = x.is_floating_point() and like.is_floating_point()
    devices = [] if like.is_cpu or like.is_meta else [like.device]
    with (
        evaluating(module.modules()),
        torch.random.fork_rng(devices, device_type=like.device.type if devices else "cpu"),
        torch.inference_mode(False),
        # Without gradients, torch's transformer layers take a fused path that hides their FLOPs.
        torch.enable_grad(),
        # An enclosing checkpoint must not count what this pass saves.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        FlopCounterMode(display=False) as counter,
    ):
        x = x.detach().to(like.device, like.dtype if floating else x.dtype, copy=True)
        out = module(x.requires_grad_(floating).clone())
    return out, counter.get_total_flops()
