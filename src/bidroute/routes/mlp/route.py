"""Replaces the feed-forward layers that can be replaced, and checks each on real data."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.progress import say
from bidroute._utils.rejections import Rejection
from bidroute._utils.tensors import linear_dtype, mismatch
from bidroute.core.masks import bind
from bidroute.routes.losses import main_tensor
from bidroute.routes.mlp.probes import vet
from bidroute.routes.mlp.sites import Site, discover, matrix
from bidroute.routes.mlp.split import Activations, Split, split
from bidroute.routes.mlp.stacked import ConvertedLayer, install
from bidroute.routes.padding import Masked, skippable

# Rounding grows with depth, so a whole model may differ by more than one layer.
WHOLE_MODEL = 5
NUM_EXPERTS = 24


class NothingToConvert(ValueError):
    """No layer that a route can take is where it was asked for."""

    @property
    def brief(self) -> str:
        """The first clause of the message, and the reasons that it lists."""
        first, *listed = str(self).split("\n")
        return "\n".join([first[0].lower() + first[1:].split(":")[0], *listed[:3]])


def replace_layers(
    model: nn.Module,
    run: Callable[[Any], Any],
    sample: list[Any],
    names: Sequence[str] | None,
    num_experts: int,
    compute: float,
    mask: str | None,
    undo: ExitStack,
    build: Callable[[nn.Module, Site, Activations, int, float], Split] = split,
) -> list[Split]:
    """Install every replacement that leaves the output as it is, and report on the rest."""
    sites, left = _choose(model, discover(model, lambda: run(sample[0])), names)
    sites, unlike = vet(model, sites, lambda: run(sample[0]))
    left |= unlike
    downs = [site.down for site in sites]
    masks = [] if mask is None else skippable(model, downs, lambda: run(sample[0]), mask)
    seen, outputs = _observe(model, sites, run, sample)
    splits = {site: build(model, site, seen.pop(site), num_experts, compute) for site in sites}
    layers = {site: each.layer for site, each in splits.items()}

    def difference(batch: Any, expected: Tensor) -> str | None:
        with Rejection() as rejection:
            actual = main_tensor(run(batch))
        if rejection:
            return f"the model fails ({rejection.error})"
        dtype = _coarsest(model, layers[sites[0]].bias)
        changed = mismatch(actual, expected, dtype) > WHOLE_MODEL
        return "the output changes" if changed else None

    def attempt(group: list[Site]) -> list[Site]:
        """Install the whole group, or else as much of each half as passes."""
        with ExitStack() as trial:
            for site in group:
                install(model, site, layers[site], trial)
            problem = difference(sample[0], outputs[0])
            if problem is None:
                undo.enter_context(trial.pop_all())
                return group
        if len(group) > 1:
            return attempt(group[: len(group) // 2]) + attempt(group[len(group) // 2 :])
        left[group[0].down] = f"with it replaced, {problem}"
        return []

    done = attempt(sites) if sites else []
    reasons = "".join(f"\n  left {name}: {reason}" for name, reason in left.items())
    if not done:
        raise NothingToConvert(
            "Found no feed-forward layer to convert: a linear layer, an activation that "
            f"FeedForwardExperts has, and another linear layer.{reasons}"
        )
    for batch, expected in zip(sample[1:], outputs[1:], strict=True):
        if problem := difference(batch, expected):
            raise ValueError(
                f"With its feed-forward layers replaced, {problem} on some batches but not on the "
                "first. Name the layers that are plain MLPs on every batch in layers=."
            )
    for masked in masks:
        _bind(masked, undo)
    listed = "".join(f"\n  {site.down} ({_describe(site, layers[site])})" for site in done)
    say(f"Converting {len(done)} feed-forward layers:{listed}{reasons}")
    return [splits[site] for site in done]


def _coarsest(model: nn.Module, weight: Tensor) -> torch.dtype:
    """The dtype whose rounding a pass shows. cuDNN's TF32, on by default, has float16's digits."""
    dtype = linear_dtype(weight)
    convolves = any(isinstance(module, nn.Conv1d | nn.Conv2d) for module in model.modules())
    tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    reduced = tf32 and convolves and weight.is_cuda
    return torch.float16 if reduced and dtype == torch.float32 else dtype


def _bind(masked: Masked, undo: ExitStack) -> None:
    scope, argument, downs, batch_first, side = masked
    converted = [name for name in downs if isinstance(scope.get_submodule(name), ConvertedLayer)]
    if converted:
        bind(scope, argument, [f"{name}.mixture" for name in converted], undo, batch_first, side)


def _describe(site: Site, layer: ConvertedLayer) -> str:
    parts = [site.activation, f"{layer.mixture.num_experts} experts"]
    if site.dropout:
        parts.append(f"dropout {site.dropout}")
    if (mask := layer.mixture.context.bound_mask) is not None:
        parts.append("skips padding" + ("" if mask.side == "both" else f" on the {mask.side}"))
    return ", ".join(parts)


def _choose(
    model: nn.Module, sites: list[Site], names: Sequence[str] | None
) -> tuple[list[Site], dict[str, str]]:
    """Return the sites to convert, and the reasons to leave others."""
    if names is not None:
        named: set[Site] = set()
        for name in [names] if isinstance(names, str) else names:
            within = {
                s for s in sites for m in (*s.ups, s.down) if fnmatchcase(f"{m}.", f"{name}.*")
            }
            if not within:
                raise NothingToConvert(
                    f"layers names {name!r}, and no feed-forward layer that ran is in it. They end "
                    f"in: {', '.join(site.down for site in sites) or 'none'}"
                )
            named |= within
        sites = [site for site in sites if site in named]

    # A layer that changes the width is usually a small head, unless the model has no others.
    keeps_width = [site for site in sites if _keeps_width(model, site)]
    chosen: list[Site] = []
    left = {}
    taken: set[str] = set()
    for site in sites:
        if names is None and keeps_width and site not in keeps_width:
            left[site.down] = "its output has another width than its input; name it in layers="
        elif taken & {*site.ups, site.down}:
            left[site.down] = "it shares a linear layer with the one before"
        else:
            chosen.append(site)
            taken |= {*site.ups, site.down}
    return chosen, left


def _keeps_width(model: nn.Module, site: Site) -> bool:
    up, down = (matrix(model.get_submodule(name)) for name in (site.ups[0], site.down))
    return up is not None and down is not None and up.shape[1] == down.shape[0]


def _observe(
    model: nn.Module, sites: list[Site], run: Callable[[Any], Any], sample: list[Any]
) -> tuple[dict[Site, Activations], list[Tensor]]:
    """Return a sample of each site's hidden units, and the original's output for each batch."""
    seen, outputs = {site: Activations(len(sample)) for site in sites}, []
    for batch in sample if sites else ():
        with ExitStack() as hooks:
            for site, each in seen.items():
                down = model.get_submodule(site.down)
                hooks.enter_context(down.register_forward_pre_hook(partial(each.add, batch)))
            outputs.append(main_tensor(run(batch)))
    return seen, outputs
