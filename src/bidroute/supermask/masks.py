"""Masks as parametrizations of a layer's weights."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from bidroute._torch import Module, tree_leaves
from bidroute._utils.probes import evaluating
from bidroute.checkpoint.recorded import upgraded
from bidroute.supermask.weights import Weight, all_weights, named_weights


class _Baked(Module):
    """A mask that also saves its weight's value in eval mode, under the stock name.

    A stock loader then gives the model as it computes. A masked model ignores that entry.
    """

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        original = state[f"{prefix.removesuffix('0.')}original"]
        with torch.no_grad(), evaluating([self]):
            state[self._derived(prefix)[0]] = self.forward(original.detach())

    def _derived(self, prefix: str) -> list[str]:
        layer, _, attribute = prefix.rpartition("parametrizations.")
        return [layer + attribute.removesuffix(".0.")]


class Mask(_Baked):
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
        # Exact at 0 and 1, and unlike `where` it is vectorised on the CPU.
        return self.frozen.to(weight).lerp(weight * self.scale, self.kept.to(weight))

    def _before_loading(self, state: dict[str, Any], prefix: str) -> None:
        if f"{prefix}kept" in state:
            state.setdefault(f"{prefix}scale", self.scale)  # Format 1 left it out.


class LearnedMask(_Baked):
    """A mask with one trained score a weight. Kept weights grow to make up for the others."""

    def __init__(self, weight: Tensor, stochastic: bool, start: float = 0.0) -> None:
        super().__init__()
        self.stochastic = stochastic
        # A drawn mask needs no spread. A trace of one keeps eval mode from starting out empty.
        spread = 1e-3 if stochastic else 0.1
        self.scores = nn.Parameter(start + spread * torch.randn_like(weight, dtype=torch.float32))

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
        through = (soft - soft.detach()).add_(kept)
        # In the paper's form the scores also feel that keeping one weight shrinks the others.
        return (weight * (_growth(through if self.stochastic else kept) * through)).to(weight.dtype)


def masks(model: nn.Module) -> dict[str, Tensor]:
    """The masks that `model` has now."""
    return {weight.name: mask.kept for weight, mask in fixed_masks(model).items()}


def bake(model: nn.Module) -> nn.Module:
    """Write the masked weights into plain layers, and drop the masks. Returns `model`."""
    for weight, mask in fixed_masks(model).items():
        plain = unmask(weight).detach()
        # A new parameter, since other mask experts may share the old one.
        setattr(weight.layer, weight.attribute, nn.Parameter(mask(plain).to(plain.dtype)))
    return model


def fixed_masks(model: nn.Module) -> dict[Weight, Mask]:
    found = {weight: mask_of(weight) for weight in all_weights(model)}
    return {w: m.fixed() if isinstance(m, LearnedMask) else m for w, m in found.items() if m}


def mask_of(weight: Weight) -> Mask | LearnedMask | None:
    if weight.parametrizations is None:
        return None
    last = list(weight.parametrizations.children())[-1]
    return last if isinstance(last, Mask | LearnedMask) else None


def put_mask(weight: Weight, mask: Mask | LearnedMask) -> None:
    """Mask `weight`, in place of any mask that it has."""
    unmask(weight)
    _, layer, attribute = weight
    _own_class(layer)
    parametrize.register_parametrization(layer, attribute, mask.train(layer.training), unsafe=True)
    if isinstance(layer, nn.RNNBase):  # On the made-up class, which goes with the last mask.
        type(layer).__deepcopy__ = _copy_rnn  # type: ignore[attr-defined]


def unmask(weight: Weight) -> Tensor:
    """Take off any mask, and return the parameter under it."""
    _, layer, attribute = weight
    if mask_of(weight) is not None:
        _own_class(layer)
        parametrize.remove_parametrizations(layer, attribute, leave_parametrized=False)
    return layer.get_parameter(attribute)


def maskable(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, Weight]:
    """The named weights, or else all that get a mask by default."""
    weights = named_weights(model, names)
    for name, weight in weights.items():
        if weight.parametrizations is not None and mask_of(weight) is None:
            raise ValueError(
                f"The weight of {name!r} has another parametrization. Name the other layers in "
                "layers=."
            )
    return weights


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict` that `model` would have with its masks taken off."""
    state = model.state_dict()
    for weight in filter(mask_of, all_weights(model)):
        state[weight.key] = state[f"{weight.prefix}original"]
        state = {key: t for key, t in state.items() if not key.startswith(weight.prefix)}
    return state


def check_fit(model: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    """Raise unless `state` would load into `model` without its masks."""
    states = plain_state(model), upgraded(model, state)
    ours, theirs = ({key: t.shape for key, t in s.items()} for s in states)
    if odd := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
        raise ValueError(f"{source} is for another model: they differ in {', '.join(odd[:3])}")


def load_unmasked(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Take off all masks, and load `state`."""
    for weight in list(filter(mask_of, all_weights(model))):
        unmask(weight)
    model.load_state_dict(state)


def initial_weight(initial: Mapping[str, Tensor], key: str, like: Tensor) -> Tensor:
    layer, dot, attribute = key.rpartition(".")
    masked = f"{layer}{dot}parametrizations.{attribute}.original" in initial
    if masked or key not in initial or initial[key].shape != like.shape:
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


def _own_class(layer: nn.Module) -> None:
    """Deep copies share the class that holds a parametrized weight, and masking changes it."""
    if parametrize.is_parametrized(layer):
        kind = type(layer)
        layer.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))


def _copy_rnn(layer: nn.RNNBase, memo: dict[int, Any]) -> nn.RNNBase:
    """An RNN keeps its last masked weights with their graph, which `deepcopy` would refuse."""
    kept = (each for each in tree_leaves(vars(layer)) if isinstance(each, Tensor))
    memo |= {id(weight): weight.detach() for weight in kept if not weight.is_leaf}
    other = memo[id(layer)] = object.__new__(type(layer))
    vars(other).update(copy.deepcopy(vars(layer), memo))
    return other


def _growth(kept: Tensor) -> Tensor:
    return kept.numel() / kept.sum(dtype=torch.float32).clamp(min=1)
