"""The token route: puts an auction before each block of the stacks that qualify, and fits them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from bidroute._utils.probes import copy_sharing
from bidroute._utils.progress import progress, say
from bidroute._utils.tensors import linear_dtype, mismatch
from bidroute.core.auction import MAX_PRICE
from bidroute.core.layer import RoutedLayer
from bidroute.core.masks import real_positions
from bidroute.core.padding import Side
from bidroute.pricing.calibration import CALIBRATION_BATCHES, find_price
from bidroute.pricing.demand import demand_at
from bidroute.pricing.market import Market
from bidroute.routes.fit import distil
from bidroute.routes.losses import main_tensor
from bidroute.routes.mlp.route import WHOLE_MODEL, NothingToConvert
from bidroute.routes.padding import skippable
from bidroute.routes.route import Task
from bidroute.routes.tokens.discovery import Stack, find_stacks
from bidroute.routes.tokens.layer import TokenAuction
from bidroute.routes.tokens.sensitivities import fit_sensitivities

# Four numbers a block need no more tokens than this to learn from, and a dial no more than this.
_FITTING_TOKENS = 100_000
_CALIBRATION_TOKENS = 12_000
_POWERS_LR = 0.03


def add_auctions(
    task: Task, names: Sequence[str] | None, mask: str | None, undo: ExitStack
) -> dict[str, list[TokenAuction]]:
    """Attach auctions to every stack for which that leaves the output as it is, by stack."""
    model, batch = task.model, task.batches.sample(1)[0]
    stacks, left = find_stacks(model, lambda: task.run(batch), names)
    expected, added = main_tensor(task.run(batch)), {}
    for stack in stacks:
        with ExitStack() as trial:
            convention = stack.convention._replace(unread=_unread_padding(task, stack, batch, mask))
            depth = len(stack.blocks)
            layers = [
                TokenAuction(block, convention, stack.dim, index, depth, stack.length)
                for index, block in enumerate(stack.blocks)
            ]
            for layer in layers:
                layer.link(layers[0])
                layer.attach(trial)
            with real_positions(model) as real:
                actual = main_tensor(task.run(batch))
            dtype = linear_dtype(next(stack.blocks[0].parameters(), actual))
            if mismatch(real(actual), real(expected), dtype) > WHOLE_MODEL:
                left[stack.name] = "with auctions before its blocks, the output changes"
                continue
            added[stack.name] = layers
            undo.enter_context(trial.pop_all())
    reasons = "".join(f"\n  left {name}: {reason}" for name, reason in left.items())
    if not added:
        raise NothingToConvert(
            "Found no stack of blocks whose tokens can be joined: like modules in a list, each "
            'with unordered attention and an additive mask. Try route="experts".' + reasons
        )
    listed = "".join(f"\n  {name} ({len(layers)} blocks)" for name, layers in added.items())
    say(f"Letting tokens bid in:{listed}{reasons}")
    return added


def _unread_padding(task: Task, stack: Stack, batch: Any, mask: str | None) -> Side | None:
    """On which side the model reads nothing that the stack puts out for padding, if on any."""
    if mask is None:
        return None
    name = next(name for name, m in task.model.named_modules() if m is stack.blocks[-1])
    found = skippable(task.model, [name], lambda: task.run(batch), mask)
    return found[0].side if found else None


def floor_of(task: Task) -> float:
    """About the compute that joining every bidder leaves."""
    with demand_at(Market(task.model), MAX_PRICE) as demand:
        for batch in task.batches.sample(4):
            task.run(batch)
    return demand.compute.item()


def check_floor(task: Task) -> None:
    """Raise before fitting if the budget is far below the floor."""
    if task.target < 0.9 * (floor := floor_of(task)):
        raise ValueError(
            f"target_compute={task.target:g} is out of reach: a block can lose only about half of "
            f'its tokens, which leaves {floor:.2g}. Ask for more, or try route="both".'
        )


def fit_auctions(
    task: Task, layers: list[TokenAuction], steps: int, most: int = CALIBRATION_BATCHES
) -> tuple[list[Any], float]:
    """Fit the bidders, then how tokens join.

    Returns enough batches to find prices on, or `most`, and about the first auction's price for
    the budget.
    """
    with task.training():
        count = min(steps, len(task.batches))
        stream = progress(task.batches.shuffled(count), count, "weighing tokens")
        with Market(task.model).at(0):
            tokens = fit_sensitivities(task, layers, stream, steps=2 * steps)
        sample = task.batches.sample(min(max(round(_CALIBRATION_TOKENS / tokens), 4), most))
        steps = min(steps, max(round(_FITTING_TOKENS / tokens), 20))
        price = find_price(task.model, sample[::3], task.forward, task.target)
        distil(task, task.model, steps, [layer.powers for layer in layers], _POWERS_LR, price)
    return sample, price * Market(task.model).rates[layers[0]]


def tune_blocks(
    task: Task,
    layers: list[TokenAuction],
    sample: list[Any],
    steps: int,
    lr: float,
    undo: ExitStack,
) -> None:
    """Distil the model at compute 1 into the weights of these layers' blocks."""
    model = task.model
    routed = (m for m in model.modules() if isinstance(m, RoutedLayer))
    bidding = {p for m in routed for p in getattr(m, "router", m).parameters()}
    blocks = (p for layer in layers for p in layer.block.module.parameters())
    weights: list[Tensor] = [p for p in dict.fromkeys(blocks) if p not in bidding]
    originals = [nn.Parameter(p.detach().clone(), requires_grad=False) for p in weights]
    teacher = copy_sharing(model, dict(zip(weights, originals, strict=True)))
    for weight, original in zip(weights, originals, strict=True):
        undo.callback(weight.data.copy_, original)
    with task.training():
        price = find_price(model, sample[::3], task.forward, task.target)
        distil(task, teacher, steps, weights, lr, price)
