"""Finds out by experiment which padding a model's feed-forward layers may skip.

A layer may skip padding if its items are the mask's tokens, and nothing reads it there. The first
holds if it gets one item fewer when the mask is one shorter. The second holds if noise in place of
its output for padding changes nothing else. Both are tried on the stock model.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._torch import tree_leaves
from bidroute._utils.rejections import Rejection
from bidroute._utils.tensors import error
from bidroute.core.masks import known_layout, mask_scopes
from bidroute.core.padding import Side, lined_up, on_side
from bidroute.routes.losses import main_tensor
from bidroute.routes.masked_calls import Call, intercept, pad, supply_masks

_NOISE = 8  # times the size of the output that it replaces
# Both passes run the same operators on the same shapes, so this holds in any precision.
_UNCHANGED = 1e-5


class Masked(NamedTuple):
    """Layers that may skip the padding of one mask."""

    scope: nn.Module
    argument: str
    layers: list[str]  # within the scope
    batch_first: bool | None = None
    side: Side = "both"


def skippable(
    model: nn.Module, layers: list[str], run: Callable[[], Any], argument: str
) -> list[Masked]:
    """Which of these `layers` may skip which padding. `run` makes a pass on one batch."""
    scopes = mask_scopes(model, layers, argument, guess=argument == "attention_mask")
    with ExitStack() as undo:
        supply_masks(model, undo)
        candidates = [
            list(_layouts(Masked(model.get_submodule(path), own, names), run))
            for (path, own), names in scopes.items()
        ]
        padded = [layouts[0] for layouts in candidates if layouts]
        found = []
        for layouts in candidates:
            sides = [(each, _unread_side(each, padded, run)) for each in layouts]
            passed = [each._replace(side=side) for each, side in sides if side]
            if len(passed) == 2:  # One flattened sample looks the same in either layout.
                passed = [each._replace(batch_first=None) for each in passed]
            found += passed[:1] if all(each == passed[0] for each in passed) else []
    return found


def _layouts(masked: Masked, run: Callable[[], Any]) -> Iterator[Masked]:
    """For each layout, the layers whose items would be the mask's tokens in it."""
    if isinstance(masked.scope, nn.TransformerEncoderLayer):
        yield masked._replace(batch_first=known_layout(masked.scope, masked.argument))
        return
    calls: list[tuple[Tensor, dict[str, set[torch.Size]]]] = []

    def shapes_in(call: Call) -> dict[str, set[torch.Size]]:
        shapes: dict[str, set[torch.Size]] = {}

        def note(name: str, _: nn.Module, args: object, out: Any) -> None:
            shapes.setdefault(name, set()).add(_tokens_of(out).shape[:-1])

        with ExitStack() as hooks:
            for name in masked.layers:
                layer = masked.scope.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
            call.aside()
        return shapes

    def measure(call: Call) -> Any:
        if not calls:
            calls.extend((each.real, shapes_in(each)) for each in (call, call.shortened()))
        return call()

    with Rejection(), ExitStack() as undo:  # A model that rejects our masks runs its padding.
        intercept(masked.scope, masked.argument, measure, undo)
        run()
    for batch_first in (True, False) if len(calls) == 2 else ():
        layers = [
            name
            for name in masked.layers
            if all(
                name in shapes
                and all(lined_up(real, shape, batch_first) is not None for shape in shapes[name])
                for real, shapes in calls
            )
        ]
        if layers:
            yield masked._replace(layers=layers, batch_first=batch_first)


def _unread_side(masked: Masked, padded: list[Masked], run: Callable[[], Any]) -> Side | None:
    """The side whose padding nothing reads, if there is one."""

    def unread(side: Side) -> bool:
        return _unread(masked._replace(side=side), padded, run)

    left, right = unread("left"), unread("right")
    if left and right:
        return "both" if unread("both") else None  # That covers gaps in the user's batch too.
    return "left" if left else "right" if right else None


def _unread(masked: Masked, padded: list[Masked], run: Callable[[], Any]) -> bool:
    """Whether noise in the layers' padding stays there, with all of `padded` padded on one side."""
    outputs: list[Any] = []  # of the scope, in this pass
    masks: list[Tensor] = []
    noisy: list[Tensor] = []  # the masks under which there was noise

    def repad(scope: nn.Module, call: Call) -> Any:
        pad(call, masked.side, undo)
        if scope is not masked.scope:
            return call()
        masks.append(on_side(call.real, masked.side))
        outputs.append(call())
        return outputs[-1]

    def drown(_: nn.Module, args: object, returned: Any) -> Any:
        out = _tokens_of(returned)
        real = lined_up(masks[-1], out.shape[:-1], masked.batch_first) if masks else None
        if real is None or real.all():
            return returned
        noisy.append(masks[-1])
        noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        noise = noise.to(out) * _NOISE * (1 + out.abs().mean())
        out = out.where(real[..., None].to(out.device), noise)
        return (out, *returned[1:]) if isinstance(returned, tuple) else out

    def results() -> list[Tensor]:
        outputs.clear()
        output = run()
        # Scalars are losses, whose labels know nothing of our padding, and 4-D is attention.
        leaves = (t for t in tree_leaves([outputs, output]) if isinstance(t, Tensor))
        return [
            main_tensor(output),
            *(t for t in leaves if t.is_floating_point() and 0 < t.ndim < 4),
        ]

    with Rejection(), ExitStack() as undo:  # as in `_layouts`
        for each in padded:
            intercept(each.scope, each.argument, partial(repad, each.scope), undo)
        run()  # This leaves the batch padded, for code that reads it before the scope does.
        quiet = results()
        for name in masked.layers:
            undo.enter_context(masked.scope.get_submodule(name).register_forward_hook(drown))
        pairs = zip(quiet, results(), strict=True)
        return bool(noisy) and all(_same_where_real(*pair, noisy) for pair in pairs)
    return False


def _tokens_of(returned: Tensor | tuple[Tensor, ...]) -> Tensor:
    """A block may return more than its tokens."""
    return returned[0] if isinstance(returned, tuple) else returned


def _same_where_real(quiet: Tensor, loud: Tensor, masks: list[Tensor]) -> bool:
    """Whether an output is unchanged, but for padding if it has an entry for each token."""
    views = [view for real in masks for view in (real, real.T, real.flatten())]
    parts = [view.to(quiet.device) for view in views if quiet.shape[: view.ndim] == view.shape]
    errors = [error(loud, quiet), *(error(loud[part], quiet[part]) for part in parts)]
    return min(errors) <= _UNCHANGED
