"""The protocol of a route: a way to spend less on a trained model.

A `Route` finds places and fits bids, and an `AddedLayer` runs in each place.
"""

import warnings
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._utils.probes import device_of
from bidroute._utils.wrappers import assign, unwrap_forward, wrap_forward
from bidroute.checkpoint.recorded import Recorded
from bidroute.checkpoint.records import NOTES, Records
from bidroute.core.layer import RoutedLayer
from bidroute.pricing.calibration import CALIBRATION_BATCHES
from bidroute.pricing.market import Market
from bidroute.routes.fit import Group, distil
from bidroute.routes.task import Task

type Layers = dict[str, Any]  # a route's `AddedLayer`s, by the names that they get in the model


class NothingToConvert(ValueError):
    """No layer that a route can take is where it was asked for."""

    @property
    def brief(self) -> str:
        """The first clause of the message, and the reasons that it lists."""
        first, *listed = str(self).split("\n")
        return "\n".join([first[0].lower() + first[1:].split(":")[0], *listed[:3]])


class Addition(Recorded):
    """A module that becomes a new child of a stock module, its host.

    The stock modules and weights stay where they are, so the `state_dict` only gains entries. By
    default its `forward(stock, *args, **kwargs)` takes the place of the host's, which it gets as
    `stock`. Its `record` must hold the arguments of its class. An entry `needs` there lists other
    modules that it uses, by names relative to the host.
    """

    @classmethod
    def from_saved(cls, model: nn.Module, name: str, record: dict[str, Any]) -> Self:
        """An unloaded layer for this place in `model`, which may have another head now."""
        options = {key: record[key] for key in record.keys() - {"kind", "format", NOTES}}
        return cls(**options).to(device_of(host_of(model, name)))

    def attach(self, model: nn.Module, name: str) -> None:
        """Take effect. The layer is at `name` in `model` already."""
        wrap_forward(host_of(model, name), self, ExitStack())

    def detach(self, model: nn.Module, name: str) -> None:
        """Undo `attach`, also in a copy of the model."""
        unwrap_forward(host_of(model, name), self)

    def restore_stock(self) -> None:
        """In a copy of the model that shares its weights, undo whatever was done to those."""

    def after_restore(self, model: nn.Module, name: str) -> None:
        """Called once `restore` or a loader has given the whole model its state."""

    @classmethod
    def install(cls, model: nn.Module, name: str, found: Records, undo: ExitStack) -> None:
        with torch.random.fork_rng([]):
            add_layer(model, name, cls.from_saved(model, name, found[name]), undo)


class AddedLayer(Addition, RoutedLayer):
    """A routed layer that is an `Addition`."""

    def on_copy(self, original: Self) -> None:
        """PEFT has copied the host to train it, and will call the copy in the original's place."""
        self.context.bound_mask = original.context.bound_mask


class Part(NamedTuple):
    """A stretch of a model that `speed_up` times, to keep its layers or to leave them out."""

    firsts: list[str]  # the modules with which it can start
    last: str
    layers: list[str]


class Route(ABC):
    """Finds where a model can spend less, and fits the bids there. `register` makes one known.

    Attributes:
        name: What `convert(route=)` and `speed_up(routes=)` call it.
        layer: The class of its layers.
        share: About how much of a transformer block's cost its layers can save.
        samples: If it is fitted by one forward pass over whole batches, how many samples it can
            use. `speed_up` then sets the task's `steps` to match.
        screened: Whether `speed_up` times its `parts` before it fits any.
    """

    name: ClassVar[str]
    layer: ClassVar[type[AddedLayer]]
    share: ClassVar[float] = 1
    samples: ClassVar[int | None] = None
    screened: ClassVar[bool] = True

    @abstractmethod
    def find(self, task: Task) -> Layers:
        """New layers for the model, which it leaves as it was. It raises `NothingToConvert`.

        At price 0 they must keep the model's output.
        """

    @abstractmethod
    def fit(self, task: Task, layers: Layers) -> None:
        """Teach the installed `layers` to bid. The caller finds their prices afterwards."""

    def install(self, model: nn.Module, layers: Layers, undo: ExitStack) -> None:
        """Put the `layers` in, until `undo` is closed. They may go in and out several times."""
        unfuse(model, undo)
        for name, layer in layers.items():
            add_layer(model, name, layer, undo)

    def tune(self, task: Task, layers: Layers) -> None:
        """Spend `task.tune_steps` on the weights of the layers' hosts, at the stored price."""
        routed = (m for m in task.model.modules() if isinstance(m, RoutedLayer))
        ours = {p for layer in routed for p in layer.parameters()}
        parts = (host_of(task.model, name) for name in layers)
        weights = dict.fromkeys(p for part in parts for p in part.parameters() if p not in ours)
        with task.training():
            group = Group(list(weights), task.tune_lr)
            distil(task, group, task.tune_steps, Market(task.model).price.item())

    def sample(self, task: Task) -> list[Any]:
        """Enough batches to find prices on. The route's layers are installed."""
        return task.batches.sample(CALIBRATION_BATCHES)

    def obstacle(self, kind: str, output: Tensor, samples: int) -> str | None:
        """Why `speed_up` need not try it, given a batch's `output` and the count of `samples`."""
        return None

    def first_budget(self, kind: str, items: float) -> float:
        """What `speed_up` fits for, given the `kind` of output and the `items` of a sample."""
        return 0.5

    def thin(self, task: Task, layers: Layers, flops_a_second: float, exported: bool) -> None:
        """Give up the auctions of the fitted `layers` that take longer than the work they save.

        `speed_up` calls it for each runtime, with its pace and whether it runs an exported graph.
        """
        return

    def simplify(self, layers: Layers) -> list[float]:
        """Give the fitted `layers` plainer bids and their dial, and return the budgets to try.

        The layers are calibrated, and alone in the model. `speed_up` keeps such bids if they pass
        at a lower budget than the fitted ones.
        """
        return []

    def parts(self, layers: Layers) -> dict[str, Part]:
        """What `speed_up` times, by the names that it reports. By default, each layer's host."""
        hosts = {name.rpartition(".")[0]: name for name in layers}
        return {host: Part([host], host, [name]) for host, name in hosts.items()}


def host_of(model: nn.Module, name: str) -> nn.Module:
    """The parent of the module of this name."""
    return model.get_submodule(name.rpartition(".")[0])


def add_layer(model: nn.Module, name: str, layer: Addition, undo: ExitStack) -> None:
    """Put `layer` at `name`, until `undo` is closed."""
    host, child = host_of(model, name), name.rpartition(".")[2]
    host.add_module(child, layer.train(host.training))
    undo.callback(delattr, host, child)
    layer.attach(model, name)
    undo.callback(layer.detach, model, name)


def unfuse(model: nn.Module, undo: ExitStack) -> None:
    """Keep torch's transformer layers off their fused path, which bypasses their submodules."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            assign(module, "activation_relu_or_gelu", 0, undo)
        elif isinstance(module, nn.TransformerEncoder):
            assign(module, "use_nested_tensor", False, undo)


def fuse(model: nn.Module) -> None:
    """Undo `unfuse` in a copy of a model."""
    for module in reversed(list(model.modules())):
        if isinstance(module, nn.TransformerEncoderLayer):
            own = module.activation
            relu = own is F.relu or isinstance(own, nn.ReLU)
            gelu = own is F.gelu or isinstance(own, nn.GELU)
            module.activation_relu_or_gelu = 1 if relu else 2 * gelu
        elif isinstance(module, nn.TransformerEncoder):
            with warnings.catch_warnings(action="ignore"):
                fresh = nn.TransformerEncoder(
                    module.layers[0], 0, None, module.enable_nested_tensor
                )
            module.use_nested_tensor = fresh.use_nested_tensor
