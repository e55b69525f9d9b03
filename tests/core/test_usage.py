import asyncio

import pytest
import torch
from builders import DIM, Stack, every_layer, make_layer, make_stack, mlp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bidroute import BiddingRouter, MixtureOfExperts, track


def counted(model, *args, **kwargs):
    with FlopCounterMode(display=False) as counter, track(model) as usage:
        model(*args, **kwargs)
    return usage, counter.get_total_flops()


@every_layer
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.own_device
def test_flops_agree_with_torchs_counter(router, experts, masked):
    layer, mask = make_layer(router, experts, shared=mlp(5)), torch.rand(5, 9) < 0.7
    usage, expected = counted(layer, torch.randn(5, 9, DIM), mask=mask if masked else None)
    items = mask.sum() if masked else 45
    assert usage.flops == expected == usage.item_flops.sum()
    assert usage.layers[""].items == items
    assert usage.router_flops == items * 2 * DIM * 4
    assert usage.shared_flops == items * 4 * DIM * 5


@pytest.mark.parametrize("side", [8, 13])
def test_flops_follow_the_size_of_a_sample(side):
    pool = nn.Sequential(nn.Conv2d(3, DIM, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    experts = [nn.Conv2d(3, 4, size, padding="same") for size in (1, 3)]
    router = BiddingRouter(DIM, 2, bids="value")
    layer = MixtureOfExperts(experts, router, pool=pool, example_input=torch.zeros(2, 3, 8, 8))
    usage, expected = counted(layer, torch.randn(6, 3, side, side))
    assert usage.flops == expected


def test_a_transformer_layer_as_expert_is_not_free():
    experts = [nn.TransformerEncoderLayer(DIM, 2, 16, batch_first=True) for _ in range(4)]
    layer = make_layer(experts=experts, example_input=torch.zeros(1, 5, DIM))
    assert layer.costs.min() >= 2 * DIM * (4 * DIM + 2 * 16)


def test_top_k_of_equal_experts_is_k_over_e():
    usage, _ = counted(make_stack("topk", count=8), torch.randn(10, DIM))
    assert usage.compute == 0.25
    assert [line.split()[0] for line in str(usage).splitlines()[1:]] == [*usage.layers, "total"]


def test_each_item_is_billed_for_its_own_winners():
    layer, x = make_layer(experts="modules"), torch.randn(6, 5, DIM)
    with track(layer) as usage:
        won = torch.cat([layer(part, return_routing=True)[1].won for part in x.split(4)])
    layer(x)
    assert torch.equal(usage.layers[""].won, won.view(6, 5, 4))
    assert torch.equal(usage.layers[""].loads, won.sum(0))
    assert torch.equal(usage.item_flops.flatten(), (won * layer.costs).sum(1).cpu() + 2 * DIM * 4)


def test_layers_that_saw_different_items_cannot_be_summed_by_item():
    model = Stack(make_layer(), make_layer())
    with track(model) as usage:
        model.layers[0](torch.randn(3, DIM))
        model.layers[1](torch.randn(4, DIM))
    with pytest.raises(ValueError, match="different items"):
        _ = usage.item_flops


def test_no_pass_counts_as_nothing():
    with track(make_stack()) as usage:
        pass
    assert (usage.compute, usage.flops, len(usage.item_flops)) == (0, 0, 0)
    assert "total" in str(usage)


@pytest.mark.parametrize("place", ["expert", "shared"])
def test_nested_layers_count_once(place):
    inner = [nn.Sequential(nn.Linear(DIM, DIM), make_layer(count=3)) for _ in range(4)]
    model = make_layer(experts=inner) if place == "expert" else make_layer(shared=inner[0])
    usage, expected = counted(model, x := torch.randn(200, DIM))
    assert usage.flops == expected
    for module in model.modules():
        if isinstance(module, BiddingRouter):
            module.price.zero_()
    full, _ = counted(model, x)
    assert (full.compute, full.dense_flops) == (1, usage.dense_flops)


def test_each_asyncio_task_counts_its_own_passes():
    layer = make_layer()

    async def serve(items):
        with track(layer) as usage:
            await asyncio.sleep(0)
            layer(torch.randn(items, DIM))
            await asyncio.sleep(0)
        return usage.layers[""].items

    async def main():
        return await asyncio.gather(serve(3), serve(5))

    assert asyncio.run(main()) == [3, 5]
