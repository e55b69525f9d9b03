"""`convert`: find, split, check, fit."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from bidroute import checks
from bidroute.batches import Forward, call, endless, real_positions
from bidroute.conversion.discovery import Site, discover, matrix, mismatch
from bidroute.conversion.guard import guard_config
from bidroute.conversion.splitting import Moments, split
from bidroute.conversion.surgery import ConvertedLayer, install, unfuse
from bidroute.conversion.tuning import tune
from bidroute.distillation import DISTANCES, main_tensor
from bidroute.fitting import fit_bids
from bidroute.masks import attach_mask
from bidroute.precision import linear_dtype
from bidroute.probing import evaluating
from bidroute.progress import say

_STATISTICS_BATCHES = 8
# Rounding grows with depth, so a whole model may differ by more than one layer.
_WHOLE_MODEL = 5


def convert(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    target_compute: float,
    steps: int = 200,
    tune_steps: int = 0,
    tune_lr: float = 1e-4,
    layers: Sequence[str] | None = None,
    num_experts: int = 24,
    loss: str = "auto",
    forward: Forward = call,
    mask: str | None = "attention_mask",
) -> nn.Module:
    """Turn the feed-forward layers of a trained `model` into bidding experts. Returns `model`.

    It works in place and needs no labels. The result is calibrated, with its dial at
    `target_compute`. After an error or Ctrl-C the model is as it was.

    Args:
        model: Any module whose MLPs are made of linear layers.
        batches: A few thousand samples, in tensors, tuples of positional arguments or dicts of
            keyword arguments. They are repeated as needed, so an iterator's are held in memory.
        target_compute: The budget to fit for.
        steps: How many batches to fit the bids on.
        tune_steps: How many to then tune the experts on, which helps at low budgets. With none,
            compute 1 gives the original's outputs.
        tune_lr: The peak learning rate of that tuning.
        layers: Names or `*` patterns of the modules to convert within. By default, all.
        num_experts: About how many experts to cut each layer into.
        loss: `"kl"`, `"mse"` or `"auto"`, as in `fit_bids`.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        mask: The argument of `model.forward`, if it has it, that is 1 for real tokens.

    Example:
        >>> from bidroute import set_compute
        >>> model = nn.Sequential(nn.Linear(16, 192), nn.GELU(), nn.Linear(192, 16))
        >>> x = torch.randn(100, 16)
        >>> before = model(x)
        >>> model = convert(model, [torch.randn(512, 16)], target_compute=0.5, steps=10)
        >>> set_compute(model, 1.0)
        >>> torch.allclose(model(x), before, atol=1e-5)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    target = checks.number("target_compute", target_compute, 0, 1)
    checks.whole("steps", steps, 2)
    checks.whole("tune_steps", tune_steps, 0)
    checks.whole("num_experts", num_experts)
    checks.number("tune_lr", tune_lr)
    checks.choice("loss", loss, DISTANCES)
    stream = endless(batches)
    sample = list(islice(stream, _STATISTICS_BATCHES))
    modes = {module: module.training for module in model.modules()}

    with ExitStack() as undo:
        unfuse(model, undo)
        teacher = _twin(model) if tune_steps else model
        with torch.no_grad(), evaluating(model.modules()):
            converted = _split_layers(model, sample, forward, layers, num_experts, mask, undo)
        for parent, training in modes.items():
            for child in set(parent.children()) - modes.keys():
                child.train(training)
        if tune_steps and any(layer.bias.element_size() < 4 for layer in converted):
            raise ValueError(
                "Tuning's small updates would vanish in 16-bit weights. Convert model.float(), "
                "under torch.autocast if you like, and cast it back afterwards."
            )
        shared: dict[str, Any] = {"target_compute": target, "loss": loss, "forward": forward}
        fit_bids(model, stream, steps=steps, **shared)
        if tune_steps:
            tune(model, teacher, converted, stream, steps=tune_steps, lr=tune_lr, **shared)
        undo.pop_all()
    guard_config(model)
    return model


def _split_layers(
    model: nn.Module,
    sample: list[Any],
    forward: Forward,
    names: Sequence[str] | None,
    num_experts: int,
    mask: str | None,
    undo: ExitStack,
) -> list[ConvertedLayer]:
    """Install every replacement that leaves the output as it is, and report on the rest."""
    batch = sample[0]
    expected = main_tensor(forward(model, batch))
    sites, left = _choose(model, discover(model, lambda: forward(model, batch)), names)
    moments = _moments(model, sites, sample, forward)
    layers = {site: split(model, site, moments[site], num_experts) for site in sites}

    def difference(part: Callable[[Tensor], Tensor]) -> str | None:
        try:
            actual = main_tensor(forward(model, batch))
        except (RuntimeError, AttributeError, ValueError, TypeError, IndexError) as error:
            return f"the model fails ({error})"
        dtype = linear_dtype(layers[sites[0]].bias)
        changed = mismatch(part(actual), part(expected), dtype) > _WHOLE_MODEL
        return "the output changes" if changed else None

    def attempt(group: list[Site]) -> list[Site]:
        """Install the whole group, or else as much of each half as passes."""
        with ExitStack() as trial:
            for site in group:
                install(model, site, layers[site], trial)
            problem = difference(lambda output: output)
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
        raise ValueError(
            "Found no feed-forward layer to convert: a linear layer, an activation that "
            f"FeedForwardExperts has, and a linear layer back to the same width.{reasons}"
        )
    if mask is not None and _takes(model, mask, batch):
        attach_mask(model, mask, undo)
        if problem := difference(lambda output: real_positions(output, batch, mask)):
            raise ValueError(
                f"With no expert run where {mask} is 0, {problem}. If it is no padding mask, or "
                "the model reads its padding, pass mask=None."
            )
    listed = "".join(
        f"\n  {site.down} ({site.activation}, {layers[site].mixture.num_experts} experts)"
        for site in done
    )
    say(f"Converting {len(done)} feed-forward layers:{listed}{reasons}")
    return [layers[site] for site in done]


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
                raise ValueError(
                    f"layers names {name!r}, and no feed-forward layer that ran is in it. They end "
                    f"in: {', '.join(site.down for site in sites) or 'none'}"
                )
            named |= within
        sites = [site for site in sites if site in named]

    chosen: list[Site] = []
    left = {}
    taken: set[str] = set()
    for site in sites:
        up, down = (matrix(model.get_submodule(name)) for name in (site.ups[0], site.down))
        if up is None or down is None or up.shape[1] != down.shape[0]:
            left[site.down] = "its output has another width than its input"
        elif taken & {*site.ups, site.down}:
            left[site.down] = "it shares a linear layer with the one before"
        else:
            chosen.append(site)
            taken |= {*site.ups, site.down}
    return chosen, left


def _moments(
    model: nn.Module, sites: list[Site], sample: list[Any], forward: Forward
) -> dict[Site, Moments]:
    moments = {site: Moments() for site in sites}
    for batch in sample if sites else ():
        with ExitStack() as hooks:
            for site, each in moments.items():
                hook = lambda _, args, each=each, batch=batch: each.add(args[0], batch)  # noqa: E731
                hooks.enter_context(model.get_submodule(site.down).register_forward_pre_hook(hook))
            forward(model, batch)
    return moments


def _takes(model: nn.Module, argument: str, batch: Any) -> bool:
    passed = isinstance(batch, Mapping) and argument in batch
    return argument in inspect.signature(model.forward).parameters or passed


def _twin(model: nn.Module) -> nn.Module:
    """A copy in eval mode that shares the model's tensors."""
    return copy.deepcopy(
        model, {id(t): t for t in chain(model.parameters(), model.buffers())}
    ).eval()
