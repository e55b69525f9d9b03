"""`convert`: find, split, check, fit."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.probes import check_trainable, copy_sharing
from bidroute._utils.progress import say
from bidroute.pricing import set_compute
from bidroute.pricing.calibration import CALIBRATION_BATCHES, find_dial
from bidroute.routes.exchange import expert_budget, mix
from bidroute.routes.losses import DISTANCES, main_tensor
from bidroute.routes.mlp.bids import fit
from bidroute.routes.mlp.route import NUM_EXPERTS, NothingToConvert, replace_layers
from bidroute.routes.mlp.stacked import unfuse
from bidroute.routes.mlp.tuner import Tuner
from bidroute.routes.route import Task
from bidroute.routes.tokens.layer import TokenAuction
from bidroute.routes.tokens.route import add_auctions, check_floor, fit_auctions, tune_blocks
from bidroute.search.review import reviewer

ROUTES = ("experts", "tokens", "both")
_STATISTICS_BATCHES = 16
# One batch in so many is held out, up to so many.
_HOLDS_OUT_FROM, _MOST_HELD = 10, 16


def convert(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    target_compute: float,
    route: str = "experts",
    steps: int = 200,
    tune_steps: int = 0,
    tune_lr: float = 1e-4,
    layers: Sequence[str] | None = None,
    num_experts: int = NUM_EXPERTS,
    loss: str = "auto",
    forward: Forward = call,
    mask: str | None = "attention_mask",
) -> nn.Module:
    """Let the MLPs of a trained `model` bid as experts, or its tokens bid to stay. Returns `model`.

    It works in place and needs no labels. The result is calibrated, with its dial at
    `target_compute`. Of 10 or more batches it holds a few out, and says what it loses and gains on
    those. After an error or Ctrl-C the model is as it was.

    Args:
        model: Any module with MLPs made of linear layers, or with stacks of attention blocks.
        batches: A few thousand samples, in tensors, tuples of positional arguments or dicts of
            keyword arguments. They are shuffled, and repeated as needed.
        target_compute: The budget to fit for.
        route: `"experts"` splits the MLPs. `"tokens"` runs whole blocks on fewer tokens. `"both"`
            adds experts to those blocks, if they bring the output closer.
        steps: How many batches to fit the bids on. Tokens' bids stop earlier, at 100,000 tokens.
        tune_steps: How many more to also tune the experts or blocks on, which helps at low
            budgets. With none, compute 1 gives the original's outputs.
        tune_lr: The peak learning rate of that tuning.
        layers: Names or `*` patterns of the modules to convert within. By default, all.
        num_experts: About how many experts to cut each layer into.
        loss: `"kl"`, `"mse"` or `"auto"`, as in `fit_bids`.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        mask: The argument of `model.forward`, if it has it, that is 1 for real tokens.

    Examples:
        >>> import torch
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
    check_trainable(model)
    target = checks.number("target_compute", target_compute, 0, 1)
    checks.whole("steps", steps, 2)
    checks.whole("tune_steps", tune_steps, 0)
    checks.whole("num_experts", num_experts)
    checks.number("tune_lr", tune_lr)
    checks.choice("loss", loss, DISTANCES)
    checks.choice("route", route, ROUTES)
    data = Batches(batches, max(steps + tune_steps, CALIBRATION_BATCHES))
    held: list[Any] = []
    if len(data) >= _HOLDS_OUT_FROM:
        data, held = data.holding_out(min(len(data) // _HOLDS_OUT_FROM, _MOST_HELD))
    task = Task(model, data, forward, loss, target)
    review = reviewer(task, held, mask)
    experts = partial(route_experts, steps=steps, lr=tune_lr, num_experts=num_experts, mask=mask)

    with ExitStack() as undo:
        unfuse(model, undo)
        if route == "experts":
            experts(task, layers, undo, tune_steps=tune_steps)
        else:
            with ExitStack() as trial:
                stacks = add_auctions(task, layers, mask, trial)
                auctions = [layer for stack in stacks.values() for layer in stack]
                if tune_steps:
                    _check_tunable(p for a in auctions for p in a.block.module.parameters())
                if route == "tokens":
                    check_floor(task)
                sample, price = fit_auctions(task, auctions, steps)
            # The auctions are off the blocks again, since experts are fitted on every token.
            add_experts = partial(
                experts,
                task._replace(target=expert_budget(target)),
                None if "" in stacks else list(stacks),
            )
            if route == "tokens" or not _mixed(task, auctions, add_experts, sample, price, undo):
                for auction in auctions:
                    auction.attach(undo)
            if tune_steps:
                tune_blocks(task, auctions, sample, tune_steps, tune_lr, undo)
            find_dial(model, sample, forward, target=target)
            set_compute(model, target)
        review()
        undo.pop_all()
    return model


def route_experts(
    task: Task,
    names: Sequence[str] | None,
    undo: ExitStack,
    *,
    steps: int,
    tune_steps: int = 0,
    lr: float = 0,
    num_experts: int = NUM_EXPERTS,
    mask: str | None,
) -> None:
    """Split the MLPs within `names`, and fit and calibrate their bids."""
    model, sample = task.model, task.batches.sample(_STATISTICS_BATCHES)
    teacher = copy_sharing(model) if tune_steps else None
    splits = replace_layers(model, task.run, sample, names, num_experts, task.target, mask, undo)
    if tune_steps:
        _check_tunable(split.layer.bias for split in splits)
    tuner = Tuner(splits, steps, tune_steps, lr, main_tensor(task.run(sample[0])).shape[-1])
    fit(task, steps + tune_steps, teacher=teacher, companion=tuner)


def _mixed(
    task: Task,
    auctions: list[TokenAuction],
    add_experts: Callable[[ExitStack], None],
    sample: list[Any],
    price: float,
    undo: ExitStack,
) -> bool:
    """Attach the auctions beside experts, if there can be any and they help. Say whether."""
    with ExitStack() as trial:
        try:
            add_experts(trial)
        except NothingToConvert as error:
            say(f"Tokens bid alone. {error}")
            return False
        for auction in auctions:
            auction.attach(trial)
        if not mix(task, auctions, sample, price):
            say("Tokens bid alone: experts beside them keep the output no closer.")
            return False
        undo.enter_context(trial.pop_all())
    return True


def _check_tunable(weights: Iterable[Tensor]) -> None:
    if any(weight.element_size() < 4 for weight in weights):
        raise ValueError(
            "Tuning's small updates would vanish in 16-bit weights. Convert model.float(), "
            "under torch.autocast if you like, and cast it back afterwards."
        )
