"""Our kernels and our dial for transformers' own mixture-of-experts models."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from bidroute import kernels
from bidroute._utils.precision import linear_dtype
from bidroute._utils.probing import evaluating
from bidroute.conversion.discovery import activation_between, mismatch
from bidroute.conversion.surgery import replace
from bidroute.experts import FeedForwardExperts
from bidroute.layers.guard import guard_config
from bidroute.layers.masks import attach_mask
from bidroute.layers.mixture import MixtureOfExperts
from bidroute.routers import GateRouter


def swap_experts(model: nn.Module) -> nn.Module:
    """Put our layer in the place of each top-k block, as in Mixtral, Qwen3-MoE and OLMoE.

    The outputs stay the same, and the weights aren't copied. After `calibrate`, `set_compute`
    drops each token's winners of least weight, down to one. It works in place and returns `model`.
    """
    blocks = {
        name: block
        for name, block in model.named_modules()
        if hasattr(getattr(block, "experts", None), "is_concatenated")
    }
    if not blocks:
        raise ValueError(
            f"{type(model).__name__} has no mixture-of-experts block of transformers. For a dense "
            "model, use bidroute.convert."
        )
    if getattr(getattr(model, "config", None), "output_router_logits", False):
        raise ValueError(
            "Our layer gives transformers no router logits. Set config.output_router_logits to "
            "False, and balance the load with a LagrangianComputeController."
        )
    with ExitStack() as undo:
        for name, block in blocks.items():
            replace(model, name, _equivalent(name, block), undo)
        attach_mask(model, "attention_mask", undo)
        undo.pop_all()
    guard_config(model)
    return model


@torch.no_grad()
def _equivalent(name: str, block: Any) -> MixtureOfExperts:
    refusal = ValueError(
        f"{name} ({type(block).__name__}) computes more than a softmax top-k over plain experts. "
        'For our kernels without the dial, use model.set_experts_implementation("bidroute").'
    )
    if {child for child, _ in block.named_children()} != {"gate", "experts"}:
        raise refusal
    parameters, activation = _describe(block.experts)
    count, dim, hidden = parameters.down.shape
    if block.experts.is_transposed or block.experts.has_bias or not hasattr(block.gate, "top_k"):
        raise refusal
    experts = FeedForwardExperts(dim, hidden, count, activation=activation, device="meta")
    experts.up, experts.down = (
        block.experts.get_parameter(_up_name(block.experts)),
        block.experts.down_proj,
    )
    renormalize = getattr(block.gate, "norm_topk_prob", True)
    router = GateRouter(
        dim, count, block.gate.top_k, renormalize=renormalize, device=experts.up.device
    )
    router.weight = block.gate.weight
    layer = MixtureOfExperts(experts, router)

    x = torch.randn(1, 16, dim, generator=torch.Generator().manual_seed(0), device="cpu").to(
        experts.up
    )
    with evaluating(block.modules()):
        ours, theirs = layer(x)[0], block(x)[0]
    # The median token: in 16 bits, transformers' rounded logits may pick other experts for some.
    if sorted(map(mismatch, ours, theirs))[len(ours) // 2] > 1:
        raise refusal
    return layer


def _up_name(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _describe(experts: Any) -> tuple[kernels.Parameters, str]:
    """The parameters and the activation of one of transformers' expert modules."""
    names = _up_name(experts), "down_proj"
    up, down = (
        getattr(experts, n).mT if experts.is_transposed else getattr(experts, n) for n in names
    )
    biases = (getattr(experts, f"{n}_bias") if experts.has_bias else None for n in names)
    if "bidroute_activation" not in vars(experts):
        pre = torch.linspace(-9, 9, 64, device=up.device).view(8, 8).T
        hidden = experts._apply_gate(pre) if experts.has_gate else experts.act_fn(pre.clone())
        experts.bidroute_activation = activation_between(pre, hidden)
    if experts.bidroute_activation is None or getattr(experts, "has_post_expert_norm", False):
        raise ValueError(
            f"bidroute has no kernel for the activation or the norm of {type(experts).__name__}. "
            "Choose another experts_implementation."
        )
    return kernels.Parameters(up, down, *biases), experts.bidroute_activation


def _experts_forward(
    self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    parameters, activation = _describe(self)
    count = len(parameters.up)
    # Under expert parallelism, an index past the last stands for an expert on another rank.
    index = top_k_index.clamp(max=count)
    weights = top_k_weights.new_zeros(len(index), count + 1).scatter_add(1, index, top_k_weights)
    won = torch.zeros_like(weights, dtype=torch.bool).scatter_(1, index, True)
    x = hidden_states.to(linear_dtype(hidden_states))
    job = kernels.Job(x, won[:, :count], weights[:, :count], parameters, activation, index.shape[1])
    return kernels.feed_forward(job).to(hidden_states.dtype)


kernels.register_flops()
ALL_EXPERTS_FUNCTIONS.register("bidroute", _experts_forward)
