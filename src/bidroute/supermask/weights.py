"""Which weights of a model can have a mask, and what a set of masks calls them."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

# Every matrix of these layers is masked by default.
_KINDS = (
    nn.Linear,
    nn.Bilinear,
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RNNCellBase,
)
_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag


class Weight(NamedTuple):
    """A parameter of a layer, with or without a mask."""

    path: str
    layer: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        """In a set of masks: the layer's name for its `weight`, and else the parameter's."""
        return self.path if self.attribute == "weight" else self.key

    @property
    def key(self) -> str:
        """In the `state_dict` of the model without masks."""
        return f"{self.path}.{self.attribute}".lstrip(".")

    @property
    def prefix(self) -> str:
        """Of its keys in the `state_dict` of the masked model."""
        return f"{self.path}.parametrizations.{self.attribute}.".lstrip(".")

    @property
    def parametrizations(self) -> nn.Module | None:
        if not parametrize.is_parametrized(self.layer, self.attribute):
            return None
        return self.layer.get_submodule(f"parametrizations.{self.attribute}")

    @property
    def stored(self) -> Tensor:
        """The parameter under any parametrizations."""
        if self.parametrizations is None:
            return self.layer.get_parameter(self.attribute)
        return next(self.parametrizations.parameters())

    @property
    def value(self) -> Tensor:
        """What the layer computes with."""
        value: Tensor = getattr(self.layer, self.attribute)
        return value.detach()


def weights_of(layer: nn.Module, path: str = "") -> Iterator[Weight]:
    """The layer's own parameters, with those that are parametrized."""
    plain = [name for name, _ in layer.named_parameters(recurse=False, remove_duplicate=False)]
    for attribute in *plain, *getattr(layer, "parametrizations", ()):
        yield Weight(path, layer, attribute)


def all_weights(model: nn.Module) -> Iterator[Weight]:
    for path, layer in model.named_modules():
        if "parametrizations" not in path.split("."):
            yield from weights_of(layer, path)


def named_weights(model: nn.Module, names: Iterable[str] | None) -> dict[str, Weight]:
    """The named matrices. Without names, the usual ones, with a warning about any others."""
    every = {w.name: w for w in all_weights(model) if _is_usual(w) or _is_matrix(w)}
    chosen = [n for n, w in every.items() if _is_usual(w)] if names is None else list(names)
    if not chosen or not every.keys() >= set(chosen):
        raise ValueError(
            f"Expected some of this model's weight matrices, {list(every)}, got {chosen}. "
            "Name them in layers=."
        )
    weights = {name: every[name] for name in chosen}
    holders = Counter(w.stored for w in every.values())
    embeddings = {w.stored for w in every.values() if isinstance(w.layer, _EMBEDDINGS)}
    for name, weight in weights.items():
        if weight.stored in embeddings and holders[weight.stored] > 1:
            raise ValueError(
                f"The weight of {name!r} is tied to an embedding. Name the other layers in layers=."
            )
    if names is None and (left := [name for name in every if name not in weights]):
        more = f" and {len(left) - 8} more" if len(left) > 8 else ""
        warnings.warn(
            f"These matrices stay dense: {left[:8]}{more}. To mask them, or to go without this "
            "warning, name all that you want masked in layers=.",
            stacklevel=4,
        )
    return weights


def _is_usual(weight: Weight) -> bool:
    # GPT-2's linear layers are transformers' Conv1D, which the core doesn't import.
    linear = any(kind.__name__ == "Conv1D" for kind in type(weight.layer).__mro__)
    return (linear or isinstance(weight.layer, _KINDS)) and "weight" in weight.attribute


def _is_matrix(weight: Weight) -> bool:
    stored = weight.stored
    wide = not nn.parameter.is_lazy(stored) and sum(size > 1 for size in stored.shape) > 1
    return wide and "bias" not in weight.attribute
