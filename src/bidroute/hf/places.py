"""Finds where saved layers belong in a model that may have another head, or be only one tower.

Names alone would be a guess: CLIP's towers have the same ones. So a few entries of each saved
weight are compared, which shows which weight is which, and that none has changed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain, takewhile

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from bidroute._utils import quantizers
from bidroute._utils.tensors import take
from bidroute.checkpoint import records
from bidroute.checkpoint.records import State, absolute, prefixed, relative, under
from bidroute.hf.offload import stored

# For each weight, its shape and then some of its entries.
Samples = dict[str, list[float]]
_ENTRIES = 16
_DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16


def sample(weight: Tensor, dtype: torch.dtype = torch.float64) -> list[float]:
    """The shape of `weight`, and entries from all over it."""
    places = torch.arange(_ENTRIES, device=weight.device) * (weight.numel() - 1) // (_ENTRIES - 1)
    return [*weight.shape, *take(weight.detach(), places).cpu().to(dtype).nan_to_num().tolist()]


def transformers_model(holder: object) -> PreTrainedModel:
    """The one transformers model in a module, or in an object such as a pipeline."""

    def within(module: object) -> set[PreTrainedModel]:
        if isinstance(module, PreTrainedModel):
            return {module}
        children = module.children() if isinstance(module, nn.Module) else ()
        return {model for child in children for model in within(child)}

    found = within(holder if isinstance(holder, nn.Module) else getattr(holder, "model", None))
    if len(found) != 1:
        raise ValueError(
            f"Expected one transformers model, and this {type(holder).__name__} holds "
            f"{len(found)}. Pass the one that the folder is for."
        )
    return found.pop()


def locate(model: nn.Module, samples: Samples, hosts: Iterable[str]) -> dict[str, str]:
    """The names in `model` of saved modules, leaving out those in parts that it doesn't have."""
    savers = defaultdict(set)
    for name, saved in samples.items():
        for dtype in _DTYPES:
            entries = torch.tensor(saved[-_ENTRIES:], dtype=torch.float64, device="cpu")
            savers[(*saved[:-_ENTRIES], *sample(entries, dtype)[1:])].add(name)
    ours = {
        name: sample(stored(model, name))
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.is_floating_point() and weight.numel() and not quantizers.made(weight)
    }
    found = {name: savers[tuple(entries)] for name, entries in ours.items()}
    votes = Counter(_prefixes(saved, name) for name in found for saved in found[name])
    old, new = votes.most_common(1)[0][0] if votes else ("", "")

    moved = {new + n.removeprefix(old): n for n in samples if n.startswith(old)}
    for name in sorted(moved.keys() & ours.keys()):
        alike = ours[name][:-_ENTRIES] == samples[moved[name]][:-_ENTRIES]
        if alike and moved[name] not in found[name]:
            raise ValueError(
                f"The routing was saved for other weights: {name} differs. Restore it before you "
                "change the model. If another model was saved over this one, convert that anew."
            )
    return _place(model, hosts, old, new, found)


def _place(
    model: nn.Module, hosts: Iterable[str], old: str, new: str, found: Mapping[str, set[str]]
) -> dict[str, str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    present = {saved: name for name, names in found.items() if len(names) == 1 for saved in names}
    places = {}
    for host in hosts:
        prefix = f"{host}." if host else ""
        if prefix.startswith(old) and (name := (new + prefix.removeprefix(old))[:-1]) in modules:
            places[host] = name
        elif f"{host}.weight" in present:  # Releases of transformers rename modules.
            places[host] = present[f"{host}.weight"].rpartition(".")[0]
        elif any(name.startswith(prefix) for name in present):
            raise ValueError(
                f"This {type(model).__name__} has the weights of {host!r} under other names. Load "
                "the folder with the class and the version of transformers that saved it."
            )
    return places


def _prefixes(saved: str, ours: str) -> tuple[str, str]:
    """What comes before the parts that two names end with."""
    a, b = saved.split("."), ours.split(".")
    pairs = zip(reversed(a), reversed(b), strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    old, new = ("".join(f"{part}." for part in each[: len(each) - shared]) for each in (a, b))
    return old, new


def relocated(model: nn.Module, state: State, samples: Samples) -> dict[str, Tensor]:
    """The entries of the added layers that `model` has a place for, under their names there."""
    found = records.read_all(state)
    hosts = {name: name.rpartition(".")[0] for name in found}
    needs = {
        name: [host, *(absolute(each, host) for each in found[name].get("needs", ()))]
        for name, host in hosts.items()
    }
    places = locate(model, samples, chain(*needs.values()))
    moved: dict[str, Tensor] = {}
    for name, needed in needs.items():
        if not places.keys() >= set(needed):
            continue
        (host, *others), own = (places[each] for each in needed), under(state, f"{name}.")
        now = [relative(each, host) for each in others]
        if now != found[name].get("needs", []):
            # The modules are laid out anew, so it is unknown which takes the mask. Padding runs.
            own[records.KEY] = records.amended(own[records.KEY], needs=now, mask=None)
        moved |= prefixed(f"{host}.{name.rpartition('.')[2]}.".lstrip("."), own)
    if not moved:
        raise ValueError(
            f"None of the saved routed layers, {list(found)[:3]}, belongs in this "
            f"{type(model).__name__}. Use it as it is, or load the part that has them."
        )
    return moved
