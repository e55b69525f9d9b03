"""Checks what a user gives a `MixtureOfExperts`, and brings it to one form."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.probes import probe
from bidroute.experts import ExpertList, Experts
from bidroute.moe.costs import Item

REMEDY = "Pass example_input (a batch of what the experts get) or costs."


def as_experts(experts: object) -> Experts:
    """`experts`, in an `ExpertList` if they are a sequence of modules."""
    if isinstance(experts, Experts):
        return experts
    if not isinstance(experts, Iterable):
        raise TypeError(
            "experts must be FeedForwardExperts, other Experts or a sequence of modules, got "
            f"{type(experts).__name__}"
        )
    modules = ExpertList(experts)
    if len(modules) == 0:
        raise ValueError("experts must hold at least one module, got none")
    return modules


def given_costs(
    costs: Sequence[float] | Tensor | str | None, num_experts: int, example: Tensor | None
) -> tuple[float, ...] | None:
    """The numbers that a user has stated, or None if the costs are to be measured."""
    if isinstance(costs, str) and checks.choice("costs", costs, ("time",)) and example is None:
        raise ValueError(
            'costs="time" needs example_input: a batch of as many items as an expert will get.'
        )
    if costs is None or isinstance(costs, str):
        return None
    values = costs.tolist() if isinstance(costs, Tensor) else costs
    if not isinstance(values, Iterable) or len(values) != num_experts:
        raise ValueError(f"costs must hold {num_experts} numbers, one an expert, got {values!r}")
    return tuple(checks.number(f"costs[{index}]", cost) for index, cost in enumerate(values))


def usual_item(
    experts: Experts,
    router: nn.Module,
    pool: nn.Module | None,
    example: Tensor | None,
    needed: bool,
) -> Item:
    """The item to measure costs on."""
    if example is None:
        dim = getattr(experts, "dim", None) or getattr(router, "dim", None)
        if dim is None and needed:
            raise ValueError(f"Cannot measure costs: the router has no attribute dim. {REMEDY}")
        return Item((dim or 1,))
    return Item.of(items_of(example, pool))


def items_of(example: Tensor, pool: nn.Module | None) -> Tensor:
    """A user's example as the batch that experts get."""
    if not isinstance(example, Tensor) or example.ndim == 0 or len(example) == 0:
        raise ValueError(f"example_input must be a batch of items, got {example!r}")
    item_dims = 1 if pool is None else probe(pool, example)[0].ndim - 1
    return example.reshape(-1, *example.shape[item_dims:])
