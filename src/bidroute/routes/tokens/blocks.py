"""Calls a model's own block on other tokens than the model gave it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._torch import children_of
from bidroute._utils.hooks import watched, watched_in_backward
from bidroute._utils.rejections import InputError, call_theirs
from bidroute._utils.tensors import linear_dtype
from bidroute._utils.wrappers import arguments_of, parts_of
from bidroute.core.key_bias import KeyBias
from bidroute.core.layer import RoutedLayer
from bidroute.core.padding import HIDDEN, Side
from bidroute.routes.tokens.groups import at_hand
from bidroute.routes.tokens.roles import SAMPLES, TOKENS, Places, Role, gathered

# What a block calls its auction.
NAME = "token_auction"
_MAPS = "output_attentions"
_PAIRWISE = Role("mask", 0, (SAMPLES, 1, TOKENS, TOKENS), "float32")


class Convention(NamedTuple):
    """How the blocks of a stack take their arguments, as found by running them."""

    mask: str  # the argument that is added to the attention scores; "" if there is none
    mask_dims: int  # 4 for [batch, 1, 1, tokens], or 2 for [batch, tokens]
    length_first: bool = False  # whether the input is [tokens, batch, features]
    true_is_real: bool = True  # what a boolean mask means
    harmless: tuple[str, ...] = ()  # other arguments, which hold for any tokens
    unread: Side | None = None  # the padding whose outputs the model is known not to use
    roles: tuple[Role, ...] | None = None  # None if the blocks don't know where a token stands
    causal: bool = False
    causal_without_mask: bool = False
    reader: str = (
        ""  # the class of the model that is known to read only a causal stack's last token
    )
    exposed: bool = False  # whether that model returns the other tokens too
    decoder: str = ""  # the blocks that attend to this stack's output, as seen from its list

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Convention:
        """The inverse of `_asdict`, after JSON."""
        own = cls(**record)
        roles = None if own.roles is None else tuple(map(Role.from_record, record["roles"]))
        return own._replace(harmless=tuple(own.harmless), roles=roles)

    @property
    def skipped(self) -> int:
        """The first tokens, which must stay where they are."""
        return max([0] + [role.skipped for role in self.roles or ()])


class Call(NamedTuple):
    """One call of a block, as the model made it."""

    x: Any
    named: dict[str, Any]
    y: Any


class Block:
    """A stock block, with the `forward` that it had."""

    def __init__(self, module: nn.Module, convention: Convention) -> None:
        self.module, self.convention = module, convention
        self.stock = module.forward
        self.folds_bias = True  # into causal attention, until the block shows that it can't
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
        return (named.pop(self.names[0], None) if self.names else None), named

    def turn(self, x: Tensor) -> Tensor:
        """From the block's layout to batch first, or back."""
        return x.transpose(0, 1) if self.convention.length_first else x

    def placed(
        self, named: dict[str, Any], places: Places, x: Tensor, in_order: bool = True
    ) -> dict[str, Any]:
        """The arguments of a call on `x` [B, L, D], for some of its tokens. A mask is additive."""
        convention = self.convention
        if convention.roles is None:
            return named
        if (mask := named.get(convention.mask)) is not None:
            mask = _PAIRWISE.gather(mask.expand(-1, -1, x.shape[1], -1), places)
            mask = mask if mask.is_floating_point() else _additive(self._visible(mask), x)
        elif convention.causal and not in_order:
            mask = _additive(_in_order(places.tokens), x)
        return {**gathered(convention.roles, named, places), convention.mask: mask}

    def run(self, x: Tensor, bias: Tensor | None, named: dict[str, Any]) -> tuple[Tensor, Any]:
        """The output for `x` [b, n, D] with `bias` [b, n] on its keys, and what wrapped it.

        The `named` arguments must have been `placed`.
        """
        name = self.convention.mask
        if not name:
            if bias is None:
                return self.run_as_called(x, named)
            result = (mode := KeyBias(bias)).call(self.run_as_called, x, named)
            if not mode.heeded:
                raise InputError("Joined tokens need a block that takes its mask as an argument.")
            return result
        if self.convention.causal and named.get(name) is None and bias is not None:
            if self.folds_bias and at_hand(x):
                result = (mode := KeyBias(bias)).call(self.run_as_called, x, named)
                if mode.heeded:
                    return result
                self.folds_bias = False
            order = torch.arange(x.shape[1], device=x.device)[None]
            named = named | {name: _additive(_in_order(order), bias)}
        if bias is not None and bias.ndim < self.convention.mask_dims:
            bias = bias[:, None, None]
        if self.convention.roles is not None and (pairs := named.get(name)) is not None:
            bias = pairs if bias is None else _sum(pairs, bias)
        return self.run_as_called(x, {**named, name: bias})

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

    def gives_attentions(self, named: dict[str, Any]) -> bool:
        """Whether the call or transformers' config asks for attention maps."""
        return bool(named.get(_MAPS) or getattr(self._config, _MAPS, False))

    def obstacle(self, named: dict[str, Any], x: Tensor) -> str | None:
        """The name of an argument, besides the mask, under which tokens cannot be joined."""
        convention = self.convention
        if self.gives_attentions(named):
            return _MAPS
        if convention.causal and named.get("is_causal") is False:
            return "is_causal=False"
        unmasked = named.get(convention.mask) is None
        if convention.causal and unmasked and not convention.causal_without_mask:
            return "no mask"
        roles = convention.roles or ()
        for role in roles:
            value = named.get(role.name)
            if value is not None and not role.fits(parts_of(value)[role.part], *x.shape[:2]):
                return f"{role.name} of another shape"
        known = (*convention.harmless, *[role.name for role in roles])
        for name, value in named.items():
            if value is None or value is False or name == convention.mask:
                continue
            if convention.causal and name == "is_causal":
                continue
            may_matter = name in self.names or (isinstance(value, Tensor) and value.ndim > 0)
            if name == "is_causal" or (may_matter and name not in known):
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
        if self.convention.roles is not None:
            return self._padding_among_pairs(mask, x)
        keys = mask if mask.ndim == 2 else mask[:, 0, 0]
        plain = (
            (mask == keys[:, None, None]).all()
            if mask.ndim == 4
            else keys.new_ones((), dtype=torch.bool)
        )
        if mask.dtype == torch.bool:
            real = self._visible(keys)
        else:
            real = keys == 0
            plain &= (real | (keys <= HIDDEN)).all()
        return real.expand(x.shape[:2]), plain

    def _padding_among_pairs(self, mask: Tensor, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """A real token sees itself. Windows are gathered, but a join must not cross a border."""
        samples, length, _ = x.shape
        if mask.shape[2] not in (length, 1) or mask.shape[0] not in (samples, 1):
            return None
        visible = self._visible(mask[:, 0]).expand(-1, length, -1)
        own = torch.arange(length, device=mask.device)
        real = visible[:, own, own]
        linked = visible[:, own[1:], own[:-1]]
        if not self.convention.causal:
            linked = linked & visible[:, own[:-1], own[1:]]
        plain = (linked | ~real[:, 1:] | ~real[:, :-1]).all() & (real | ~visible.any(1)).all()
        return real.expand(samples, length), plain

    def _visible(self, mask: Tensor) -> Tensor:
        if mask.is_floating_point():
            return mask > HIDDEN
        return mask if self.convention.true_is_real else ~mask


def _in_order(places: Tensor) -> Tensor:
    """[b, 1, n, n], the causal mask of tokens at these `places` [b, n]."""
    return places[:, None, :, None] >= places[:, None, None]


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    return torch.where(visible, like.new_zeros((), dtype=linear_dtype(like)), -torch.inf)


def _sum(pairs: Tensor, bias: Tensor) -> Tensor:
    """It is -inf only where `pairs` is. A whole row of that is NaN in attention written by hand."""
    total = (pairs + bias).clamp(min=torch.finfo(bias.dtype).min)
    return total.masked_fill(pairs == -torch.inf, -torch.inf)
