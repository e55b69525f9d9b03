"""Spreads a model's experts over a mesh."""

from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from bidroute._utils.optimizers import retire
from bidroute._utils.tensors import gathered, sharded
from bidroute.core.layer import nested_layers, routed_layers
from bidroute.experts import FeedForwardExperts
from bidroute.experts.int8 import int8_of
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.parallel.experts import Home, ShardedExperts
from bidroute.routes.mlp.stacked import stack_all


def shard_experts[Model: nn.Module](model: Model, mesh: DeviceMesh) -> Model:
    """Give each rank an equal part of every layer's experts, in place, and return `model`.

    Each rank then runs its own items. An item goes once to each rank that holds any of its
    winners, and none is dropped. The experts' gradients are means over the mesh's ranks. For the
    other weights, wrap the model in `DistributedDataParallel` or `fully_shard` over all ranks.

    All ranks must call this, before they wrap the model and build its optimizer. The experts get
    the weights of the mesh's first rank. If it raises, the model is as it was.

    - It raises if a layer's experts don't divide evenly over the ranks, are quantised or sharded
      already, or lie inside another routed layer. It doesn't take the blocks of `hf.swap_experts`.
      A converted model gets `stack_experts` first, so call that too where you load its checkpoint
      without sharding.
    - Every rank must run every pass and its backward, with the same autocast and `no_grad`. Copies
      of the experts average their gradients in every backward pass, also under DDP's `no_sync`.
    - Under DDP, `save_pretrained` on all ranks gathers the experts. Under FSDP2, load the full
      `state_dict` into a model that isn't sharded, and save that.
    - `torch.compile` breaks its graph at each layer's experts. Second derivatives, `torch.func` and
      `GradScaler` don't work, so use bfloat16 rather than float16.
    - Experts stay on their ranks, however uneven the loads.

    Args:
        model: A module whose `MixtureOfExperts` layers all have `FeedForwardExperts`. It may be
            on the meta device.
        mesh: The ranks that share the experts. If it has two dimensions, those along the second
            share them, and the first holds copies, whose gradients are averaged.
    """
    _check_mesh(mesh)
    with ExitStack() as undo:
        stack_all(model, undo)
        layers = _shardable_layers(model, mesh.size(mesh.ndim - 1))
        undo.pop_all()
    placements = [Replicate(), Shard(0)][-mesh.ndim :]
    wholes = {p: None for layer in layers.values() for p in layer.experts.parameters()}
    shards = {
        p: nn.Parameter(distribute_tensor(p.detach(), mesh, placements), p.requires_grad)
        for p in wholes
    }
    names = [n for n, p in model.named_parameters(remove_duplicate=False) if p in shards]
    for name in names:
        owner, _, attribute = name.rpartition(".")
        parameter = model.get_parameter(name)
        setattr(model.get_submodule(owner), attribute, shards.get(parameter, parameter))
    for name, layer in layers.items():
        # The module stays the same object, with its hooks and its stated costs.
        layer.experts.__class__ = ShardedExperts
        vars(layer.experts)["home"] = Home(name, layer.router)
    retire(wholes, ExitStack())
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = partial(_save_gathered, module)
    ddp_hook()
    return model


def _save_gathered(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    """transformers cannot write the parts of a tensor. All ranks must call."""
    state = model.state_dict() if state_dict is None else state_dict
    whole = {key: gathered(t).cpu() if sharded(t) else t for key, t in state.items()}
    return type(model).save_pretrained(model, *args, state_dict=whole, **kwargs)


@cache
def ddp_hook() -> RemovableHandle:
    """Have every later `DistributedDataParallel` leave sharded experts alone.

    DDP reads names to ignore only from the very module that it wraps, which may be any module
    around the sharded one. So this hooks its taking that module. `ddp_hook().remove()` undoes it.
    """
    return nn.modules.module.register_module_module_registration_hook(_hide_from_ddp)


def _hide_from_ddp(wrapper: nn.Module, _: str, model: nn.Module | None) -> None:
    if isinstance(wrapper, DistributedDataParallel) and model is not None:
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, ShardedExperts):
                wrapper.parameters_to_ignore.update(n for n, _ in module.named_parameters(name))


def _check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"mesh must be a DeviceMesh, got {type(mesh).__name__}. Make one with "
            "torch.distributed.device_mesh.init_device_mesh."
        )
    if mesh.ndim > 2:
        raise ValueError(
            f"mesh must have 1 or 2 dimensions, got shape {list(mesh.shape)}. Pass the one that "
            'shares the experts, such as mesh["ep"].'
        )
    # A process group sorts its ranks, so items would go to the wrong experts.
    if mesh.get_coordinate() is None or (mesh.mesh.diff() < 0).any():
        raise ValueError(
            f"mesh must hold this rank, and list ranks in rising order, got {mesh.mesh.tolist()}"
        )


def _shardable_layers(model: nn.Module, ranks: int) -> dict[str, MixtureOfExperts]:
    """The mixtures in `model`, by the names that errors give them. All must be fit to shard."""
    routed = routed_layers(model)
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError("Call shard_experts before DistributedDataParallel wraps the model.")
    layers = {
        name or type(model).__name__: layer
        for name, layer in routed.items()
        if isinstance(layer, MixtureOfExperts)
    }
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has routed layers, but no MixtureOfExperts. Only that layer's "
            "experts can be sharded. Use fully_shard alone."
        )
    inside = {m for layer in routed.values() for m in layer.modules() if m is not layer}
    inside |= nested_layers(routed.values())
    for name, layer in layers.items():
        if refusal := _refusal(layer, ranks, nested=layer in inside):
            raise ValueError(f"Cannot shard the experts of {name}: {refusal}")
    return layers


def _refusal(layer: MixtureOfExperts, ranks: int, nested: bool) -> str | None:
    experts, count = layer.experts, layer.num_experts
    if isinstance(experts, ShardedExperts):
        return "they are sharded already. Call shard_experts once."
    if any(isinstance(p, DTensor) for p in experts.parameters()):
        return "they are DTensors already. Call shard_experts before fully_shard."
    if type(experts) is not FeedForwardExperts:
        return (
            f"they are {type(experts).__name__}, and only plain FeedForwardExperts can be sharded. "
            "Build the layer with those, or use fully_shard alone."
        )
    if int8_of(experts) is not None:
        return "they are in int8. Shard the model without quantize_experts."
    if nested:
        return (
            "it lies inside another routed layer, which may run it on some ranks and not on "
            "others. Use fully_shard alone."
        )
    if count % ranks:
        sizes = [size for size in range(1, count + 1) if count % size == 0]
        return (
            f"{count} experts don't divide over {ranks} ranks. Give the layer a multiple of "
            f"{ranks} experts, or the mesh one of the sizes {sizes}."
        )
    return None
