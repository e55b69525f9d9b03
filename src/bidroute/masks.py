"""Carries a model's padding mask to layers that its blocks call as `mlp(x)`."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bidroute.mixture import MixtureOfExperts, routed_layers
from bidroute.taps import recomputing
from bidroute.threads import PerThread


def bind_mask(model: nn.Module, argument: str = "attention_mask") -> nn.Module:
    """Give the mask that `model` is called with to the routed layers in it. Returns `model`.

    The mask is [batch, length], and true or 1 for real tokens. Under cached decoding it is longer
    than the input, and its last columns count. A model with two masks needs one call for each
    part, such as `bind_mask(model.decoder, "target_mask")`; the innermost binding counts. The
    encoders, decoders and towers of a transformers model each get their own mask by themselves.

    Args:
        model: A module with routed layers in it.
        argument: The name of the mask in the signature of `model.forward`.

    Example:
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
    with ExitStack() as undo:
        attach_mask(model, argument, undo)
        undo.pop_all()
    return model


def attach_mask(model: nn.Module, argument: str, undo: ExitStack) -> None:
    """`bind_mask`, until `undo` is closed."""
    scopes: dict[str, list[MixtureOfExperts]] = {}
    for name, layer in routed_layers(model).items():
        scopes.setdefault(_scope(model, name), []).append(layer)
    for name, layers in scopes.items():
        scope = model.get_submodule(name)
        # The mask of a speech or vision tower, if it has one, doesn't count its items.
        if getattr(scope, "main_input_name", "input_ids") != "input_ids":
            continue
        binding = _Binding(scope, argument)
        undo.enter_context(scope.register_forward_pre_hook(binding.enter, with_kwargs=True))
        undo.enter_context(scope.register_forward_hook(binding.leave, always_call=True))
        inside = set(scope.modules()) - {scope}
        for layer in layers:
            if getattr(layer.bound_mask, "scope", None) not in inside:
                undo.callback(setattr, layer, "bound_mask", layer.bound_mask)
                layer.bound_mask = binding


def _scope(model: nn.Module, layer: str) -> str:
    """The name of the innermost transformers model around a layer, or else of `model` itself."""
    while layer and not hasattr(model.get_submodule(layer), "main_input_name"):
        layer = layer.rpartition(".")[0]
    return layer


class _Binding:
    """Holds the mask of the call that is under way in each thread."""

    def __init__(self, scope: nn.Module, argument: str) -> None:
        parameters = inspect.signature(scope.forward).parameters
        if argument not in parameters and all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
            raise ValueError(
                f"{type(scope).__name__}.forward has no argument {argument!r}; it takes "
                f"{', '.join(parameters)}. Pass the name of its padding mask as argument."
            )
        positional = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        position = positional.index(argument) if argument in positional else None
        self.__setstate__((scope, argument, position))

    def __getstate__(self) -> tuple[nn.Module, str, int | None]:
        return self.scope, self.argument, self.position

    def __setstate__(self, state: tuple[nn.Module, str, int | None]) -> None:
        self.scope, self.argument, self.position = state
        self.open = PerThread()
        self.replayed: Tensor | None = None  # the mask of the pass that backward is in

    def enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        passed = self.position is not None and self.position < len(args)
        mask = args[self.position or 0] if passed else kwargs.get(self.argument)
        # A mask that is already expanded for attention, as for a static cache, isn't ours to read.
        self.open.tensors.append(mask if isinstance(mask, Tensor) and mask.ndim <= 2 else None)

    def leave(self, _: nn.Module, args: tuple[Any, ...], output: object) -> None:
        mask = self.open.tensors[-1] if self.open.tensors else None
        self.open.tensors.clear()  # also any that a KeyboardInterrupt left behind
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        # Backward takes later passes first, so each pass's outputs can bring its mask back.
        self.replayed = mask
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(lambda _: setattr(self, "replayed", mask))

    def __call__(self, shape: torch.Size) -> Tensor | None:
        masks = self.open.tensors
        mask = masks[-1] if masks else self.replayed if recomputing() else None
        if mask is None or mask.shape == shape:
            return mask
        if mask.ndim == 2 and len(shape) == 1:
            if shape[0] % len(mask) == 0 and shape[0] <= mask.numel():  # The tokens are flattened.
                return mask[:, mask.shape[1] - shape[0] // len(mask) :].flatten()
        elif mask.ndim == len(shape) == 2 and shape[0] == len(mask) and shape[1] < mask.shape[1]:
            return mask[:, mask.shape[1] - shape[1] :]
        raise ValueError(
            f"The bound {self.argument} has shape {list(mask.shape)}, but a layer got items of "
            f"shape {list(shape)}; expected [batch, length] for both. Bind only the part of the "
            "model that this mask describes, or pass mask= to the layer."
        )
