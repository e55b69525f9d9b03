"""Opens what earlier formats saved."""

from typing import Any

from bidroute.core.layer import RoutedLayer

_MOVED_TO_THE_AUCTION = "price", "boost", "dial", "calibrated"


def mixture_from_format_1(
    layer: RoutedLayer, record: dict[str, Any], state: dict[str, Any], prefix: str
) -> None:
    """Format 1 kept the costs in tensors, and the auction's state in the router."""
    record["costs"], auction = layer.record()["costs"], layer.auction
    costs = state.pop(f"{prefix}costs", None)
    # It doesn't say whether they were given. Any that differ from those measured now count as such.
    if costs is not None and costs.isfinite().all():
        ours = costs.new_tensor(layer.usual_costs)
        record["costs"] = record["costs"] if costs.allclose(ours) else costs.tolist()
    if auction is None:
        if not hasattr(layer.router, "boost"):
            state.pop(f"{prefix}router.boost", None)
        return
    if f"{prefix}router.price" not in state:
        raise ValueError(
            "This checkpoint is in format 1, and its prices were left out because they have other "
            "names now. Load it whole. A folder of torch.distributed.checkpoint needs "
            "dcp_to_torch_save first, as docs/saving.md shows."
        )
    state.pop(f"{prefix}router.costs", None)
    price = state[f"{prefix}router.price"]
    for name, buffer in auction.named_buffers():
        moved = name in _MOVED_TO_THE_AUCTION
        value = state.pop(f"{prefix}router.{name}") if moved else price.new_zeros(buffer.shape)
        state[f"{prefix}router.auction.{name}"] = value
