"""Teaches token bidders how much the model's output depends on each token, with no labels.

A token's sensitivity at a block is the norm of its gradient, for a random direction of the output.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute._utils.progress import progress
from bidroute._utils.tensors import without_autocast
from bidroute.routes.fit import Gradients, Group, gradients_of, train
from bidroute.routes.losses import random_direction
from bidroute.routes.task import Task
from bidroute.routes.tokens.bidder import TokenBidder
from bidroute.routes.tokens.layer import TokenAuction

# The bidders learn from this many tokens at each block. Many samples teach more than many tokens of
# each, so only a share of a long sample's are kept, which bounds the memory too.
_TOKENS = 80_000
_KEPT, _FEWEST_KEPT = 0.35, 16
_STEP_TOKENS = 800
_LR = 3e-3


class _Sample(NamedTuple):
    """Some real tokens of one sample at one block. The first never bids, so is not among them."""

    tokens: Tensor  # normalised, in bfloat16
    context: Tensor
    log_sensitivities: Tensor  # less their mean
    length: int
    level: float  # their mean, over that of all blocks
    spread: float  # the mean squared distance from the mean token
    mean: Tensor  # that token
    log_distances: Tensor  # from the sample's end, less their mean


def fit_sensitivities(
    task: Task, layers: list[TokenAuction], batches: Iterable[Any], steps: int
) -> float:
    """Fit the bidders of a frozen model that is at price 0. Returns the tokens of a mean batch."""
    seen: dict[TokenAuction, list[_Sample]] = {layer: [] for layer in layers}
    tokens = read = 0
    for batch in batches:
        for layer, sample in _observe(task, layers, batch):
            seen[layer].append(sample)
        tokens, read = max(sum(s.length for s in each) for each in seen.values()), read + 1
        if tokens >= _TOKENS:
            break
    if not all(seen.values()):
        raise ValueError("A stack of blocks saw no sample of over one token. Check batches.")

    levels = [math.fsum(s.level for s in each) / len(each) for each in seen.values()]
    spreads = [math.fsum(s.spread for s in each) / len(each) for each in seen.values()]
    # Bids of about 1 keep the price within the range of 16 bits.
    usual = math.fsum(a * a * b for a, b in zip(levels, spreads, strict=True)) / len(layers) or 1
    for layer, level in zip(progress(layers, len(layers), "fitting bids"), levels, strict=True):
        layer.log_level.data.fill_(math.log(level**2 / usual))
        layer.length = round(sum(s.length for s in seen[layer]) / len(seen[layer]))
        with without_autocast(layer.log_level):
            means = torch.stack([s.mean for s in seen[layer]])
            layer.novelty.fit(means, max(s.length for s in seen[layer]))
            samples = seen.pop(layer)
            if layer.spacing.last:
                samples = _without_recency(layer, samples)
            _regress(layer.bidder, samples, steps)
    return tokens / read


def _observe(
    task: Task, layers: list[TokenAuction], batch: Any
) -> Iterator[tuple[TokenAuction, _Sample]]:
    calls: list[tuple[TokenAuction, Tensor, Any]] = []

    def note(layer: TokenAuction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, named = layer.block.parse(args[1:], kwargs)
        if not layer.may_join(named):
            return None
        x = x if x.requires_grad else x.clone().requires_grad_()  # It may be the user's own tensor.
        calls.append((layer, x, named.get(layer.block.convention.mask)))
        return (args[0], x), named

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        direction = random_direction(task.loss, task.model, lambda: task.forward(task.model, batch))
    if not calls:
        return
    if not direction.requires_grad:
        raise ValueError(
            "The model's output doesn't depend on its blocks. Neither it nor forward may detach "
            "them, or switch gradients off."
        )
    grads = torch.autograd.grad(direction, [x for _, x, _ in calls], materialize_grads=True)
    norms = [grad.float().norm(dim=-1, keepdim=True) for grad in grads]
    scale = float(
        torch.stack([norm.sum() / norm.count_nonzero().clamp(min=1) for norm in norms]).mean()
    )
    if not math.isfinite(scale):
        raise ValueError("The model's output or its gradient isn't finite. Check batches.")
    for (layer, given, mask), norm in zip(calls, norms, strict=True):
        x, norm = layer.block.turn(given.detach()).float(), layer.block.turn(norm)[..., 0]
        real = (layer.block.padding(mask, x) or [torch.ones_like(norm, dtype=torch.bool)])[0]
        for tokens, own, kept in zip(x, norm / (scale or 1) + 1e-6, real, strict=True):
            # A last token that is read never bids, and would drown all others.
            end = int(kept.sum()) - layer.spacing.last
            if end > 1:
                yield layer, _sample(tokens[kept], own[kept][1:end], layer.spacing.last)


def _sample(x: Tensor, sensitivities: Tensor, last: bool) -> _Sample:
    with without_autocast(x):
        tokens, context = TokenBidder.features(x[None], x.new_full((1, len(x)), 1 / len(x)), last)
    logs = sensitivities.log()
    kept = torch.randperm(len(logs), device=x.device)[: max(int(_KEPT * len(logs)), _FEWEST_KEPT)]
    rows = tokens[0, 1:][kept].bfloat16(), context[0], (logs - logs.mean())[kept]
    distances = torch.arange(len(logs), 0, -1, device=x.device).log()
    level, spread = float(sensitivities.mean()), float(x.var(0).sum())
    return _Sample(*rows, len(x), level, spread, x.mean(0), (distances - distances.mean())[kept])


def _without_recency(layer: TokenAuction, samples: list[_Sample]) -> list[_Sample]:
    """The end of a prompt matters most, and a bidder can't see where a token stands."""
    logs, distances = (torch.cat([s[field] for s in samples]) for field in (2, -1))  # type: ignore[misc]
    power = float(logs @ distances / distances.square().sum().clamp(min=1e-6))
    layer.spacing = layer.spacing._replace(recency=power)
    return [
        s._replace(log_sensitivities=s.log_sensitivities - power * s.log_distances) for s in samples
    ]


def _regress(bidder: TokenBidder, samples: list[_Sample], steps: int) -> None:
    """Squared error on logs: a few huge tokens would make any other loss diverge."""
    tokens, targets = (torch.cat([s[field] for s in samples]) for field in (0, 2))  # type: ignore[misc]
    contexts = torch.stack([s.context for s in samples])
    owners = torch.repeat_interleave(
        torch.tensor([len(s.tokens) for s in samples], device=tokens.device)
    )

    def gradients(step: int, _: int, parameters: list[Tensor]) -> Gradients:
        rows = torch.randint(len(tokens), (min(_STEP_TOKENS, len(tokens)),), device=tokens.device)
        samples, own = owners[rows].unique(return_inverse=True)
        picked = tokens.index_select(0, rows).float()[:, None]
        predicted = bidder.score(picked, contexts.index_select(0, samples), own)
        return gradients_of(F.mse_loss(predicted[:, 0], targets[rows]), parameters)

    group = Group(list(bidder.parameters()), _LR, weight_decay=0.1)
    train([group], range(steps), steps, gradients, warmup=1, decay=0.5)
    bidder.requires_grad_(False)
