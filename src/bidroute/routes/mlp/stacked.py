"""An MLP whose experts have stacks of weights of their own. Its model has no stock form."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._torch import children_of, parameters_of
from bidroute._utils import checks, quantizers
from bidroute._utils.hooks import watched
from bidroute._utils.rejections import InputError
from bidroute._utils.tensors import autocasts, sharded
from bidroute._utils.threads import PerThread
from bidroute._utils.wrappers import assign, replace
from bidroute.checkpoint import migration
from bidroute.checkpoint.placeholders import reserve
from bidroute.checkpoint.recorded import Recorded
from bidroute.checkpoint.records import KEY, Records, absolute, prefixed, under
from bidroute.core.layer import routed_layers
from bidroute.experts.feed_forward import FeedForwardExperts
from bidroute.kernels import ACTIVATIONS
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routes.mlp.layer import NAME, SplitMLP
from bidroute.routes.mlp.places import Places, linears_at
from bidroute.routes.mlp.slices import SlicedExperts, shape_of


class DropoutExperts(FeedForwardExperts):
    """`FeedForwardExperts` for a converted layer that had `dropout` before its down projection.

    No kernel drops units. So while the dropout is on, all experts run, as one dense MLP.
    """

    def __init__(self, *args: Any, dropout: float, **options: Any) -> None:
        super().__init__(*args, **options)
        # A module, so that code which looks for a model's dropout to switch it finds this one.
        self.dropout = nn.Dropout(checks.number("dropout", dropout, 0, 1))

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"dropout": self.dropout.p}

    def forward(
        self, x: Tensor, won: Tensor, weights: Tensor, max_winners: int | None = None
    ) -> Tensor:
        if not self.dropout.training or self.dropout.p == 0:
            return super().forward(x, won, weights, max_winners)
        self._check(x)
        x = x.movedim(0, -2).where(won.any(1, keepdim=True), 0)  # Padding may hold anything.
        stacks = self.stacks()
        up, down, *_ = stacks if stacks.up_scale is None else stacks.to(x.dtype)
        pre = torch.einsum("...nd,eud->...neu", x, up)
        pre = pre if self.up_bias is None else pre + self.up_bias.to(pre.dtype)
        weights = (weights * won).to(pre.dtype)
        hidden = self.dropout(ACTIVATIONS[self.activation](pre)) * weights[..., None]
        out = torch.einsum("...neh,edh->...nd", hidden, down)
        out = out if self.down_bias is None else out + weights @ self.down_bias
        return out.movedim(-2, 0)


class Handover(nn.Module):
    """Stands where an up projection stood, and hands its input to a `StackedMLP`.

    It returns no features, so the model's own activation and dropout in between cost nothing.
    """

    def __init__(self, inputs: PerThread[Tensor], like: Tensor) -> None:
        super().__init__()
        self.inputs = inputs
        _show_dtype(self, like)
        reserve(self, "weight", 2, ExitStack())

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.values[:] = [x]
        return x.new_empty(*x.shape[:-1], 0)


class StackedMLP(Recorded):
    """Stands where a down projection stood, and computes the whole MLP.

    Attributes:
        mixture: The experts.
        bias: What is added to their sum.
    """

    def __init__(self, mixture: MixtureOfExperts, bias: Tensor, needs: list[str]) -> None:
        super().__init__()
        self.mixture, self.bias, self.needs = mixture, nn.Parameter(bias), needs
        self.inputs: PerThread[Tensor] = PerThread()
        self._move_record(bias.device)
        _show_dtype(self, bias)

    @classmethod
    def install(cls, model: nn.Module, name: str, found: Records, undo: ExitStack) -> None:
        needs = found[name]["needs"]
        *_, down = linears_at(model, [*(absolute(up, name) for up in needs), name])
        if isinstance(split := children_of(down).get(NAME), SplitMLP):
            return stack(model, f"{name}.{NAME}", split, undo)
        like: Any = down.weight
        mixture = MixtureOfExperts.from_record(name, found[f"{name}.{NAME}"], like)
        return cls(mixture, like.new_zeros(shape_of(down)[0]), needs).put(model, name, undo)

    def put(self, model: nn.Module, name: str, undo: ExitStack) -> None:
        """Replace the linear layers, until `undo` is closed. What was frozen or absent stays so."""
        ups = [absolute(up, name) for up in self.needs]
        linears = [model.get_submodule(each) for each in (*ups, name)]
        weights, biases = (
            [getattr(getattr(m, key, None), "requires_grad", False) for m in linears]
            for key in ("weight", "bias")
        )
        trains = {"up": any(weights[:-1]), "up_bias": any(biases[:-1])}
        trains |= {"down": weights[-1], "down_bias": biases[-1]}
        for key, parameter in self.mixture.experts.named_parameters():
            parameter.requires_grad_(trains[key])
        self.bias.requires_grad_(biases[-1])
        for up in ups:
            replace(model, up, Handover(self.inputs, self.bias), undo)
        replace(model, name, self, undo)
        self.places = Places.of(model, [*ups, name])

    def record(self) -> dict[str, Any]:
        return {"needs": self.needs}

    def load_record(self, record: dict[str, Any]) -> None:
        experts = self.mixture.meter.inner
        if record.get("all_biases") and getattr(experts.up, "requires_grad", False):
            self.bias.requires_grad_()
            experts.requires_grad_()

    def _before_loading(self, state: dict[str, Any], prefix: str) -> None:
        # Migration expects the layer to have a name.
        own = migration.current(prefixed("down.", under(state, prefix)))
        state.update(prefixed(prefix, under(own, "down.")))
        super()._before_loading(state, prefix)

    def forward(self, _: Tensor) -> Tensor:
        if not self.inputs.values:
            raise InputError(
                "A StackedMLP gets its input from the Handover before it. Call the module that "
                "holds both, or this one's mixture."
            )
        if watched(self.places.before, self.places.after):
            raise InputError(
                "A hook looks at the hidden units of an MLP whose experts have weights of their "
                "own, and it has none to show. Hook the whole MLP, or its mixture."
            )
        x = self.inputs.values.pop()
        # Its dtype is the down projection's, which T5 keeps in float32 when the rest is float16.
        out: Tensor = self.mixture(x if autocasts(x) else x.to(self.bias.dtype))
        bias = self.bias.to(out.dtype)
        return out + bias if torch.is_grad_enabled() else out.add_(bias)


def _show_dtype(module: nn.Module, like: Tensor) -> None:
    """Some models, as T5, look at a linear layer's weight for its dtype or device."""
    module.register_buffer("weight", like.detach().new_empty(0), persistent=False)


def stack_experts[Model: nn.Module](model: Model) -> Model:
    """Give the experts of converted MLPs stacks of weights of their own. Returns `model`.

    They become `FeedForwardExperts`, as after `upcycle`, and the linear layers go. Outputs and the
    dial stay, but the model no longer has a stock form. `quantize_experts` and `shard_experts` do
    this by themselves. Call it to resume an optimizer's state that format 1 or 2 saved.

    Examples:
        >>> from bidroute import convert
        >>> model = nn.Sequential(nn.Linear(16, 192), nn.GELU(), nn.Linear(192, 16))
        >>> model = convert(model, [torch.randn(512, 16)], target_compute=0.5, steps=10)
        >>> stack_experts(model).get_parameter("2.mixture.experts.up").shape
        torch.Size([24, 8, 16])
    """
    routed_layers(model)
    with ExitStack() as undo:
        stack_all(model, undo)
        undo.pop_all()
    return model


def stack_all(model: nn.Module, undo: ExitStack) -> None:
    """`stack_experts`, until `undo` is closed."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, SplitMLP):
            stack(model, name, layer, undo)


def own_weights(sliced: SlicedExperts) -> tuple[Tensor, dict[str, Tensor]]:
    """The bias of a `StackedMLP` that computes what these experts do, and its experts' weights."""
    parts = sliced.as_if_stacked(lambda w: w.dequantize() if quantizers.made(w) else w)
    bias, *stacks = (torch.cat(each, 1) if each[1:] else each[0] for each in parts)
    keys = "up", "down", "up_bias", "down_bias"
    return bias, {key: t.to(bias.dtype) for key, t in zip(keys, stacks, strict=True)}


def feed_forward_experts(
    weights: Mapping[str, Tensor], activation: str, dropout: float
) -> FeedForwardExperts:
    """Experts with contiguous copies of these four `weights`."""
    (count, out_dim, size), dim = weights["down"].shape, weights["up"].shape[2]
    kind = partial(DropoutExperts, dropout=dropout) if dropout else FeedForwardExperts
    experts = kind(
        dim, size, count, activation=activation, bias=True, out_dim=out_dim, device="meta"
    )
    copies = {k: t.clone(memory_format=torch.contiguous_format) for k, t in weights.items()}
    experts.load_state_dict(copies, assign=True)
    return experts


@torch.no_grad()
def stack(model: nn.Module, name: str, layer: SplitMLP, undo: ExitStack) -> None:
    """Turn the `layer` at `name` into a `StackedMLP`."""
    down, sliced = name.rpartition(".")[0], layer.experts
    weights = [parameters_of(linear).get("weight") for linear in sliced.sources]
    if layer.adapted or any(w is None or w.is_meta or sharded(w) for w in weights):
        raise ValueError(
            f"The MLP of {name} is offloaded, sharded, masked or under an adapter. Load it whole, "
            "without a device_map, bake any mask in, and call merge_and_unload first."
        )
    bias, own = own_weights(sliced)
    experts = feed_forward_experts(own, sliced.activation, layer.dropout)

    # The layer stays the same object, for a controller that steers it.
    assign(layer, KEY, layer.get_buffer(KEY), undo)
    layer._move_record(bias.device, 26 * layer.num_experts)
    layer.detach(model, name)
    undo.callback(layer.attach, model, name)
    delattr(sliced.sources[-1], NAME)
    undo.callback(sliced.sources[-1].add_module, NAME, layer)
    assign(layer, "__class__", MixtureOfExperts, undo)
    assign(layer, "experts", experts, undo)
    StackedMLP(layer, bias, layer.needs).put(model, down, undo)
