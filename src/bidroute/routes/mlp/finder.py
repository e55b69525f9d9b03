"""Finds the MLPs that can be routed, and checks each new layer on real data."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.progress import say
from bidroute._utils.rejections import Rejection, call_theirs
from bidroute._utils.tensors import linear_dtype, mismatch
from bidroute._utils.wrappers import by_name, wrap_forward
from bidroute.core.masks import bind
from bidroute.core.padding import lined_up, real_tokens
from bidroute.routes.losses import main_tensor
from bidroute.routes.mlp.layer import NAME
from bidroute.routes.mlp.probes import probe_sites
from bidroute.routes.mlp.sites import Site, affine, discover, matrix
from bidroute.routes.mlp.split import Activations
from bidroute.routes.padding import Masked, skippable
from bidroute.routes.route import NothingToConvert, unfuse
from bidroute.routes.task import WHOLE_MODEL, Task, is_within


def find_layers[L](
    task: Task,
    sample: list[Any],
    build: Callable[[Task, Site, Activations], L],
    put: Callable[[L, nn.Module, str, ExitStack], None],
) -> dict[str, tuple[L, Masked | None]]:
    """By its down projection's name, each layer that keeps the output, and the padding to skip.

    `build` makes a layer, and `put` installs it at that name. The model ends as it was.
    """
    model, first = task.model, partial(task.run, sample[0])
    with ExitStack() as undo:
        unfuse(model, undo)
        sites, alike = discover(model, first)
        sites, left = _choose(model, sites, task.names)
        sites, unlike = probe_sites(model, sites, first)
        left |= unlike
        masks = _masks(task, sites, first)
        seen, outputs = _observe(task, sites, masks, sample)
        layers = {site: build(task, site, seen.pop(site)) for site in sites}
        dtype = _coarsest(model, affine(model.get_submodule(sites[0].down))[0]) if sites else None

        def difference(batch: Any, expected: Tensor) -> str | None:
            with Rejection() as rejection:
                actual = main_tensor(task.run(batch))
            if rejection:
                return f"the model fails ({rejection.error})"
            changed = mismatch(actual, expected, dtype) > WHOLE_MODEL
            return "the output changes" if changed else None

        def attempt(group: list[Site]) -> list[Site]:
            """Install the whole group, or else as much of each half as passes."""
            with ExitStack() as trial:
                for site in group:
                    put(layers[site], model, site.down, trial)
                problem = difference(sample[0], outputs[0])
                if problem is None:
                    undo.enter_context(trial.pop_all())
                    return group
            if len(group) > 1:
                return attempt(group[: len(group) // 2]) + attempt(group[len(group) // 2 :])
            left[group[0].down] = f"with it replaced, {problem}"
            return []

        done = attempt(sites) if sites else []
        left |= {} if done else alike  # Attention can look alike too, so they are not always said.
        reasons = "".join(f"\n  left {name}: {reason}" for name, reason in left.items())
        if not done:
            raise NothingToConvert(
                "Found no feed-forward layer to convert: a linear layer, an activation that "
                f"FeedForwardExperts has, and another linear layer.{reasons}"
            )
        for batch, expected in zip(sample[1:], outputs[1:], strict=True):
            if problem := difference(batch, expected):
                raise ValueError(
                    f"With its feed-forward layers replaced, {problem} on some batches but not on "
                    "the first. Name the layers that are plain MLPs on every batch in layers=."
                )
        counts = [len(model.get_submodule(f"{s.down}.{NAME}").usual_costs) for s in done]  # type: ignore[arg-type]
    described = (_describe(s, n, masks.get(s.down)) for s, n in zip(done, counts, strict=True))
    say(f"Converting {len(done)} feed-forward layers:{''.join(described)}{reasons}")
    return {site.down: (layers[site], masks.get(site.down)) for site in done}


def skip_padding(masked: Masked | None, undo: ExitStack) -> None:
    """Bind the mask of one installed layer."""
    if masked is not None:
        scope, argument, (down,), batch_first, side = masked
        bind(scope, argument, [f"{down}.{NAME}"], undo, batch_first, side)


def _masks(task: Task, sites: list[Site], run: Callable[[], Any]) -> dict[str, Masked]:
    downs = {task.model.get_submodule(site.down): site.down for site in sites}
    found = [] if task.mask is None else skippable(task.model, [*downs.values()], run, task.mask)
    return {
        downs[masked.scope.get_submodule(name)]: masked._replace(layers=[name])
        for masked in found
        for name in masked.layers
    }


def _coarsest(model: nn.Module, weight: Tensor) -> torch.dtype:
    """The dtype whose rounding a pass shows. cuDNN's TF32, on by default, has float16's digits."""
    dtype = linear_dtype(weight)
    convolves = any(isinstance(module, nn.Conv1d | nn.Conv2d) for module in model.modules())
    tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    reduced = tf32 and convolves and weight.is_cuda
    return torch.float16 if reduced and dtype == torch.float32 else dtype


def _describe(site: Site, count: int, masked: Masked | None) -> str:
    parts = [site.activation, f"{count} experts"]
    if site.dropout:
        parts.append(f"dropout {site.dropout}")
    if masked is not None:
        parts.append("skips padding" + ("" if masked.side == "both" else f" on the {masked.side}"))
    return f"\n  {site.down} ({', '.join(parts)})"


def _choose(
    model: nn.Module, sites: list[Site], names: Sequence[str] | None
) -> tuple[list[Site], dict[str, str]]:
    """Return the sites to convert, and the reasons to leave others."""
    if names is not None:
        named: set[Site] = set()
        for name in [names] if isinstance(names, str) else names:
            within = {s for s in sites for m in (*s.ups, s.down) if is_within(m, name)}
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
    task: Task, sites: list[Site], masks: dict[str, Masked], sample: list[Any]
) -> tuple[dict[Site, Activations], list[Tensor]]:
    """A sample of each site's hidden units without padding, and the stock output for each batch."""
    seen = {site: Activations(len(sample)) for site in sites}
    real: dict[nn.Module, Tensor | None] = {}  # in each scope's latest call

    def note_mask(masked: Masked, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(masked.scope, args, kwargs)
        real[masked.scope] = real_tokens(arguments, masked.argument)
        return call_theirs(forward, *args, **kwargs)

    def note_units(site: Site, _: nn.Module, args: tuple[Tensor]) -> None:
        masked, rows = masks.get(site.down), None
        if masked and (tokens := real.get(masked.scope)) is not None:
            rows = lined_up(tokens, args[0].shape[:-1], masked.batch_first)
        seen[site].add(args[0], rows)

    with ExitStack() as undo:
        for masked in {each.scope: each for each in masks.values()}.values():
            wrap_forward(masked.scope, partial(note_mask, masked), undo)
        for site in sites:
            down = task.model.get_submodule(site.down)
            undo.enter_context(down.register_forward_pre_hook(partial(note_units, site)))
        return seen, [main_tensor(task.run(batch)) for batch in sample if sites]
