"""Calls a model's own block on other tokens than the model gave it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._torch import children_of
from bidroute._utils.hooks import watched, watched_in_backward
from bidroute._utils.rejections import call_theirs
from bidroute._utils.wrappers import arguments_of
from bidroute.core.layer import RoutedLayer
from bidroute.core.padding import HIDDEN, Side

# What a block calls its auction.
NAME = "token_auction"
# Switches that transformers passes in **kwargs, and that joined tokens cannot serve.
_NEEDS_EVERY_TOKEN = "is_causal", "output_attentions"


class Convention(NamedTuple):
    """How the blocks of a stack take their arguments, as found by running them."""

    mask: str  # the argument that is added to the attention scores
    mask_dims: int  # 4 for [batch, 1, 1, tokens], or 2 for [batch, tokens]
    length_first: bool = False  # whether the input is [tokens, batch, features]
    true_is_real: bool = True  # what a boolean mask means
    harmless: tuple[str, ...] = ()  # other arguments, which hold for any tokens
    unread: Side | None = None  # the padding whose outputs the model is known not to use


class Block:
    """A stock block, with the `forward` that it had."""

    def __init__(self, module: nn.Module, convention: Convention) -> None:
        self.module, self.convention = module, convention
        self.stock = module.forward
        self._config = next((m.config for m in module.modules() if "config" in vars(m)), None)
        parameters = arguments_of(type(module).forward).values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][1:]
        self.names = [p.name for p in named]
        self._required = dict.fromkeys(p.name for p in named[1:] if p.default is p.empty)

    @property
    def wrappers(self) -> list[nn.Module]:
        """The modules whose hooks get the block's input and output: itself, and its auction."""
        auction = children_of(self.module).get(NAME)
        return [self.module] if auction is None else [self.module, auction]

    @property
    def parts(self) -> list[nn.Module]:
        """The modules inside the block, less its auction and the parts of routed layers."""
        found = [
            part
            for name, part in children_of(self.module).items()
            if name != NAME and part is not None
        ]
        for part in found:
            if (children := children_of(part)) and not isinstance(part, RoutedLayer):
                found += [child for child in children.values() if child is not None]
        return found

    @property
    def watched(self) -> bool:
        """Whether a user's hook is on one of the `parts`."""
        parts = self.parts
        # A reentrant checkpoint's first pass has no gradients, but decides for its second.
        learning = self.module.training or torch.is_grad_enabled()
        return watched(before=parts, after=parts) or (learning and watched_in_backward(parts))

    def parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A call's input, and its other arguments by name."""
        named = {**dict(zip(self.names, args, strict=False)), **kwargs}
        return named.pop(self.names[0], None), named

    def turn(self, x: Tensor) -> Tensor:
        """From the block's layout to batch first, or back."""
        return x.transpose(0, 1) if self.convention.length_first else x

    def run(self, x: Tensor, bias: Tensor | None, named: dict[str, Any]) -> tuple[Tensor, Any]:
        """The output for `x` [b, n, D] with `bias` [b, n] on its keys, and what wrapped it."""
        if bias is not None and bias.ndim < self.convention.mask_dims:
            bias = bias[:, None, None]
        return self.run_as_called(x, {**named, self.convention.mask: bias})

    def run_as_called(self, x: Tensor, named: dict[str, Any]) -> tuple[Tensor, Any]:
        """`run`, with the mask that is among the `named` arguments."""
        out = call_theirs(self.stock, self.turn(x), **{**self._required, **named})
        return self.unwrap(out), out

    def unwrap(self, out: Any) -> Tensor:
        """The tokens [B, L, D] of what the block returned."""
        return self.turn(out[0] if isinstance(out, tuple) else out)

    def wrap(self, y: Tensor, like: Any) -> Any:
        """`y` [B, L, D] as the block would return it."""
        return (self.turn(y), *like[1:]) if isinstance(like, tuple) else self.turn(y)

    def obstacle(self, named: dict[str, Any]) -> str | None:
        """The name of an argument, besides the mask, under which tokens cannot be joined."""
        # transformers' config can ask for attention maps too, and hooks then gather them.
        if getattr(self._config, "output_attentions", False):
            return "output_attentions"
        for name, value in named.items():
            if value is None or value is False or name == self.convention.mask:
                continue
            may_matter = name in self.names or (isinstance(value, Tensor) and value.ndim > 0)
            if name in _NEEDS_EVERY_TOKEN or (may_matter and name not in self.convention.harmless):
                return name
        return None

    def padding(self, mask: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """If a mask is readable, its real tokens [B, L], and whether that is all it says."""
        if not isinstance(mask, Tensor) or mask.ndim != self.convention.mask_dims:
            return None
        if mask.shape[-1] != x.shape[1] or not (
            mask.is_floating_point() or mask.dtype == torch.bool
        ):
            return None
        keys = mask if mask.ndim == 2 else mask[:, 0, 0]
        plain = (
            (mask == keys[:, None, None]).all()
            if mask.ndim == 4
            else keys.new_ones((), dtype=torch.bool)
        )
        if mask.dtype == torch.bool:
            real = keys if self.convention.true_is_real else ~keys
        else:
            real = keys == 0
            plain &= (real | (keys <= HIDDEN)).all()
        return real.expand(x.shape[:2]), plain
