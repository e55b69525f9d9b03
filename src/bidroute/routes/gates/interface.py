"""Our kernels behind transformers' experts interface, as `experts_implementation="bidroute"`.

transformers calls a block's experts with N tokens, and the indices and weights [N, K] of the K
experts that its router chose for each.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from bidroute import kernels
from bidroute._utils.probes import modules_in
from bidroute._utils.tensors import linear_dtype
from bidroute._utils.wrappers import wrap_forward
from bidroute.experts.int8 import float_weights, int8_of, on_the_interface, weight_names
from bidroute.kernels.activations import activation_between

IMPLEMENTATION = "bidroute"


def parameters_of(experts: Any) -> kernels.Parameters:
    """The experts' weights as our kernels read them, without a copy."""
    biases = [getattr(experts, f"{n}_bias") for n in weight_names(experts) if experts.has_bias]
    if (int8 := int8_of(experts)) is not None:
        return int8.with_biases(*biases)
    return kernels.Parameters(*float_weights(experts), *biases)


def refusal(experts: Any) -> str | None:
    """What these experts have that our kernels lack, if anything."""
    up = parameters_of(experts).up
    if int8_of(experts) is None and (not up.is_floating_point() or up.element_size() < 2):
        return "quantised weights"
    if getattr(experts, "has_post_expert_norm", False):
        return "a norm after each expert"
    if "bidroute_activation" not in vars(experts):
        experts.bidroute_activation = _activation(experts)
    return None if experts.bidroute_activation else "another activation, or one that clamps"


def on_our_kernels(experts: Any) -> bool:
    """Whether their config has chosen our kernels."""
    return bool(experts.config._experts_implementation == IMPLEMENTATION)


def use_kernels(model: nn.Module, config: Any, undo: ExitStack) -> None:
    """Choose our kernels in `config`, if they take all the experts of `model` that read it."""
    readers = (m for m in modules_in(model) if on_the_interface(m) and m.config is config)
    if config._experts_implementation != IMPLEMENTATION and not any(map(refusal, readers)):
        # The public setter would also reach sub-configs, whose experts may be of another kind.
        name = "_experts_implementation_internal"
        undo.callback(setattr, config, name, getattr(config, name))
        setattr(config, name, IMPLEMENTATION)


def require_kernels(model: nn.Module, experts: Any, undo: ExitStack) -> None:
    """Choose our kernels for `experts` that are about to lose the weights that others read."""
    use_kernels(model, experts.config, undo)
    if not on_our_kernels(experts) or refusal(experts):
        found = {refusal(m) for m in modules_in(model) if on_the_interface(m)}
        raise ValueError(
            f"int8 experts run only on bidroute's kernels, and this {type(model).__name__} has "
            f"experts with {' and '.join(sorted(filter(None, found)))}. Leave them as they are."
        )
    wrap_forward(experts, partial(_only_on_our_kernels, experts), undo)


def _only_on_our_kernels(
    experts: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    if (chosen := experts.config._experts_implementation) != IMPLEMENTATION:
        raise ValueError(
            f"transformers' {chosen!r} cannot run int8 experts. Call "
            f"model.set_experts_implementation({IMPLEMENTATION!r})."
        )
    return forward(*args, **kwargs)


def run_winners(
    experts: Any,
    forward: Callable[..., Tensor],
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    won: Tensor,
) -> Tensor:
    """Call the `forward` of `experts` for the choices that `won`, on whatever kernel it has."""
    if on_our_kernels(experts):
        return forward(x, index.where(won, parameters_of(experts).down.shape[0]), weights)
    # Other kernels run every choice, so each winner gets a row of its own.
    tokens, ranks = won.nonzero().unbind(1)
    if not torch.compiler.is_compiling() and len(tokens) == won.numel():
        return forward(x, index, weights)
    rows = forward(x[tokens], index[tokens, ranks, None], weights[tokens, ranks, None])
    sums = rows.new_zeros(x.shape, dtype=torch.promote_types(rows.dtype, torch.float32))
    return sums.index_add_(0, tokens, rows.to(sums.dtype)).to(rows.dtype)


def _activation(experts: Any) -> str | None:
    """The name of our activation that equals theirs, also where a clamp would set in."""
    function: Any = getattr(experts, "act_fn", None)
    if isinstance(function, nn.Module) and function.state_dict():  # It can change in training.
        return None
    sizes = torch.logspace(-2, 12, 57, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    # Each row has two units, so that interleaved gates and values show.
    pre = torch.cartesian_prod(values, values).repeat_interleave(2, dim=1)
    theirs = experts._apply_gate if experts.has_gate else function
    return activation_between(pre, theirs(pre.clone()))


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if not vars(self).get("bidroute_activation") and (lacking := refusal(self)):
        raise ValueError(
            f"bidroute has no kernel for {type(self).__name__}, which has {lacking}. Choose "
            "another experts_implementation. The dial of bidroute.hf.swap_experts works with any."
        )
    parameters = parameters_of(self)
    count, (items, k) = parameters.up.shape[0], top_k_index.shape
    # An index past the last stands for a loser, or for an expert on another rank.
    index = top_k_index.clamp(max=count)
    weights = top_k_weights.new_zeros(items, count + 1).scatter_add_(1, index, top_k_weights)
    won = torch.zeros_like(weights, dtype=torch.bool).scatter_(1, index, True)
    x = hidden_states.to(linear_dtype(hidden_states))
    job = kernels.Job(
        x, won[:, :count], weights[:, :count], parameters, self.bidroute_activation, k
    )
    return kernels.feed_forward(job).to(hidden_states.dtype)


kernels.register_flops()
ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
