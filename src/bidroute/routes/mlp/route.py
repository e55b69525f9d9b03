"""The steps of the route "experts"."""

from contextlib import ExitStack

from torch import Tensor, nn

from bidroute.checkpoint.records import absolute
from bidroute.routes.fit import Group
from bidroute.routes.losses import main_tensor
from bidroute.routes.mlp.bids import fit
from bidroute.routes.mlp.finder import find_layers, skip_padding
from bidroute.routes.mlp.layer import NAME, SplitMLP
from bidroute.routes.mlp.split import split
from bidroute.routes.registry import register
from bidroute.routes.route import Layers, Part, Route, add_layer
from bidroute.routes.task import Task

_STATISTICS_BATCHES = 16
_SHORT = 64  # items in a sample
# The peak rate of a stand-in, in units of its expert's spread.
_STAND_IN_LR = 0.03
# With fewer outputs, as a classifier's few logits, the stand-ins learn more noise than signal.
_MIN_OUTPUTS = 32


@register
class MLPRoute(Route):
    """Splits each MLP's hidden units into experts, which bid for each item."""

    name, layer, share = "experts", SplitMLP, 2 / 3

    def find(self, task: Task) -> Layers:
        found = find_layers(task, task.batches.sample(_STATISTICS_BATCHES), split, _put)
        for layer, masked in found.values():
            layer.padding = masked
        return {f"{down}.{NAME}": layer for down, (layer, _) in found.items()}

    def install(self, model: nn.Module, layers: Layers, undo: ExitStack) -> None:
        super().install(model, layers, undo)
        for layer in layers.values():
            layer.experts.arrange(True, undo)
            skip_padding(layer.padding, undo)

    def fit(self, task: Task, layers: Layers) -> None:
        """Beside the bids, it trains the constants that stand in for skipped experts.

        Each starts as its expert's mean output, but an expert is skipped when its output is
        unusually small. In the `tune_steps` that follow, the experts' weights train too.
        """
        steps, groups = task.steps + task.tune_steps, []
        if main_tensor(task.run(task.batches.sample(1)[0])).shape[-1] >= _MIN_OUTPUTS:
            start = min(steps // 3, task.steps)
            groups += [
                Group([layer.experts.offsets], _STAND_IN_LR * layer.spread, start)
                for layer in layers.values()
            ]
        if task.tune_steps:
            linears = (linear for layer in layers.values() for linear in layer.experts.sources)
            weights: list[Tensor] = [p for m in linears for p in m.parameters(recurse=False)]
            groups.append(Group(weights, task.tune_lr, task.steps))
        fit(task, steps, others=groups)

    def tune(self, task: Task, layers: Layers) -> None:
        """`fit` has done it."""

    def first_budget(self, kind: str, items: float) -> float:
        # A choice among classes for a short text survives far more than anything else.
        return 0.3 if items < _SHORT and kind == "classes" else 0.65

    def parts(self, layers: Layers) -> dict[str, Part]:
        downs = {name.rpartition(".")[0]: name for name in layers}
        return {
            down: Part([absolute(up, down) for up in layers[name].needs], down, [name])
            for down, name in downs.items()
        }


def _put(layer: SplitMLP, model: nn.Module, down: str, undo: ExitStack) -> None:
    add_layer(model, f"{down}.{NAME}", layer, undo)
    layer.experts.arrange(True, undo)
