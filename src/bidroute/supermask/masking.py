"""Masks as parametrizations of a layer's weight."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from bidroute._utils.probing import evaluating
from bidroute.layers import patches, records

# In the keys of a masked layer, this stands where "weight" stood.
MASKED = "parametrizations.weight."
_KINDS = (nn.Linear, nn.modules.conv._ConvNd)


class Mask(nn.Module):
    """Shows the kept weights. The others show a frozen value, which no optimizer can reach."""

    kept: Tensor
    frozen: Tensor
    scale: Tensor

    def __init__(self, kept: Tensor, frozen: Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("kept", kept)
        self.register_buffer("frozen", frozen)
        self.register_buffer("scale", kept.new_tensor(scale, dtype=torch.float32))

    def forward(self, weight: Tensor) -> Tensor:
        return torch.where(self.kept, weight * self.scale, self.frozen)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}kept" in state:
            state.setdefault(f"{prefix}scale", self.scale)  # Format 1 left it out.
        super()._load_from_state_dict(state, prefix, *rest)


class LearnedMask(nn.Module):
    """A mask with one trained score a weight. Kept weights grow to make up for the others."""

    def __init__(self, weight: Tensor, stochastic: bool) -> None:
        super().__init__()
        self.stochastic = stochastic
        self.scores = nn.Parameter(0.1 * torch.randn_like(weight, dtype=torch.float32))

    def fixed(self) -> Mask:
        """This mask as it is in eval mode."""
        kept = self.scores > 0
        return Mask(kept, self.scores.new_zeros(()), float(_growth(kept)))

    def forward(self, weight: Tensor) -> Tensor:
        soft = self.scores.sigmoid() if self.stochastic else self.scores
        drawn = self.stochastic and self.training
        margins = soft.detach() - torch.rand_like(soft) if drawn else self.scores.detach()
        kept = margins.sign().relu_()  # Comparing and casting isn't vectorised on the CPU.
        # Straight through: the value of `kept`, with the gradient of `soft`.
        return (weight * _growth(kept) * (soft - soft.detach()).add_(kept)).to(weight.dtype)


def masks(model: nn.Module) -> dict[str, Tensor]:
    """The masks that `model` has now."""
    return {name: mask.kept for name, mask in fixed_masks(model).items()}


def bake(model: nn.Module) -> nn.Module:
    """Write the masked weights into plain layers, and drop the masks. Returns `model`."""
    for name, mask in fixed_masks(model).items():
        layer = model.get_submodule(name)
        weight = unmask(layer)
        # A new parameter, since other mask experts may share the old one.
        layer.weight = nn.Parameter(mask(weight.detach()).to(weight.dtype))
    return model


def baked_weight(layer: nn.Module, state: Mapping[str, Tensor]) -> Tensor:
    """What a masked `layer` computes with in eval mode, given its entries under `MASKED`."""
    masked = layer.get_submodule(MASKED[:-1])
    with torch.no_grad(), evaluating(masked.modules()):
        weight: Tensor = torch.func.functional_call(masked, dict(state), ())
    return weight


def fixed_masks(model: nn.Module) -> dict[str, Mask]:
    found = {name: mask_of(module) for name, module in model.named_modules()}
    return {n: m.fixed() if isinstance(m, LearnedMask) else m for n, m in found.items() if m}


def mask_of(layer: nn.Module) -> Mask | LearnedMask | None:
    if not parametrize.is_parametrized(layer, "weight"):
        return None
    last = list(layer.get_submodule(MASKED[:-1]).children())[-1]
    return last if isinstance(last, Mask | LearnedMask) else None


def put_mask(layer: nn.Module, mask: Mask | LearnedMask) -> None:
    """Mask `layer`, in place of any mask that it has."""
    unmask(layer)
    patches.apply(type(mask))
    parametrize.register_parametrization(layer, "weight", mask.train(layer.training), unsafe=True)


def unmask(layer: nn.Module) -> Tensor:
    """Take off any mask, and return the weight under it."""
    if mask_of(layer) is not None:
        # Deep copies share the class that holds the parametrized weight, and removal changes it.
        kind = type(layer)
        layer.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    return layer.get_parameter("weight")


def weight_of(layer: nn.Module) -> Tensor:
    """The weight that `layer` computes with."""
    assert isinstance(layer.weight, Tensor)
    return layer.weight.detach()


def maskable(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, nn.Module]:
    """The named layers, or else all that can have a mask."""
    every: dict[str, nn.Module] = {n: m for n, m in model.named_modules() if isinstance(m, _KINDS)}
    names = list(every if names is None else names)
    if not names or not every.keys() >= set(names):
        raise ValueError(
            f"Expected some of this model's linear and convolutional layers, {list(every)}, got "
            f"{names}"
        )
    others = {p for m in model.modules() if isinstance(m, nn.Embedding) for p in m.parameters()}
    for name in names:
        layer = every[name]
        foreign = parametrize.is_parametrized(layer, "weight") and mask_of(layer) is None
        if foreign or others.intersection(layer.parameters()):
            raise ValueError(
                f"The weight of {name!r} is tied to an embedding, or has another parametrization. "
                "Name the other layers in layers=."
            )
    return {name: every[name] for name in names}


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict` that `model` would have with its masks taken off."""
    state = model.state_dict()
    for name, layer in model.named_modules():
        if mask_of(layer) is not None:
            prefix = f"{name}.{MASKED}".lstrip(".")
            state[f"{name}.weight".lstrip(".")] = state[f"{prefix}original"]
            state = {key: tensor for key, tensor in state.items() if not key.startswith(prefix)}
    return state


def check_fit(model: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    """Raise unless `state` would load into `model` without its masks."""
    states = plain_state(model), records.upgraded(model, state)
    ours, theirs = ({key: t.shape for key, t in s.items()} for s in states)
    if odd := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
        raise ValueError(f"{source} is for another model: they differ in {', '.join(odd[:3])}")


def load_unmasked(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Take off all masks, and load `state`."""
    for layer in list(model.modules()):
        if mask_of(layer) is not None:
            unmask(layer)
    model.load_state_dict(state)


def initial_weight(initial: Mapping[str, Tensor], name: str, like: Tensor) -> Tensor:
    key = f"{name}.weight".lstrip(".")
    if key not in initial or initial[key].shape != like.shape:
        raise ValueError(
            f"initial must have {key!r} of shape {list(like.shape)}. Take it before training and "
            "masking, as copy.deepcopy(model.state_dict())."
        )
    if initial[key].data_ptr() == like.data_ptr():
        raise ValueError(
            "initial shares its memory with the model, so training has changed it too. Take it as "
            "copy.deepcopy(model.state_dict())."
        )
    return initial[key].to(like)


def _growth(kept: Tensor) -> Tensor:
    return kept.numel() / kept.sum(dtype=torch.float32).clamp(min=1)
