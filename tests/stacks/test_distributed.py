"""Real processes over gloo. One group of them runs every scenario, since starting is slow."""

from datetime import timedelta
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from builders import DIM, ROUTERS, Stack, assert_same, make_layer, make_stack, mlp
from ranks import on_ranks
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from bidroute import LagrangianComputeController, TopKRouter, calibrate, convert

pytestmark = pytest.mark.own_device
WORLD = 2
# Items on each rank, step by step. One item leaves experts idle; none leaves them all idle.
LOADS = [(16, 16), (1, 1), (20, 0), (16, 16)]
SCENARIOS = list(product(["ddp", "reentrant", "fsdp"], ROUTERS, ["stacked", "modules"]))
SCENARIOS.append(("ddp", "converted", "stacked"))
SCENARIOS += [(way, "biased", "stacked") for way in ("ddp", "fsdp")]


def converted():
    model, x = Stack(mlp(24), mlp(24)).double(), torch.randn(64, DIM, dtype=torch.float64)
    return convert(model, [x], target_compute=0.4, steps=3, num_experts=4)


def build(way, router, experts):
    torch.manual_seed(0)
    wrap = partial(checkpoint, use_reentrant=True) if way == "reentrant" else None
    if router == "biased":
        return Stack(*(make_layer(TopKRouter(DIM, 4, 2, balance_bias=True)) for _ in "ab")).double()
    if router != "converted":
        return make_stack(router, experts, wrap=wrap).double()
    return converted()


def whole(tensors):
    return {k: t.full_tensor() if isinstance(t, DTensor) else t.clone() for k, t in tensors.items()}


def train(model, forward, router, rank=None):
    target = 0.4 if router in ("bidding", "converted") else None
    z_weight = 0.1 if router == "biased" else 0
    controller = LagrangianComputeController(model, target, balance_weight=1, z_weight=z_weight)
    optimizer, history = torch.optim.SGD(model.parameters(), 0.05), []
    for loads in LOADS:
        x = torch.randn(sum(loads), DIM, dtype=torch.float64) + 1
        x = x if rank is None else x.split(loads)[rank]
        # A mean over this rank's items needs this weight to make a mean over all.
        weight = 1 if rank is None else WORLD * len(x) / sum(loads)
        optimizer.zero_grad()
        task = forward(x).square().sum() / max(x.numel(), 1)
        (weight * (task + controller.penalty())).backward()
        optimizer.step()
        controller.step()
        grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        history.append((whole(grads), whole(model.state_dict()), controller.compute))
    return history


def calibration_batches():
    return torch.randn(WORLD, 64, DIM, generator=torch.Generator().manual_seed(1)).double().unbind()


def work(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), WORLD)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=60)
    )
    results = {}
    for way, router, experts in SCENARIOS:
        model = build(way, router, experts)
        if way == "fsdp":
            for part in *model.layers, model:
                forward = fully_shard(part)
        else:
            forward = DistributedDataParallel(model)
        results[way, router, experts] = train(model, forward, router, rank)
        if way == "fsdp":
            dcp.save(get_model_state_dict(model), checkpoint_id=folder / f"{router}-{experts}")
    model = build("ddp", "bidding", "stacked")
    calibrate(model, [calibration_batches()[rank]])
    results["calibrated"] = model.state_dict()
    if rank == 0:  # The other rank makes no call that would pair with a collective.
        results["alone"] = converted().state_dict()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_ranks(WORLD, work, folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(WORLD)]


@pytest.mark.parametrize("scenario", SCENARIOS, ids="-".join)
def test_ranks_agree_and_match_one_process_on_the_joined_batch(ranks, scenario):
    model = build(*scenario)
    assert_same(ranks[0][scenario], ranks[1][scenario])
    assert_close(ranks[0][scenario], train(model, model, scenario[1]))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("router", "experts"), list(product(ROUTERS, ["stacked", "modules"])))
def test_a_sharded_checkpoint_loads_at_another_world_size(folder, ranks, router, experts):
    model = build("ddp", router, experts)
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder / f"{router}-{experts}")
    set_model_state_dict(model, state)
    assert_same(dict(model.state_dict()), ranks[0]["fsdp", router, experts][-1][1])


def test_ranks_calibrate_together(ranks):
    model = build("ddp", "bidding", "stacked")
    calibrate(model, calibration_batches())
    assert_same([rank["calibrated"] for rank in ranks], [model.state_dict()] * WORLD)


def test_one_rank_converts_alone(ranks):
    assert ranks[0]["alone"]["layers.0.2.mixture.router.auction.calibrated"] == 1
