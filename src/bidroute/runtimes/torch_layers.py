"""Runs torch's own `nn.TransformerEncoderLayer` as one kernel. Its fast path hides its parts."""

import math
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._utils.hooks import hook_tables
from bidroute._utils.passes import unobserved
from bidroute._utils.wrappers import is_patched
from bidroute.core.layer import RoutedLayer
from bidroute.kernels.block import LARGEST_HEAD, BlockWeights, affine
from bidroute.routes.route import Addition
from bidroute.runtimes.fused_blocks import layout_of
from bidroute.runtimes.watch import Attributes

_KINDS = {
    "self_attn": nn.MultiheadAttention,
    **dict.fromkeys(["linear1", "linear2"], nn.Linear),
    **dict.fromkeys(["norm1", "norm2"], nn.LayerNorm),
}


class FusedTorchLayer:
    """A function of the layer's arguments. It gives None for a call that the kernel cannot make."""

    def __init__(self, layer: nn.TransformerEncoderLayer) -> None:
        self._layer, self._attention = layer, layer.self_attn
        inside = (part for name in _KINDS for part in layer.get_submodule(name).modules())
        parts = [
            part
            for part in inside
            if isinstance(part, RoutedLayer) or not isinstance(part, Addition)
        ]
        self._hooks = hook_tables((None, *parts))
        self._attributes = Attributes([layer, *parts])
        own: Any = layer.activation
        kinds: dict[Any, str] = {F.relu: "relu", nn.ReLU: "relu", F.gelu: "gelu", nn.GELU: "gelu"}
        self._activation = kinds.get(type(own) if isinstance(own, nn.Module) else own)
        self._usual = (
            len(parts) == len(_KINDS) + 1  # and attention's output
            and all(type(getattr(layer, name)) is kind for name, kind in _KINDS.items())
            and not any(map(is_patched, (layer, *parts)))
            and self._activation is not None
            and self._attention.in_proj_weight is not None
            and self._attention.bias_k is None
            and not self._attention.add_zero_attn
            and self._attention.head_dim <= LARGEST_HEAD
        )

    def __call__(
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: Any = False,
    ) -> Tensor | None:
        usual = self._usual and not any(self._hooks) and self._attributes.holds
        if not usual or src_mask is not None or is_causal or torch.is_grad_enabled():
            return None
        if type(src) is not Tensor or not unobserved() or src.ndim != 3 or not src.numel():
            return None
        weight, mask = self._attention.in_proj_weight, src_key_padding_mask
        if (src.dtype, src.device, src.size(2)) != (weight.dtype, weight.device, weight.shape[1]):
            return None
        if src.is_nested:  # as `nn.TransformerEncoder` makes of a padded batch
            lengths = [len(sample) for sample in src.unbind()]
            y = self._kernel(
                torch.cat(src.unbind()).float(), sorted({0, *accumulate(lengths)}), None
            )
            return torch.nested.as_nested_tensor(y.to(src.dtype).split(lengths))
        x = src if self._attention.batch_first else src.transpose(0, 1)
        if mask is not None:
            if type(mask) is not Tensor or mask.shape != x.shape[:2]:
                return None
            mask = (torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask)[
                :, None, None
            ]
        if (layout := layout_of(mask, *x.shape[:2])) is None:
            return None
        out: Tensor = self._kernel(x.float().contiguous(), *layout).to(x.dtype)
        return out if self._attention.batch_first else out.transpose(0, 1).contiguous()

    @cached_property
    def _kernel(self) -> Any:
        from bidroute.kernels.cpu.int8_block import Int8Block

        layer, attention = self._layer, self._attention
        weight, bias = affine(attention.in_proj_weight, attention.in_proj_bias)
        scales = torch.ones_like(bias)
        scales[: attention.embed_dim] = attention.head_dim**-0.5
        modules = attention.out_proj, layer.linear1, layer.linear2, layer.norm1, layer.norm2
        out, up, down, first, second = (affine(each.weight, each.bias) for each in modules)
        epsilons = layer.norm1.eps, layer.norm2.eps
        rest = attention.num_heads, str(self._activation), layer.norm_first
        qkv = weight * scales[:, None], bias * scales
        return Int8Block(BlockWeights(qkv, out, up, down, (first, second), epsilons, *rest))
