"""Expert parallelism: each rank holds some of a layer's experts, and items travel to them."""

from bidroute.parallel.optimizers import clip_grad_norm_, parameter_groups
from bidroute.parallel.sharding import shard_experts

__all__ = ["clip_grad_norm_", "parameter_groups", "shard_experts"]
