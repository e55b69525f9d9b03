"""Finds feed-forward layers by watching what a model's linear layers compute."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bidroute.kernels.activations import activation_between
from bidroute.moe.mixture import MixtureOfExperts

_ROWS = 256


class Site(NamedTuple):
    """Where a model computes `down(activation(ups(x)))`, by its modules' names."""

    ups: tuple[str, ...]  # one linear layer, or the gate and the value
    down: str
    activation: str
    dropout: float = 0.0  # on the hidden units


class _Call(NamedTuple):
    name: str
    x: Tensor
    y: Tensor


def matrix(module: nn.Module) -> Tensor | None:
    """The [out, in] weight of a linear layer. All but `nn.Linear` hold [in, out], as GPT-2's."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not weight.is_floating_point():
        return None
    if isinstance(module, nn.Linear):
        return weight
    return None if isinstance(module, nn.Embedding) or any(module.children()) else weight.T


def affine(module: nn.Module) -> tuple[Tensor, Tensor]:
    """The [out, in] weight of a site's layer, and its bias or else zeros."""
    weight, bias = matrix(module), getattr(module, "bias", None)
    assert weight is not None  # Discovery found it.
    if isinstance(bias, Tensor):
        return weight, bias
    return weight, weight.new_zeros(len(weight))


def discover(model: nn.Module, run: Callable[[], object]) -> tuple[list[Site], dict[str, str]]:
    """Return the sites that `run` goes through, in order, and why others only look like one."""
    recent: deque[_Call] = deque(maxlen=2)
    sites: dict[str, Site] = {}
    alike: dict[str, str] = {}

    def watch(
        name: str, size: torch.Size, _: nn.Module, args: tuple[Tensor, ...], y: object
    ) -> None:
        if len(args) != 1 or not isinstance(y, Tensor) or y.shape[-1:] + args[0].shape[-1:] != size:
            return
        # Copies, since activations may work in place.
        x, y = (t.reshape(-1, t.shape[-1])[:_ROWS].clone() for t in (args[0], y))
        if site := _match(list(recent), name, x):
            sites.setdefault(name, site)
        elif recent and _widens_and_narrows(recent[-1], x, y):
            alike[name] = (
                f"what lies between {recent[-1].name} and it is none of our activations, or more "
                "than one, such as a norm"
            )
        recent.append(_Call(name, x, y))

    mixtures = [module for module in model.modules() if isinstance(module, MixtureOfExperts)]
    routed = {m for each in mixtures for m in (*each.modules(), *each.meter.inner.sources)}
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if module not in routed and (weight := matrix(module)) is not None:
                stack.enter_context(
                    module.register_forward_hook(partial(watch, name, weight.shape))
                )
        run()
    return list(sites.values()), {name: why for name, why in alike.items() if name not in sites}


def _widens_and_narrows(up: _Call, hidden: Tensor, y: Tensor) -> bool:
    dim, units = y.shape[1], hidden.shape[1]
    return up.x.shape[1] == dim < units and up.y.shape[1] in (units, 2 * units)


def _match(recent: list[_Call], down: str, hidden: Tensor) -> Site | None:
    for ups in _candidates(recent):
        if activation := activation_between(torch.cat([up.y for up in ups], -1), hidden):
            return Site(tuple(up.name for up in ups), down, activation)
    return None


def _candidates(recent: list[_Call]) -> Iterator[list[_Call]]:
    if recent:
        yield recent[-1:]
    if len(recent) == 2 and torch.equal(recent[0].x, recent[1].x):
        yield from (recent, recent[::-1])
