"""Puts a routed layer in the place of a feed-forward layer, whatever code calls that one."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.rejections import InputError
from bidroute._utils.tensors import autocasts
from bidroute._utils.threads import PerThread
from bidroute.checkpoint.records import Recorded
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routes.mlp.sites import Site, affine
from bidroute.routes.mlp.twin import Twin


class Handover(nn.Module):
    """Stands where an up projection stood, and hands its input to a `ConvertedLayer`.

    It returns no features, so the model's own activation and dropout in between cost nothing.
    That way the model's code stays as it is, even where one block holds half of an MLP.
    """

    def __init__(self, inputs: PerThread[Tensor]) -> None:
        super().__init__()
        self.inputs = inputs

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.values[:] = [x]
        return x.new_empty(*x.shape[:-1], 0)


class ConvertedLayer(Recorded):
    """Stands where a down projection stood, and computes the whole feed-forward layer.

    Attributes:
        mixture: The experts. Each gives its difference from its mean output.
        bias: The original bias, plus every expert's mean output.
        order: The original hidden unit in each place of the experts, if it is known.
        twin: What the linear layers that it replaced were like.
    """

    twin: Twin

    weight = None  # T5 looks at its down projection's weight, if there is one.

    def __init__(self, mixture: MixtureOfExperts, bias: Tensor, site: Site) -> None:
        places = mixture.get_parameter("experts.down")[:, 0].numel()
        super().__init__(extra_bytes=places * len(f"{places}, "))  # room for the order, as JSON
        self.order: list[int] | None = None
        self.mixture = mixture
        self.bias = nn.Parameter(bias)
        self.inputs: PerThread[Tensor] = PerThread()
        # Relative names, which hold in any wrapper around the model.
        self._ups = [relative(up, site.down) for up in site.ups]
        self.to(bias.device)

    def record(self) -> dict[str, Any]:
        return {"ups": self._ups, "order": self.order}

    def load_record(self, record: dict[str, Any]) -> None:
        self.order = record.get("order")
        # Format 1 had no order and trained every bias, so its optimizers' states count them.
        up = self.mixture.meter.inner.up  # None in int8
        if self.order is None and up is not None and up.requires_grad:
            for name in self.twin.lacks:
                self.get_parameter(name).requires_grad_()

    def forward(self, _: Tensor) -> Tensor:
        if not self.inputs.values:
            raise InputError(
                "A ConvertedLayer gets its input from the Handover before it. Call the module "
                "that holds both, or this one's mixture."
            )
        x = self.inputs.values.pop()
        # Its dtype is the down projection's, which T5 keeps in float32 when the rest is float16.
        out: Tensor = self.mixture(x if autocasts(x) else x.to(self.bias.dtype))
        bias = self.bias.to(out.dtype)
        return out + bias if torch.is_grad_enabled() else out.add_(bias)


def install(model: nn.Module, site: Site, layer: ConvertedLayer, undo: ExitStack) -> None:
    """Put `layer` at `site`. Closing `undo` takes it out again."""
    linears = [model.get_submodule(name) for name in (*site.ups, site.down)]
    layer.twin = Twin.of(linears)
    weights, biases = zip(*map(affine, linears), strict=True)
    sources = {
        "up": weights[:-1],
        "up_bias": biases[:-1],
        "down": weights[-1:],
        "down_bias": biases[-1:],
    }
    for name, own in layer.mixture.experts.named_parameters():
        own.requires_grad_(any(source.requires_grad for source in sources[name]))
    layer.bias.requires_grad_(biases[-1].requires_grad)
    for name in layer.twin.lacks:  # So that the model can still be saved in its stock form.
        layer.get_parameter(name).requires_grad_(False)
    for name in site.ups:
        replace(model, name, Handover(layer.inputs), undo)
    replace(model, site.down, layer, undo)


def replace(model: nn.Module, name: str, module: nn.Module, undo: ExitStack) -> None:
    """Put `module` at `name`, in the mode of the one that it replaces."""
    parent, _, child = name.rpartition(".")
    module.train(model.get_submodule(name).training)
    _set(model.get_submodule(parent), child, module, undo)


def unfuse(model: nn.Module, undo: ExitStack) -> None:
    """Keep torch's transformer layers off their fused path, which bypasses their submodules."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            _set(module, "activation_relu_or_gelu", 0, undo)
        elif isinstance(module, nn.TransformerEncoder):
            _set(module, "use_nested_tensor", False, undo)


def absolute(name: str, origin: str) -> str:
    """Resolve a name that starts with one dot for each level above `origin`."""
    levels = len(name) - len(name.lstrip("."))
    return ".".join([*origin.split(".")[:-levels], name[levels:]])


def relative(name: str, origin: str) -> str:
    """The inverse of `absolute`."""
    ours, theirs = name.split("."), origin.split(".")
    shared = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return "." * (len(theirs) - shared) + ".".join(ours[shared:])


def _set(owner: nn.Module, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
