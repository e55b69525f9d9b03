"""What each rank runs. With no mesh, the same code is the one process that they must match."""

from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from builders import DIM, Stack, make_layer, make_stack, mlp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import bidroute
from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts
from bidroute.parallel import clip_grad_norm_, parameter_groups, shard_experts

EXPERTS, MAX_NORM = 8, 0.05
# Items on each rank, step by step. In the last, a rank's items are all padding, and win nothing.
LOADS = [(9, 16, 5, 12), (1, 1, 1, 1), (20, 0, 0, 3), (8, 8, 8, 8)]
WRAPS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "checkpoint": partial(checkpoint, use_reentrant=False),
}
# The mesh's shape, what averages the other weights, and the model.
SCENARIOS = [
    *(((1, 2), "ddp", kind) for kind in ("bidding", "topk", "dense", "converted", *WRAPS)),
    ((1, 2), "fsdp", "bidding"),
    *(((1, 4), "ddp", kind) for kind in ("bidding", "topk")),
    *(((2, 2), way, kind) for way in ("ddp", "fsdp") for kind in ("bidding", "checkpoint")),
]


class Padded(Stack):
    """Takes an item whose first feature is zero as padding."""

    def forward(self, x):
        real, x = x[:, 0] != 0, self.embed(x)
        for layer in self.layers:
            run = partial(layer, mask=real) if isinstance(layer, MixtureOfExperts) else layer
            x = x + (self.wrap(run, x) if self.wrap else run(x))
        return x


def build(kind="bidding", seed=0):
    torch.manual_seed(seed)
    if kind == "converted":
        model, x = Stack(mlp(24)).double(), torch.randn(64, DIM).double()
        return bidroute.convert(model, [x], target_compute=0.4, steps=2, num_experts=4)
    router = "bidding" if kind in WRAPS else kind
    layers = [make_layer(router, count=EXPERTS, shared=shared) for shared in (None, mlp(4))]
    return Padded(*layers, wrap=WRAPS.get(kind)).double()


def spread(model, mesh, way):
    """Shard and wrap `model` as the docs say, and return what to call."""
    if way == "ddp":
        return DistributedDataParallel(
            shard_experts(model, mesh if mesh.size(0) > 1 else mesh["ep"])
        )
    shard_experts(model, mesh["ep"])
    for layer in model.layers:
        fully_shard(layer.experts, mesh=mesh["dp"])
        fully_shard(layer)
    return fully_shard(model)


def whole(tensors):
    return {
        name: t.detach().full_tensor() if isinstance(t, DTensor) else t.detach().clone()
        for name, t in tensors.items()
    }


def joined(x):
    """All ranks' items, in order."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, x.detach())
    return torch.cat(parts)


def items(count, seed=1):
    return torch.randn(count, DIM, generator=torch.Generator().manual_seed(seed)).double() + 1


def adam(model):
    return torch.optim.AdamW(parameter_groups(model), 0.01, eps=1e-3, fused=True)


def train(model, forward, optimizer, kind, world, rank=None):
    target = None if kind in ("topk", "dense") else 0.4
    controller = bidroute.LagrangianComputeController(model, target, balance_weight=1)
    clip, history = nn.utils.clip_grad_norm_ if rank is None else clip_grad_norm_, []
    for step, loads in enumerate(loads[:world] for loads in LOADS):
        x = items(sum(loads), step)
        if step == len(LOADS) - 1 and kind != "converted":
            x[: loads[0], 0] = 0
        mine = x if rank is None else x.split(loads)[rank]
        optimizer.zero_grad()
        out = forward(mine)
        # A mean over this rank's real items needs this weight to make a mean over all.
        share = (mine[:, 0] != 0).sum().item() / (x[:, 0] != 0).sum().item()
        loss = out.square().sum() / x.numel() + share * controller.penalty().double()
        (loss if rank is None else world * loss).backward()
        grads = whole({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
        norm = clip(model.parameters(), MAX_NORM)
        optimizer.step()
        controller.step()
        history.append(
            {
                "outputs": out.detach() if rank is None else joined(out),
                "gradients": grads,
                "norm": norm,
                "weights": whole(model.state_dict()),
                "price": (controller.lambda_compute if target else 0, controller.compute),
            }
        )
    return history


def training(meshes, rank, folder, scenario):
    shape, way, kind = scenario
    model = build(kind)
    forward, optimizer = spread(model, meshes[shape], way), adam(model)
    history = train(model, forward, optimizer, kind, dist.get_world_size(), rank)
    if kind == "bidding":
        dcp.save(saved_state(model, optimizer), checkpoint_id=folder / name_of(scenario))
    stacks = optimizer.param_groups[1]["params"]
    held = [t for p in stacks for t in (p, *optimizer.state[p].values())]
    shares = {t.to_local().untyped_storage().nbytes() / t.nbytes for t in held if t.ndim}
    return {"history": history, "shares": shares, "state": everything(model, optimizer)}


def name_of(scenario):
    return "{0[0]}x{0[1]}-{1}-{2}".format(*scenario)


def saved_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def everything(model, optimizer):
    moments = {name: whole(optimizer.state[p]) for name, p in model.named_parameters()}
    return whole(model.state_dict()), moments


def resume(model, path):
    optimizer = adam(model)
    state = saved_state(model, optimizer)
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return everything(model, optimizer)


def resuming(meshes, rank, folder, scenario, way):
    model = build(seed=1)
    spread(model, meshes[1, 2], way)
    return resume(model, folder / name_of(scenario))


def winners(pattern, world):
    """Inputs of bare experts for each rank: x, won and weights."""
    generator = torch.Generator().manual_seed(2)
    x = torch.randn(world, 10, DIM, generator=generator).double()
    weights = torch.rand(world, 10, EXPERTS, generator=generator).double()
    won = torch.rand(world, 10, EXPERTS, generator=generator) < torch.linspace(0, 1, 10)[:, None]
    if pattern == "idle experts":
        won[..., 2:] = False
    elif pattern == "a rank wins nothing":
        won[0], x[0] = False, torch.nan
    elif pattern == "nothing wins":
        won[:] = False
    return x, won, weights


PATTERNS = ["none to all", "idle experts", "a rank wins nothing", "nothing wins"]


def bare_layer():
    torch.manual_seed(0)
    experts = FeedForwardExperts(DIM, 8, EXPERTS, bias=True, out_dim=5)
    return MixtureOfExperts(experts, BiddingRouter(DIM, EXPERTS)).double()


def counting(meshes, rank, folder, pattern):
    world = dist.get_world_size()
    experts = shard_experts(bare_layer(), meshes[1, world]["ep"]).experts
    x, won, weights = (t[rank] for t in winners(pattern, world))
    exchange, sent = dist.all_to_all_single, []

    def counted(arrived, rows, received, splits, group):
        sent.append((sum(splits) - splits[rank]) * rows.shape[1] * rows.itemsize)
        return exchange(arrived, rows, received, splits, group)

    with mock.patch.object(dist, "all_to_all_single", counted):
        out = experts(x.requires_grad_(), won, weights.requires_grad_())
        forward = sum(sent)
        out.sin().sum().backward()
    grads = whole({name: p.grad for name, p in experts.named_parameters()})
    values = joined(out), joined(x.grad), joined(weights.grad), grads
    return {"values": values, "bytes": (forward, sum(sent) - forward)}


def prepared(meshes, model):
    return model if meshes is None else shard_experts(model, meshes[1, 2]["ep"])


def own(x, rank):
    """An uneven part of `x` for each of two ranks."""
    return x if rank is None else x.tensor_split([len(x) // 3])[rank]


def gathered(x, rank):
    return x.detach() if rank is None else joined(x)


def dial(meshes, rank, folder):
    model, x = prepared(meshes, build()), own(items(96), rank)
    bidroute.calibrate(model, [x])
    bidroute.set_compute(model, 0.3)
    with torch.inference_mode(), bidroute.track(model) as usage, bidroute.budget(model, 0.5):
        out = model(x)
    return whole(model.state_dict()), gathered(out, rank), gathered(usage.item_flops, rank)


def tracking_on_one_rank(meshes, rank, folder):
    model, x = prepared(meshes, build()), own(items(12), rank)
    with nullcontext() if rank == 1 else bidroute.track(model) as usage:
        out = model(x)
    if rank != 1:  # None of this may wait for the other rank.
        assert usage.compute > 0
        assert model.layers[0].experts.measure(x) == model.layers[0].costs.tolist()
    return gathered(out, rank), [layer.costs for layer in model.layers]


def autocast(meshes, rank, folder):
    layer, x = prepared(meshes, bare_layer().float()), own(items(24).float(), rank)
    layer.experts.kernel = "torch"  # Each rank would compile the fused one.
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    (out.float().sum() * (1 if rank is None else 2)).backward()
    return gathered(out, rank), whole({"up": layer.experts.up.grad})


def whole_samples(meshes, rank, folder):
    layer, x = prepared(meshes, bare_layer()), own(items(36).view(12, 3, DIM), rank)
    with torch.no_grad():
        return gathered(layer(x, route_on=x.mean(1)), rank)


def input_gradient_on_one_rank(meshes, rank, folder):
    layer, x = prepared(meshes, bare_layer().requires_grad_(False)), own(items(12), rank).clone()
    layer(x.requires_grad_(rank != 1)).square().sum().backward()
    return x.grad[:4] if rank is None else joined(x.grad if rank == 0 else x[:0])


def tied_experts(meshes, rank, folder):
    torch.manual_seed(0)
    first = make_layer()
    model = prepared(meshes, Stack(first, make_layer(experts=first.experts), first).double())
    forward = model if rank is None else DistributedDataParallel(model)
    (forward(own(items(12), rank)).square().sum() * (1 if rank is None else 2)).backward()
    return whole({name: p.grad for name, p in model.named_parameters()})


def upcycled_inside_another_module(meshes, rank, folder):
    torch.manual_seed(0)
    model = nn.Sequential(bidroute.upcycle(Stack(mlp(24)).double(), [items(64)]))
    prepared(meshes, model[0])
    forward = model if rank is None else DistributedDataParallel(model)
    (forward(own(items(12), rank)).square().sum() * (1 if rank is None else 2)).backward()
    return whole({name: p.grad for name, p in model.named_parameters()})


def compiled(meshes, rank, folder):
    layer, x = prepared(meshes, bare_layer()), own(items(12), rank)
    out = (
        layer(x)
        if rank is None
        else torch.compile(DistributedDataParallel(layer), backend="eager")(x)
    )
    (out.sum() * (1 if rank is None else 2)).backward()
    return gathered(out, rank), whole({"up": layer.experts.up.grad})


def largest_gradient(meshes, rank, folder):
    model = build()
    forward = model if rank is None else spread(model, meshes[1, 2], "ddp")
    (forward(own(items(12), rank)).sum() * (1 if rank is None else 2)).backward()
    clip = nn.utils.clip_grad_norm_ if rank is None else clip_grad_norm_
    return [clip(model.parameters(), torch.inf, norm_type) for norm_type in (torch.inf, 1)]


FEATURES = [
    dial,
    tracking_on_one_rank,
    whole_samples,
    input_gradient_on_one_rank,
    tied_experts,
    upcycled_inside_another_module,
    compiled,
    largest_gradient,
]


def upcycled_llama():
    from architectures import DENSE  # Only this case pays for importing transformers.

    torch.manual_seed(0)
    build, draw = DENSE["llama"]
    return bidroute.upcycle(build().eval(), [draw()])


def saving_pretrained(meshes, rank, folder):
    model = upcycled_llama()
    whole = {name: p.detach().clone() for name, p in model.named_parameters()}
    prepared(meshes, model).save_pretrained(folder / "llama")
    return whole


def from_meta(meshes, rank, folder):
    with torch.device("meta"):
        model = make_stack(count=EXPERTS)
    if meshes is not None:
        spread(model, meshes[2, 2], "fsdp")
    experts = model.to_empty(device="cpu").layers[0].experts
    torch.manual_seed(0)
    experts.reset_parameters()
    return whole(experts.state_dict())


def message(action):
    try:
        action()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return "no error"


def refusals(meshes, rank, folder):
    mesh, found = meshes[1, 2]["ep"], {}
    cases = {
        "indivisible": (Stack(make_layer(), make_layer(count=3)), mesh),
        "list": (Stack(make_layer(), make_layer(experts="modules")), mesh),
        "nested": (Stack(make_layer(shared=make_layer())), mesh),
        "int8": (bidroute.quantize_experts(make_stack()), mesh),
        "twice": (Stack(make_layer(), shard_experts(make_layer(), mesh)), mesh),
        "after fsdp": (fully_shard(make_stack()), mesh),
        "after ddp": (DistributedDataParallel(make_stack()), mesh),
        "no layers": (mlp(4), mesh),
        "no mesh": (make_stack(), dist.group.WORLD),
        "three dimensions": (make_stack(), init_device_mesh("cpu", (1, 1, 2))),
        "falling ranks": (make_stack(), DeviceMesh("cpu", [1, 0])),
    }
    for name, (model, given) in cases.items():

        def parts(model=model):
            return [*map(type, model.modules()), *map(id, model.parameters()), *vars(model)]

        before = parts()
        found[name] = message(partial(shard_experts, model, given)), parts() == before
    return found


def mistakes(meshes, rank, folder):
    mesh, x = meshes[2, 2], items(8, rank)
    model = shard_experts(build(), mesh["ep"])

    def one_rank_without_gradients():
        with torch.set_grad_enabled(rank % 2 == 0):
            model(x)

    def fsdp_on_one_dimension():
        model = fully_shard(shard_experts(build(), mesh["ep"]), mesh=mesh["dp"])
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model(x)

    def ddp_first():
        wrapper = DistributedDataParallel(build())
        shard_experts(wrapper.module, mesh)
        wrapper(x)

    def second_derivative():
        torch.autograd.grad(model(x).sum(), model.embed.weight, create_graph=True)

    return {
        "other layers": message(lambda: model.layers[rank % 2](x)),
        "no_grad": message(one_rank_without_gradients),
        "calibrate": message(lambda: bidroute.calibrate(model, [x] * (1 + rank))),
        "second derivative": message(second_derivative),
        "fsdp on one dimension": message(fsdp_on_one_dimension),
        "ddp first": message(ddp_first),
        "copies under ddp": message(lambda: DistributedDataParallel(model)(x)),
    }


SAVED = [s for s in SCENARIOS if s[0] != (1, 2) and s[2] == "bidding"]


def cases(world):
    """Each is a function, and its own arguments."""
    yield from ((training, s) for s in SCENARIOS if s[0][0] * s[0][1] == world)
    yield from ((counting, pattern) for pattern in PATTERNS)
    if world == 4:
        yield from [(from_meta,), (mistakes,)]
    else:
        yield from ((resuming, scenario, scenario[1]) for scenario in SAVED)
        yield from ((case,) for case in (*FEATURES, autocast, refusals, saving_pretrained))


def work(rank, world, folder):
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(str(folder / f"store{world}"), world), timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    meshes = {
        shape: init_device_mesh("cpu", shape, mesh_dim_names=("dp", "ep"))
        for shape in [(1, world), (2, 2)][: world // 2]
    }
    for group in (group for mesh in meshes.values() for group in mesh.get_all_groups()):
        dist.distributed_c10d._set_pg_timeout(timeout, group)
    results = {}
    for case, *arguments in cases(world):
        results[(case.__name__, *arguments)] = case(meshes, rank, folder, *arguments)
    torch.save(results, folder / f"{world}-{rank}.pt")
    dist.destroy_process_group()
