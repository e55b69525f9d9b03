"""The steps of the route "depth"."""

from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from torch import Tensor

from bidroute._utils.probes import device_of
from bidroute._utils.progress import progress, say
from bidroute.core.auction import MAX_PRICE
from bidroute.pricing.market import Market
from bidroute.routes.depth.discovery import (
    BY_POSITION,
    Refusal,
    by_position,
    examine,
    host_name,
    places,
)
from bidroute.routes.depth.fitting import fit_exits, observe, through_the_head
from bidroute.routes.depth.layer import NAME, DepthAuction
from bidroute.routes.losses import main_tensor
from bidroute.routes.registry import register
from bidroute.routes.route import Layers, NothingToConvert, Route, unfuse
from bidroute.routes.task import Task

_MOST_SAMPLES = 4000
# A dial runs its batches ten times.
_CALIBRATION_SAMPLES = 128
_SPARES_FROM = 5  # times as many batches as a dial takes
# With fewer samples than this for each output, guesses are too poor to be worth a search's time.
_SAMPLES_AN_OUTPUT = 20
_OF_TOKENS = "spans", "text", "generated"


@register
class DepthRoute(Route):
    """Lets samples leave the largest stack whose end the model reads as one vector for each."""

    name, layer = "depth", DepthAuction
    samples = _MOST_SAMPLES

    def find(self, task: Task) -> Layers:
        left: dict[str, Refusal] = {}
        with ExitStack() as undo:
            unfuse(task.model, undo)
            for place in places(task):
                # The lists inside a stack's blocks end before it does.
                if any(place.name.startswith(f"{outer}.") for outer in left):
                    continue
                try:
                    stack = examine(task, place)
                except Refusal as refusal:
                    left[place.name] = refusal
                    continue
                say(f"Letting samples bid in {place.name or 'the model'}")
                layer = DepthAuction(stack).to(device_of(place.blocks[0]))
                return {f"{host_name(task.model, place)}.{NAME}".lstrip("."): layer}
        raise NothingToConvert(
            "Found no stack of blocks that samples can leave early: two or more like modules in a "
            'list, whose end is read as one vector for each sample. Try route="tokens".'
            + "".join(f"\n  left {name or 'the model'}: {why}" for name, why in left.items())
        )

    def fit(self, task: Task, layers: Layers) -> None:
        ((name, layer),) = layers.items()
        above = name.split(".")[:-1]
        scope = ".".join(above[: len(above) - layer.stack.scope])
        data, for_dial = task.batches, _batches_for(task, _CALIBRATION_SAMPLES)
        # Guesses are too sure of the samples that they were fitted on to find prices there.
        if len(data) >= _SPARES_FROM * for_dial:
            data, _ = data.holding_out(for_dial)
        # In their own order, in which related samples are neighbours.
        chosen = data.sample(min(task.steps, _batches_for(task, _MOST_SAMPLES)))
        batches = progress(chosen, len(chosen), "fitting guesses")
        with Market(task.model).at(0):
            observed = observe(task, scope, layer, batches)
            fit_exits(layer, observed, partial(through_the_head, task, scope, layer, chosen[0]))

    def sample(self, task: Task) -> list[Any]:
        """Batches with enough samples, which are its items."""
        return task.batches.sample(_batches_for(task, _CALIBRATION_SAMPLES))

    def obstacle(self, kind: str, output: Tensor, samples: int) -> str | None:
        if kind in _OF_TOKENS or by_position(output):
            return BY_POSITION
        needed = _SAMPLES_AN_OUTPUT * (width := output.shape[1:].numel())
        if needed > (few := min(samples, _MOST_SAMPLES)):
            return f"guessing {width:,} outputs takes {needed:,} samples, and it can use {few:,}"
        return None

    def first_budget(self, kind: str, items: float) -> float:
        return 0.65

    def simplify(self, layers: Layers) -> list[float]:
        """Stop all samples at one block. If they are compared, their errors then cancel."""
        (layer,) = layers.values()
        return cast(DepthAuction, layer).bid_alike()


def _batches_for(task: Task, samples: int) -> int:
    """How many batches hold about so many `samples`. The route's layer is installed."""
    with Market(task.model).at(MAX_PRICE):
        size = len(main_tensor(task.run(task.batches.sample(1)[0])))
    return max(samples // size, 2)
