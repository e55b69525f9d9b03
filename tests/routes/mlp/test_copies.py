import copy

import pytest
import torch
from architectures import DENSE
from builders import DIM, Stack, assert_same, mlp, snapshot, train_step
from torch.testing import assert_close

import bidroute
from bidroute import LagrangianComputeController, calibrate, restore, set_compute, track, upcycle

every_router = pytest.mark.parametrize("router", ["bidding", "topk"])


def dense():
    return Stack(mlp(24), mlp(50))


def batches():
    return list(torch.randn(2, 256, DIM) + 2)


@every_router
@pytest.mark.parametrize(
    ("experts", "compute", "slices"), [(16, 0.25, None), (8, 0.25, 1), (16, 0.5, 4), (12, 0.25, 3)]
)
def test_it_starts_with_the_dense_outputs_on_any_input(router, experts, compute, slices):
    model, x = dense(), 3 * torch.randn(500, DIM)
    expected, options = model(x), {"num_experts": experts, "target_compute": compute}
    assert upcycle(model, batches(), **options, slices=slices, router=router) is model
    assert_close(model(x), expected, atol=1e-4, rtol=1e-4)
    assert model.layers[0][2].mixture.experts.down.shape == (experts, DIM, 24 // (slices or 4))


@every_router
def test_the_copies_gradients_add_up_to_the_dense_ones(router):
    model, x = Stack(mlp(24)), torch.randn(100, DIM)
    larger = upcycle(copy.deepcopy(model), [x], router=router)
    for each in model, larger:
        each(x).square().mean().backward()
    up = larger.layers[0][2].mixture.experts.up.grad
    assert_close(up.view(4, 4, 6, DIM).sum(1).flatten(0, 1), model.layers[0][0].weight.grad)
    assert_close(larger.embed.weight.grad, model.embed.weight.grad)


@every_router
def test_items_of_zeros_on_which_all_bids_tie_keep_the_dense_output(router):
    model, x = mlp(24), torch.randn(64, DIM)
    x[:8] = 0
    expected = model(x)
    assert_close(upcycle(model, [x], router=router)(x), expected)


def test_a_budget_above_one_copy_is_met_with_the_dense_outputs():
    model, x = Stack(mlp(24)), torch.randn(512, DIM)
    expected = model(x)
    controller = LagrangianComputeController(upcycle(model, [x], target_compute=0.3), 0.3)
    for _ in range(2):
        out = model(x)
        controller.penalty()
        controller.step()
    assert controller.compute == pytest.approx(0.3, abs=0.005)
    assert_close(out, expected)


def test_loads_start_near_even_on_features_with_a_large_mean():
    model, x = Stack(mlp(24)), torch.randn(1000, DIM) + 10
    with track(upcycle(model, [x], router="topk")) as usage:
        model(x)
    assert all(layer.loads.min() > 125 for layer in usage.layers.values())


@every_router
def test_it_trains_to_its_budget_and_is_restored(router):
    model, (x, _) = upcycle(dense(), batches(), router=router), batches()
    controller = LagrangianComputeController(model, 0.25)
    optimizer, before = torch.optim.Adam(model.parameters(), 3e-3), snapshot(model)
    for _ in range(40):
        train_step(model, controller, optimizer, x)
    assert controller.compute == pytest.approx(0.25, abs=0.015)
    assert not any(torch.equal(p, before[name]) for name, p in model.named_parameters())
    assert len(model.layers[0][2].mixture.router.weight.unique(dim=0)) == 16
    if router == "bidding":
        calibrate(model, [x])
        set_compute(model, 0.4)
    assert_same(restore(dense(), model.state_dict())(x), model(x))


@pytest.mark.parametrize(
    ("name", "router"), [("llama", "bidding"), ("gpt2", "topk"), ("t5-gated", "bidding")]
)
def test_a_transformers_model_is_saved_and_stock_loaders_refuse_it(name, router, tmp_path):
    build, draw = DENSE[name]
    model, batch = build().eval(), draw()
    expected, real = model(**batch).logits, batch["attention_mask"].bool()
    upcycle(model, [draw()], router=router)
    real = real if name != "t5-gated" else ...
    assert_close(model(**batch).logits[real], expected[real], atol=1e-4, rtol=1e-4)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    loaded = bidroute.hf.from_pretrained(tmp_path)
    assert_close(loaded(**batch).logits, model(**batch).logits)
    trained = [{n for n, p in m.named_parameters() if p.requires_grad} for m in (model, loaded)]
    assert trained[0] == trained[1]
    with pytest.raises(RuntimeError, match="mismatched"):
        type(model).from_pretrained(tmp_path)


def test_a_16_bit_model_keeps_its_dtype():
    model, x = dense().bfloat16(), torch.randn(200, DIM).bfloat16()
    expected = model(x)
    assert_close(upcycle(model, [x])(x), expected, atol=0.05, rtol=0.05)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_experts": 4}, "more than 1"),
        ({"slices": 3}, "must divide"),
        ({"router": "topk", "slices": 8}, "whole multiple"),
        ({"router": "topk", "target_compute": 0.3}, "whole multiple"),
        ({"router": "hash"}, "router must be"),
        ({"layers": ["embed"]}, "no feed-forward layer"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(options, message):
    before = snapshot(model := dense())
    with pytest.raises(ValueError, match=message):
        upcycle(model, batches(), **options)
    assert_same(snapshot(model), before)


def test_by_default_the_controller_meets_the_budget_at_once_and_items_part_slowly():
    model, x = mlp(24), torch.randn(2048, DIM)
    expected = model(x)
    controller, errors = LagrangianComputeController(upcycle(model, [x]), 0.25), []
    for step in range(250):
        out = model(x[:256] if step % 50 > 1 else x)
        controller.penalty()
        controller.step()
        if step % 50 == 1:
            assert controller.compute == pytest.approx(0.25, abs=0.01)
            errors.append(float((out - expected).detach().norm() / expected.detach().norm()))
    assert errors[0] < 0.03
    assert model[2].mixture.router.lead == 0
    with track(model) as usage:
        model(x)
    assert len(usage.layers["2.mixture"].won.sum(-1).unique()) > 1
