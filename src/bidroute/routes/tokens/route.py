"""The steps of the route "tokens"."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from bidroute._utils.progress import progress, say
from bidroute._utils.tensors import linear_dtype, mismatch
from bidroute.core.masks import real_positions
from bidroute.core.usage import track
from bidroute.pricing.calibration import CALIBRATION_BATCHES
from bidroute.pricing.market import Market
from bidroute.routes.fit import Group, distil
from bidroute.routes.losses import main_tensor
from bidroute.routes.padding import skippable
from bidroute.routes.registry import register
from bidroute.routes.route import Layers, NothingToConvert, Part, Route, unfuse
from bidroute.routes.task import WHOLE_MODEL, Task
from bidroute.routes.tokens.blocks import NAME
from bidroute.routes.tokens.discovery import Stack, find_stacks
from bidroute.routes.tokens.layer import TokenAuction
from bidroute.routes.tokens.placement import place_auctions
from bidroute.routes.tokens.reach import fit_reach
from bidroute.routes.tokens.readers import decoder_of, with_reader
from bidroute.routes.tokens.sensitivities import fit_sensitivities

# Four numbers a block need no more tokens than this to learn from, and a dial no more than this.
_FITTING_TOKENS = 12_000
_CALIBRATION_TOKENS = 12_000
_POWERS_LR = 0.03


@register
class TokenRoute(Route):
    """Puts an auction before each block of a stack, in which tokens bid to stay."""

    name, layer = "tokens", TokenAuction

    def find(self, task: Task) -> Layers:
        model, batch = task.model, task.batches.sample(1)[0]
        found: Layers = {}
        listed = ""
        with ExitStack() as undo:
            unfuse(model, undo)
            stacks, left = find_stacks(model, lambda: task.run(batch), task.names)
            expected = main_tensor(task.run(batch))
            for stack in stacks:
                if stack.convention.causal:
                    if isinstance(read := with_reader(task, stack, batch), str):
                        left[stack.name] = read
                        continue
                    stack = stack._replace(convention=read)
                layers = _auctions(task, stack, batch)
                with ExitStack() as trial:
                    self.install(model, layers, trial)
                    with real_positions(model) as real:
                        actual = main_tensor(task.run(batch))
                dtype = linear_dtype(next(stack.blocks[0].parameters(), actual))
                if mismatch(real(actual), real(expected), dtype) > WHOLE_MODEL:
                    left[stack.name] = "with auctions before its blocks, the output changes"
                else:
                    found |= layers
                    listed += f"\n  {stack.name} ({len(layers)} blocks)"
        reasons = "".join(f"\n  left {name}: {reason}" for name, reason in left.items())
        if not found:
            raise NothingToConvert(
                "Found no stack of blocks whose tokens can be joined: modules in a list, each "
                'with attention that takes an additive mask. Try route="experts".' + reasons
            )
        say(f"Letting tokens bid in:{listed}{reasons}")
        return found

    def fit(self, task: Task, layers: Layers) -> None:
        """Fit the bidders, and then how tokens join."""
        auctions, count = list(layers.values()), min(task.steps, len(task.batches))
        with task.training():
            stream = progress(task.batches.shuffled(count), count, "weighing tokens")
            with Market(task.model).at(0):
                tokens = fit_sensitivities(task, auctions, stream, steps=2 * task.steps)
            steps = min(task.steps, max(round(_FITTING_TOKENS / tokens), 20))
            price = fit_reach(task, auctions, self.sample(task)[::3])
            distil(task, Group([layer.powers for layer in auctions], _POWERS_LR), steps, price)

    def thin(self, task: Task, layers: Layers, flops_a_second: float, exported: bool) -> None:
        place_auctions(task, list(layers.values()), flops_a_second, exported)

    def sample(self, task: Task) -> list[Any]:
        """Each batch is run a dozen times, so long ones are few."""
        some = task.batches.sample(2)
        with Market(task.model).at(0), track(task.model) as usage:
            for batch in some:
                task.run(batch)
        tokens = max(layer.items for layer in usage.layers.values()) / len(some)
        count = max(round(_CALIBRATION_TOKENS / max(tokens, 1)), 4)
        return task.batches.sample(min(count, CALIBRATION_BATCHES))

    def parts(self, layers: Layers) -> dict[str, Part]:
        """Whole stacks."""
        stacks: dict[str, list[str]] = {}
        for name in layers:
            stacks.setdefault(".".join(name.split(".")[:-2]), []).append(name)
        return {
            stack: Part([names[0].rpartition(".")[0]], names[-1].rpartition(".")[0], names)
            for stack, names in stacks.items()
        }


def _auctions(task: Task, stack: Stack, batch: Any) -> Layers:
    names = {module: name for name, module in task.model.named_modules()}
    # On which side the model reads nothing that the stack puts out for padding, if on any.
    last, run = names[stack.blocks[-1]], partial(task.run, batch)
    unread = [] if task.mask is None else skippable(task.model, [last], run, task.mask)
    side = unread[0].side if unread and not stack.convention.exposed else None
    convention = stack.convention._replace(unread=side, decoder=decoder_of(task, stack, batch))
    depth = len(stack.blocks)
    return {
        f"{names[block]}.{NAME}": TokenAuction(
            block, convention._replace(roles=roles), stack.dim, index, depth, stack.length
        )
        for index, (block, roles) in enumerate(zip(stack.blocks, stack.roles, strict=True))
    }
