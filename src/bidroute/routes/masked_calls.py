"""Changes the padding of a pass from within, since a user's batch can be anything."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.rejections import InputError, Rejection, call_theirs
from bidroute._utils.wrappers import positional_names, wrap_forward
from bidroute.core.masks import known_layout
from bidroute.core.padding import Side, marks_padding, real_tokens


@dataclass
class Call:
    """One call of a module that takes a mask, not yet made."""

    module: nn.Module
    forward: Callable[..., Any]
    argument: str  # the mask's name
    arguments: dict[str, Any]
    positional: list[str]  # those that came by position

    def __call__(self) -> Any:
        named = {name: v for name, v in self.arguments.items() if name not in self.positional}
        args = (self.arguments[name] for name in self.positional)
        return call_theirs(self.forward, *args, **named)

    def aside(self) -> Any:
        """Make the call without the caller's cache, which it would fill."""
        caches = [name for name, v in self.arguments.items() if hasattr(v, "get_seq_length")]
        return replace(self, arguments=self.arguments | dict.fromkeys(caches))()

    @property
    def real(self) -> Tensor:
        """[batch, length], false for padding."""
        real = real_tokens({self.argument: self.arguments[self.argument]}, self.argument)
        if real is None or real.ndim != 2:
            raise InputError(f"{self.argument} is no mask of shape [batch, length]")
        return real

    def shortened(self) -> Call:
        """This call with a mask that is one shorter, and as few other arguments as must follow.

        Any that can keep their length, as a decoder's tokens can, only had the mask's by chance.
        """
        length = self.real.shape[1]
        for place in -1, 0:  # In a square batch, either dimension may be the length.
            cut = {
                name: shorter
                for name, value in self.arguments.items()
                if name != self.argument and (shorter := _cut(value, length, place)) is not None
            }
            if not self._works_with(cut):
                continue
            for name in reversed(list(cut)):
                fewer = {other: value for other, value in cut.items() if other != name}
                cut = fewer if fewer and self._works_with(fewer) else cut
            return self._with(cut)
        raise InputError("The model takes only one length")

    def _with(self, cut: dict[str, Tensor]) -> Call:
        mask = {self.argument: self.arguments[self.argument][:, :-1].contiguous()}
        return replace(self, arguments=self.arguments | cut | mask)

    def _works_with(self, cut: dict[str, Tensor]) -> bool:
        with Rejection():
            self._with(cut).aside()
            return True
        return False


def intercept(
    module: nn.Module, argument: str, handle: Callable[[Call], Any], undo: ExitStack
) -> None:
    """Hand `module`'s calls to `handle`. One that has no mask gets one with no padding."""
    names = positional_names(module)

    def around(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        positional = [*names, *map(str, range(len(args)))][: len(args)]
        arguments = dict(zip(positional, args, strict=True)) | kwargs
        if arguments.get(argument) is None:
            arguments[argument] = _no_padding(module, argument, arguments)
        return handle(Call(module, forward, argument, arguments, positional))

    wrap_forward(module, around, undo)


def supply_masks(model: nn.Module, undo: ExitStack) -> None:
    """Give transformers' outer models a mask too, for cross-attention and pooling to share."""
    for module in model.modules():
        takes_ids = getattr(module, "main_input_name", None) == "input_ids"
        if takes_ids and {"input_ids", "attention_mask"} <= set(positional_names(module)):
            intercept(module, "attention_mask", Call.__call__, undo)


def pad(call: Call, side: Side, undo: ExitStack) -> None:
    """Turn a quarter to three quarters of each sample's tokens, on `side`, into padding.

    The caller's own tensors change, so that it pools by the new padding too. They get other memory
    until `undo` is closed, and theirs is never written.
    """
    mask = call.arguments[call.argument]

    def fill(tensor: Tensor, places: Tensor, value: float) -> None:
        undo.callback(setattr, tensor, "data", tensor.data)
        tensor.data = tensor.masked_fill(places.to(tensor.device), value)

    if "_padding" not in vars(mask):  # Else an earlier call has padded it.
        real = call.real
        rank = real.cumsum(1) if side == "left" else real.flip(1).cumsum(1).flip(1)
        quarters = 1 + torch.arange(len(real), device=real.device)[:, None] % 3
        total = real.sum(1, keepdim=True)
        vars(mask)["_padding"] = real & (rank < total) & (rank <= (total * quarters / 4).ceil())
        undo.callback(vars(mask).pop, "_padding")
    padding = vars(mask)["_padding"]
    hidden = -torch.inf if mask.is_floating_point() else True
    fill(mask, padding, hidden if marks_padding(call.argument) else 0)
    # Some classifiers find their last token by its id.
    ids = call.arguments.get("input_ids")
    pad_id = getattr(getattr(call.module, "config", None), "pad_token_id", None)
    if isinstance(ids, Tensor) and ids.shape == mask.shape and pad_id is not None:
        fill(ids, padding, pad_id)


def _no_padding(module: nn.Module, argument: str, arguments: dict[str, Any]) -> Tensor | None:
    tokens = [arguments.get("input_ids"), arguments.get("inputs_embeds")]
    if not hasattr(module, "main_input_name"):
        tokens += arguments.values()
    first = next((t for t in tokens if isinstance(t, Tensor) and t.ndim >= 2), None)
    if first is None:
        return None
    if hasattr(module, "main_input_name"):
        return first.new_ones(first.shape[:2], dtype=torch.long)
    real = first.new_ones(first.shape[:2], dtype=torch.bool)
    real = real.T.contiguous() if known_layout(module, argument) is False else real
    return ~real if marks_padding(argument) else real


def _cut(value: object, length: int, place: int) -> Tensor | None:
    """`value` with one token fewer, if it has a dimension of this `length` before its features."""
    if not isinstance(value, Tensor):
        return None
    sizes = value.shape[: 2 if value.is_floating_point() else 3]
    dims = [dim for dim, size in enumerate(sizes) if size == length]
    return value.narrow(dims[place], 0, length - 1).contiguous() if dims else None
