"""Brings a model's padding mask to layers that its blocks call as `mlp(x)`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.reruns import PerCall
from bidroute._utils.wrappers import (
    arguments_of,
    positional_names,
    unwrap_forward,
    wrap_forward,
    wrappers_of,
)
from bidroute.core.context import BoundMask, Decision
from bidroute.core.layer import RoutedLayer, routed_layers
from bidroute.core.padding import Side, lined_up, marks_padding, real_tokens

# The models of transformers whose MLPs get [length, batch, features].
_LENGTH_FIRST = "fsmt", "xlnet"


def bind_mask(
    model: nn.Module, argument: str = "attention_mask", *, batch_first: bool | None = None
) -> nn.Module:
    """Give the mask that `model` is called with to the routed layers in it. Returns `model`.

    The mask is [batch, length], and true or 1 for real tokens. A layer whose items aren't exactly
    those tokens runs them all. A model with two masks needs one call for each part, such as
    `bind_mask(model.decoder, "target_mask")`; the innermost binding counts. The encoders, decoders
    and towers of a transformers model each get their own mask by themselves.

    It wraps `forward`, since libraries that call it directly bypass hooks. `unbind_mask` undoes it.

    The binding is saved with the layers, and holds under checkpointing, compiling and export. It
    also finds the padding of new tokens after one of transformers' caches. After a cache of your
    own, pass `mask=` to the layer instead. The wrapper refers to its module, so a deleted model's
    memory is freed only at the next garbage collection.

    Args:
        model: A module with routed layers in it, whose real tokens never read its padding.
        argument: The name of the mask in the signature of `model.forward`.
        batch_first: Whether the layers get [batch, length] or [length, batch] tokens. It is known
            for the models of transformers and torch. Otherwise, where the shapes don't show it,
            only what is padding either way is skipped.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts
        >>> class Model(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.mlp = MixtureOfExperts(FeedForwardExperts(2, 8, 4), BiddingRouter(2, 4))
        ...     def forward(self, x, attention_mask=None):
        ...         return self.mlp(x)
        >>> model = bind_mask(Model())
        >>> model(torch.randn(1, 2, 2), attention_mask=torch.tensor([[1, 0]]))[0, 1].tolist()
        [0.0, 0.0]
    """
    if not isinstance(batch_first, bool | None):
        raise TypeError(f"batch_first must be True, False or None, got {batch_first!r}")
    with ExitStack() as undo:
        attach_mask(model, argument, undo, batch_first=batch_first)
        undo.pop_all()
    return model


def unbind_mask(model: nn.Module) -> nn.Module:
    """Remove what `bind_mask` or `convert` bound, so that padding runs. Returns `model`."""
    for layer in routed_layers(model).values():
        layer.context.bound_mask = None
    for module in model.modules():
        for binding in wrappers_of(module):
            if isinstance(binding, _Binding):
                unwrap_forward(module, binding)
    return model


def with_mask[R](
    layers: Iterable[RoutedLayer], mask: Tensor | None, function: Callable[..., R], *args: Any
) -> R:
    """Call `function(*args)` with `mask` as the mask of `layers`, whatever is bound to them.

    It has the shape of their items, or is None if all are real, and holds in this thread alone.
    """
    for layer in layers:
        function = partial(layer.context.stated_mask.during, mask, function)
    return function(*args)


def attach_mask(
    model: nn.Module,
    argument: str,
    undo: ExitStack,
    *,
    guess: bool = False,
    batch_first: bool | None = None,
) -> None:
    """`bind_mask`, until `undo` is closed. `guess` is as in `mask_scopes`."""
    for (path, own), names in mask_scopes(model, routed_layers(model), argument, guess).items():
        scope = model.get_submodule(path)
        # Such a model's layers may count either its source or its target.
        if own != "attention_mask" or "decoder_input_ids" not in positional_names(scope):
            bind(scope, own, names, undo, batch_first)


def mask_scopes(
    model: nn.Module, layers: Iterable[str], argument: str, guess: bool
) -> dict[tuple[str, str], list[str]]:
    """Map each module that takes a mask, and that mask's name, to the layers' names within it.

    With `guess`, `model` need not take the argument, and torch's own layers give their masks too.
    """
    scopes: dict[tuple[str, str], list[str]] = {}
    for name in layers:
        path = _scope(model, name, guess)
        scope, own = model.get_submodule(path), "attention_mask" if path else argument
        if guess and isinstance(scope, nn.TransformerEncoderLayer):
            own = "src_key_padding_mask"
        # The mask of a speech or vision tower, if it has one, doesn't count its items.
        if getattr(scope, "main_input_name", "input_ids") != "input_ids":
            continue
        parameters = arguments_of(scope.forward)
        if own in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
            scopes.setdefault((path, own), []).append(name.removeprefix(path).lstrip("."))
        elif not guess:
            raise ValueError(
                f"{type(scope).__name__}.forward has no argument {own!r}; it takes "
                f"{', '.join(parameters)}. Pass the name of its padding mask as argument."
            )
    return scopes


def bind(
    scope: nn.Module,
    argument: str,
    layers: list[str],
    undo: ExitStack,
    batch_first: bool | None = None,
    side: Side = "both",
) -> None:
    """Give `scope`'s mask to the layers of these names, unless they have one from further in."""
    batch_first = known_layout(scope, argument) if batch_first is None else batch_first
    bindings = (each for each in wrappers_of(scope) if isinstance(each, _Binding))
    binding = next(bindings, None)
    if binding is None or binding.settings != (argument, batch_first, side):
        binding = _Binding(positional_names(scope), argument, batch_first, side)
        wrap_forward(scope, binding, undo)
    for name in layers:
        layer, depth = scope.get_submodule(name), len(name.split(".")) if name else 0
        assert isinstance(layer, RoutedLayer)
        if layer.context.bound_mask is None or depth <= layer.context.bound_mask.depth:
            undo.callback(setattr, layer.context, "bound_mask", layer.context.bound_mask)
            layer.context.bound_mask = BoundMask(binding.read, argument, depth, batch_first, side)


def known_layout(scope: nn.Module, argument: str) -> bool | None:
    """Whether the tokens in `scope` are batch first, if its kind says so."""
    if marks_padding(argument):
        layouts = {m.batch_first for m in scope.modules() if isinstance(m, nn.MultiheadAttention)}
        return layouts.pop() if len(layouts) == 1 else None
    source = type(scope).forward.__module__.split(".")
    return source[2] not in _LENGTH_FIRST if source[:2] == ["transformers", "models"] else None


@contextmanager
def real_positions(model: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield a function that drops an output's padding, as the last layer with its tokens saw it.

    Of an output with a row for each sample, it drops the samples that are all padding.
    """
    seen: dict[tuple[int, ...], Tensor | None] = {}  # by the shape of the items
    samples: dict[int, Tensor] = {}  # whether each has a real token, by their number

    def note(layer: RoutedLayer, decision: Decision) -> None:
        if layer.length_first and decision.real is not None:
            seen[tuple(decision.shape)[::-1]] = decision.real.view(*decision.shape).T
        elif not layer.context.stated_mask.values:  # Else its items may have been rearranged.
            seen[tuple(decision.shape)] = decision.real
        # Only a layer that joins tokens is sure to report them batch first.
        if (carriers := layer.carriers(decision)) is not None:
            samples[len(carriers)] = (carriers >= 0).any(1)

    def select(output: Tensor) -> Tensor:
        shape = output.shape[:2]
        real = seen.get(shape, seen.get((shape.numel(),))) if output.ndim > 2 else None
        if real is not None:
            return output.flatten(0, 1)[real.flatten().to(output.device)]
        real = samples.get(len(output))
        return output if real is None else output[real.to(output.device)]

    with ExitStack() as stack:
        for layer in routed_layers(model).values():
            stack.enter_context(layer.context.listening(partial(note, layer)))
        yield select


def _scope(model: nn.Module, layer: str, guess: bool) -> str:
    """The name of the innermost module around a layer that is known to have a mask of its own."""
    while layer:
        module = model.get_submodule(layer)
        if hasattr(module, "main_input_name"):  # a transformers model
            break
        if guess and isinstance(module, nn.TransformerEncoderLayer):
            break
        layer = layer.rpartition(".")[0]
    return layer


class _Binding:
    """Goes around a module's `forward`, and holds each call's mask for the layers in it."""

    def __init__(
        self, positional: list[str], argument: str, batch_first: bool | None, side: Side
    ) -> None:
        self.positional = positional
        self.settings = argument, batch_first, side
        self.masks = PerCall()

    def __call__[R](self, forward: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        argument, _, side = self.settings
        real = real_tokens(dict(zip(self.positional, args, strict=False)) | kwargs, argument, side)
        # With no padding, spare every layer the work. Only on a CPU is it free to look.
        if real is not None and real.is_cpu and not torch.compiler.is_compiling() and real.all():
            real = None
        self.masks.expect(real)
        return self.masks.during(real, partial(forward, *args, **kwargs))

    def read(self, shape: torch.Size) -> Tensor | None:
        masks = self.masks.values
        if not masks or masks[-1] is None:
            return None
        return lined_up(masks[-1], shape, batch_first=self.settings[1])
