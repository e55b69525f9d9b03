"""Carries a model's padding mask to layers that its blocks call as `mlp(x)`."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bidroute._utils.passes import recomputing
from bidroute._utils.threads import PerThread
from bidroute.layers.base import BoundMask, RoutedLayer, routed_layers
from bidroute.layers.guard import guard_config
from bidroute.layers.taps import Decision

R = TypeVar("R")


def bind_mask(model: nn.Module, argument: str = "attention_mask") -> nn.Module:
    """Give the mask that `model` is called with to the routed layers in it. Returns `model`.

    The mask is [batch, length], and true or 1 for real tokens. Under cached decoding it is longer
    than the input, and its last columns count. A model with two masks needs one call for each
    part, such as `bind_mask(model.decoder, "target_mask")`; the innermost binding counts. The
    encoders, decoders and towers of a transformers model each get their own mask by themselves.

    Args:
        model: A module with routed layers in it.
        argument: The name of the mask in the signature of `model.forward`.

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
    with ExitStack() as undo:
        attach_mask(model, argument, undo)
        undo.pop_all()
    guard_config(model)
    return model


def with_mask(
    layers: Iterable[RoutedLayer], mask: Tensor | None, function: Callable[..., R], *args: Any
) -> R:
    """Call `function(*args)` with `mask` as the mask of `layers`, whatever is bound to them.

    It has the shape of their items, or is None if all are real, and holds in this thread alone.
    """
    for layer in layers:
        function = partial(layer.stated_mask.during, mask, function)
    return function(*args)


def attach_mask(model: nn.Module, argument: str, undo: ExitStack, *, guess: bool = False) -> None:
    """`bind_mask`, until `undo` is closed.

    With `guess`, `model` need not take the argument, and torch's own layers give their masks too.
    """
    scopes: dict[str, list[str]] = {}
    for name in routed_layers(model):
        scopes.setdefault(_scope(model, name, guess), []).append(name)
    for path, names in scopes.items():
        scope = model.get_submodule(path)
        own = "attention_mask" if path else argument
        if guess and isinstance(scope, nn.TransformerEncoderLayer):
            own = "src_key_padding_mask"
        # The mask of a speech or vision tower, if it has one, doesn't count its items.
        reads_tokens = getattr(scope, "main_input_name", "input_ids") == "input_ids"
        if reads_tokens and (not guess or _takes(scope, own)):
            bind(scope, own, [name.removeprefix(path).lstrip(".") for name in names], undo)


def bind(scope: nn.Module, argument: str, layers: list[str], undo: ExitStack) -> None:
    """Give `scope`'s mask to the layers of these names, unless they have one from further in."""
    binding = _Binding(scope, argument)
    undo.enter_context(scope.register_forward_pre_hook(binding.enter, with_kwargs=True))
    undo.enter_context(scope.register_forward_hook(binding.leave, always_call=True))
    for name in layers:
        layer, depth = scope.get_submodule(name), len(name.split(".")) if name else 0
        assert isinstance(layer, RoutedLayer)
        if layer.bound_mask is None or depth <= layer.bound_mask.depth:
            undo.callback(setattr, layer, "bound_mask", layer.bound_mask)
            layer.bound_mask = BoundMask(binding, argument, depth)


@contextmanager
def real_positions(model: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield a function that drops an output's padding, as the last layer to route tokens saw it."""
    last: list[Decision] = []

    def note(decision: Decision) -> None:
        if len(decision.shape) == 2:
            last[:] = [decision]

    def select(output: Tensor) -> Tensor:
        if last and last[0].real is not None and output.shape[:2] == tuple(last[0].shape):
            return output.flatten(0, 1)[last[0].real.to(output.device)]
        return output

    with ExitStack() as stack:
        for layer in routed_layers(model).values():
            stack.enter_context(layer.taps.listening(note))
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


def _takes(scope: nn.Module, argument: str) -> bool:
    parameters = inspect.signature(scope.forward).parameters
    return argument in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


class _Binding:
    """Holds the mask of the call that is under way in each thread."""

    def __init__(self, scope: nn.Module, argument: str) -> None:
        parameters = inspect.signature(scope.forward).parameters
        if not _takes(scope, argument):
            raise ValueError(
                f"{type(scope).__name__}.forward has no argument {argument!r}; it takes "
                f"{', '.join(parameters)}. Pass the name of its padding mask as argument."
            )
        positional = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.argument = argument
        self.position = positional.index(argument) if argument in positional else None
        # torch's own masks are true or -inf for padding, and its items may be sequence first.
        self.inverted = argument.endswith("key_padding_mask")
        attention = (m for m in scope.modules() if isinstance(m, nn.MultiheadAttention))
        self.transposed = self.inverted and any(not m.batch_first for m in attention)
        self.open: PerThread[Tensor | None] = PerThread()
        self.replayed: Tensor | None = None  # the mask of the pass that backward is in

    def enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        passed = self.position is not None and self.position < len(args)
        mask = args[self.position or 0] if passed else kwargs.get(self.argument)
        # A mask that is already expanded for attention, as for a static cache, isn't ours to read.
        if not isinstance(mask, Tensor) or mask.ndim > 2:
            mask = None
        elif self.inverted:
            mask = mask.t() == 0 if self.transposed else mask == 0
        self.open.values.append(mask)

    def leave(self, _: nn.Module, args: tuple[Any, ...], output: object) -> None:
        mask = self.open.values[-1] if self.open.values else None
        self.open.values.clear()  # also any that a KeyboardInterrupt left behind
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        # Backward takes later passes first, so each pass's outputs can bring its mask back.
        self.replayed = mask
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(lambda _: setattr(self, "replayed", mask))

    def __call__(self, shape: torch.Size) -> Tensor | None:
        masks = self.open.values
        mask = masks[-1] if masks else self.replayed if recomputing() else None
        if mask is None or mask.shape == shape:
            return mask
        if mask.ndim == 2 and len(shape) == 1:
            if shape[0] == len(mask):  # whole samples, or one new token of each
                return mask.ne(0).any(1)
            if shape[0] % len(mask) == 0 and shape[0] <= mask.numel():  # The tokens are flattened.
                return mask[:, mask.shape[1] - shape[0] // len(mask) :].flatten()
        elif mask.ndim == len(shape) == 2 and shape[0] == len(mask) and shape[1] < mask.shape[1]:
            return mask[:, mask.shape[1] - shape[1] :]
        raise ValueError(
            f"The bound {self.argument} has shape {list(mask.shape)}, but a layer got items of "
            f"shape {list(shape)}; expected [batch, length] for both. Bind only the part of the "
            "model that this mask describes, or pass mask= to the layer."
        )
