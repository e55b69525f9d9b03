"""Checks that a site computes only what our experts do, at any magnitude and in either mode.

Real data can't show that: a clamp may lie beyond it, and dropout is off. So the up projections'
outputs are swapped for numbers of every size, and we look at what reaches the down projection.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from bidroute._torch import children_of, hooks_of
from bidroute._utils.probes import evaluating
from bidroute._utils.rejections import Rejection, call_theirs
from bidroute._utils.tensors import mismatch, without_autocast
from bidroute.kernels.activations import activation_between
from bidroute.routes.mlp.sites import Site, affine

_LARGEST = 1e15  # Its square still fits in float32.
_ROWS = 64


def probe_sites(
    model: nn.Module, sites: list[Site], run: Callable[[], Any]
) -> tuple[list[Site], dict[str, str]]:
    """Return the sites that we can stand in for, with their dropout, and why not the others."""
    children = (
        child
        for parent in model.modules()
        for child in children_of(parent).values()
        if child is not None
    )
    uses = Counter(p for child in children for p in child.parameters(recurse=False))
    left = {site.down: reason for site in sites if (reason := _unlike_linear(model, site, uses))}
    sites = [site for site in sites if site.down not in left]
    passed = []
    for site, found in _probe_all(model, sites, run).items():
        if isinstance(found, str):
            left[site.down] = found
        else:
            passed.append(found)
    return passed, left


def _unlike_linear(model: nn.Module, site: Site, uses: Counter[nn.Parameter]) -> str | None:
    """What would be lost with only the weights and biases of the site's layers."""
    modules = {name: model.get_submodule(name) for name in (*site.ups, site.down)}
    for name, module in modules.items():
        if parametrize.is_parametrized(module) or not isinstance(module.weight, nn.Parameter):
            return (
                f"{name} is pruned or parametrised, which training would undo; make that permanent "
                "with prune.remove or parametrize.remove_parametrizations"
            )
        if dict(module.named_parameters()).keys() - {"weight", "bias"}:
            return f"{name} has parameters besides its weight and bias; merge them first"
        if any(uses[p] > 1 for p in module.parameters()):
            return f"{name} shares its weights with another layer"
        if hooks_of(module, before=True) or hooks_of(module, before=False):
            return f"{name} has a hook, which would no longer run; remove it first"
        if type(module).forward is not nn.Linear.forward and not _is_affine(module):
            return f"{name} computes more than a linear layer"
    return None


@torch.no_grad()
def _is_affine(module: nn.Module) -> bool:
    weight, bias = affine(module)
    x = _of_every_size(4, weight.shape[1], torch.finfo(weight.dtype).max ** 0.3).to(weight)
    with ExitStack() as undo, without_autocast(x):
        undo.callback(module.train, module.training)
        for buffer in module.buffers():
            undo.callback(buffer.copy_, buffer.clone())
        outputs = [module.train(training)(x) for training in (False, True)]
        return all(mismatch(out, F.linear(x, weight, bias)) < 1 for out in outputs)


def _probe_all(
    model: nn.Module, sites: list[Site], run: Callable[[], Any]
) -> dict[Site, Site | str]:
    """Each site as it shows itself in eval mode and then in train mode, or what is wrong."""
    found: dict[Site, Site | str] = {site: site for site in sites}
    # The probes give each module the mode that they found, so they must all end in eval mode.
    with evaluating(model.modules()), Rejection() as rejection:
        for training in False, True:
            with ExitStack() as undo:
                dropout = undo.enter_context(_MeanDropout())
                probes = {
                    site: _Probe(model, each, training, dropout, undo)
                    for site, each in found.items()
                    if isinstance(each, Site)
                }
                run()
            found |= {site: probe.found for site, probe in probes.items()}
    if not rejection:
        return found
    if len(sites) == 1:
        return {sites[0]: f"the model fails when its hidden units are probed ({rejection.error})"}
    return {site: _probe_all(model, [site], run)[site] for site in sites}


class _MeanDropout(TorchFunctionMode):
    """Makes dropout scale all units and drop none. `kept` is the share that it would have kept."""

    kept = 1.0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.dropout and kwargs and kwargs["training"] and kwargs["p"] < 1:
            self.kept *= 1 - kwargs["p"]
            return (
                args[0].div_(1 - kwargs["p"]) if kwargs["inplace"] else args[0] / (1 - kwargs["p"])
            )
        return call_theirs(func, *args, **(kwargs or {}))


class _Probe:
    """Sends made-up numbers through a site until `undo` is closed, and keeps what it `found`."""

    def __init__(
        self, model: nn.Module, site: Site, training: bool, dropout: _MeanDropout, undo: ExitStack
    ) -> None:
        self.site, self.training, self.dropout = site, training, dropout
        self.found: Site | str = site
        self.sent: dict[str, tuple[Tensor, Tensor]] = {}  # each up's input, and our numbers
        self.between = undo.enter_context(ExitStack())  # open from an up until the down
        path = site.down  # to the innermost module that holds the whole site
        while path and not all(up.startswith(f"{path}.") for up in site.ups):
            path = path.rpartition(".")[0]
        self.block = model.get_submodule(path)
        ups, down = [model.get_submodule(up) for up in site.ups], model.get_submodule(site.down)
        for name, up in zip(site.ups, ups, strict=True):
            undo.enter_context(up.register_forward_hook(partial(self._send, name)))
        undo.enter_context(down.register_forward_pre_hook(self._receive))
        for module in set(self.block.modules()) - {*ups, down}:
            if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
                undo.enter_context(module.register_forward_pre_hook(self._note_state))

    def _send(self, name: str, _: nn.Module, args: tuple[Tensor], out: Tensor) -> Tensor:
        # Only the code in between sees train mode, so no batch norm learns and no layer is dropped.
        for module in self.block.modules() if self.training else ():
            self.between.callback(setattr, module, "training", module.training)
            module.training = True
        # In float32, which tells GELU from its approximation in a 16-bit model too.
        rows = _of_every_size(_ROWS, out.shape[-1], _LARGEST, seed=len(self.sent)).to(out.device)
        rows = rows[torch.arange(out.shape[:-1].numel(), device=out.device) % _ROWS]
        self.sent[name] = args[0], rows[:_ROWS].clone()
        return rows.view(out.shape)

    def _note_state(self, module: nn.Module, _: object) -> None:
        if self.sent:
            self.found = f"a {type(module).__name__} with state of its own lies within it"

    def _receive(self, down: nn.Module, args: tuple[Tensor]) -> Tensor:
        if isinstance(self.found, Site):  # A layer may run several times.
            self.found = self._identify(args[0].reshape(-1, args[0].shape[-1])[:_ROWS])
        self.between.close()
        self.sent, self.dropout.kept = {}, 1.0
        return torch.zeros_like(args[0], dtype=affine(down)[0].dtype)

    def _identify(self, hidden: Tensor) -> Site | str:
        site, kept = self.site, self.dropout.kept
        inputs = [x for x, _ in self.sent.values()]
        if len(inputs) != len(site.ups) or not inputs[0].is_set_to(inputs[-1]):
            return "its down projection doesn't always follow its up projections of one input"
        for ups in site.ups, site.ups[::-1]:  # On small numbers, gate and value can look alike.
            pre = torch.cat([self.sent[name][1] for name in ups], -1)
            activation = activation_between(pre, hidden * kept)
            if activation and (not self.training or site[:3] == (ups, site.down, activation)):
                return Site(ups, site.down, activation, round(1 - kept, 9))
        if self.training:
            return "in train mode, more than its activation and dropout lies within it"
        return "its activation is none of ours at some magnitudes, as with a clamp"


def _of_every_size(rows: int, columns: int, largest: float, seed: int = 0) -> Tensor:
    """Half from -8 to 8, where activations differ, and half spread in log up to ±`largest`."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(3, rows, columns, generator=generator, device="cpu", dtype=torch.float32)
    small = 16 * draws[0] - 8
    return small.where(draws[1] < 0.5, small.sign() * largest ** draws[2])
