"""Where a converted MLP lies in its model."""

from typing import NamedTuple

from torch import nn

from bidroute.routes.route import host_of


class Places(NamedTuple):
    """The modules of a model that an MLP's hidden units pass through."""

    mlp: nn.Module  # the innermost that is called, and holds all its linear layers
    names: list[str]  # of those, within it
    slots: list[tuple[nn.Module, str]]  # their parents, and their names there
    parts: list[nn.Module]  # the linear layers, and the modules around them within it
    before: list[nn.Module]  # a hook before these would see the hidden units
    after: list[nn.Module]  # and so would one after these
    droppers: list[nn.Module]  # those whose mode may switch dropout on
    between: list[tuple[nn.Module, str, nn.Module]]  # activations and dropouts, in their places
    rates: list[tuple[nn.Dropout, float]]  # those dropouts' rates, when the MLP was converted

    @classmethod
    def of(cls, model: nn.Module, names: list[str]) -> Places:
        """For the linear layers of these names, the down projection last."""
        path = names[-1]
        while path and (
            not all(name.startswith(f"{path}.") for name in names)
            or type(model.get_submodule(path)).forward is nn.Module.forward
        ):
            path = path.rpartition(".")[0]
        mlp, names = model.get_submodule(path), [n.removeprefix(path).lstrip(".") for n in names]

        def around(name: str) -> list[nn.Module]:
            parts = name.split(".")
            return [mlp.get_submodule(".".join(parts[:end])) for end in range(1, len(parts) + 1)]

        ups, downs = [m for name in names[:-1] for m in around(name)], around(names[-1])
        parents = dict.fromkeys([mlp, *ups, *downs])
        # An activation or dropout has no parameters, and is a child of one of those.
        placed = [
            (parent, name, child)
            for parent in parents
            for name, child in parent.named_children()
            if next(child.parameters(), None) is None
        ]
        between = [child for *_, child in placed]
        rates = [(m, m.p) for m in between if isinstance(m, nn.Dropout)]
        slots = [(host_of(mlp, name), name.rpartition(".")[2]) for name in names]
        before, after = downs + between, ups + downs + between
        return cls(
            mlp, names, slots, ups + downs, before, after, [*parents, *between], placed, rates
        )


def linears_at(model: nn.Module, names: list[str]) -> list[nn.Module]:
    """The modules of these names, which a saved layer expects to be linear layers."""
    linears = [model.get_submodule(name) for name in names]
    for name, linear in zip(names, linears, strict=True):
        if getattr(getattr(linear, "weight", None), "ndim", 0) != 2 or hasattr(
            linear, "base_layer"
        ):
            raise ValueError(
                f"A converted MLP was saved at {name!r}, and this model has no plain linear layer "
                "there. Restore it before you quantise the model or add adapters."
            )
    return linears
