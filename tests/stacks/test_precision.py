from functools import partial

import pytest
import torch
from builders import (
    DIM,
    assert_same,
    every_layer,
    gradients,
    make_layer,
    make_stack,
    mlp,
    train_step,
)
from torch.testing import assert_close

from bidroute import LagrangianComputeController, budget, calibrate, convert, track


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_casting_the_model_leaves_prices_and_balance_exact(router, experts, dtype):
    layer = make_layer(router, experts, shared=mlp(3))
    controller = LagrangianComputeController(layer, lambda_compute=1.2345678)
    buffers = {name: t.clone() for name, t in layer.named_buffers()}
    assert_same(dict(layer.to(dtype).named_buffers()), buffers)
    out = layer(torch.randn(9, DIM, dtype=dtype))
    (out.sum() + controller.penalty()).backward()
    controller.step()
    assert out.dtype == dtype
    state = *layer.router.buffers(), layer.costs, controller.state_dict()["loads"]
    assert {t.dtype for t in state} == {torch.float32}


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_a_linears_dtype_and_the_same_routing(router, experts, dtype):
    layer, x = make_layer(router, experts, shared=mlp(3)), torch.randn(200, DIM)
    expected, routing = layer(x, return_routing=True)
    with torch.autocast(torch.get_default_device().type, dtype):
        out, cast = layer(x, return_routing=True)
        assert layer(x[:0]).dtype == out.dtype == dtype
    assert_same(cast, routing)
    assert_close(out.float(), expected, atol=0.05, rtol=0.05)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_huge_inputs_stay_finite(router, experts, dtype):
    layer = make_layer(router, experts).to(dtype)
    controller = LagrangianComputeController(
        layer, 0.5 if router == "bidding" else None, compute_weight=1
    )
    for _ in range(3):
        out = layer(1e4 * torch.randn(64, DIM).sign().to(dtype))
        (out.float().mean() + controller.penalty()).backward()
        controller.step()
    assert all(t.isfinite().all() for t in [out, *gradients(layer).values(), *layer.buffers()])


@every_layer
def test_a_grad_scaler_scales_the_penalty_and_may_skip_steps(router, experts):
    results, x = [], torch.randn(64, DIM) + 1
    for scale in 2.0**10, 2.0**12:
        torch.manual_seed(0)
        model = make_stack(router, experts)
        controller = LagrangianComputeController(model, balance_weight=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=scale)
        for batch in x, x * torch.inf, x:
            with torch.autocast(torch.get_default_device().type, torch.float16):
                loss = model(batch).float().square().mean() + controller.penalty()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            controller.step()
        assert scaler.get_scale() == scale / 2
        results.append(model.state_dict())
    assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("experts", ["stacked", "modules"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_every_call_works_under_another_default_dtype(experts, dtype, request):
    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(dtype)
    model, x = make_stack(experts=experts, count=8), torch.randn(1024, DIM)
    controller = LagrangianComputeController(model, 0.4, lambda_compute=1.2345678)
    assert controller.lambda_compute == pytest.approx(1.2345678)
    for _ in range(10):
        train_step(model, controller, torch.optim.SGD(model.parameters(), 0.01), x)
    assert controller.compute == pytest.approx(0.4, rel=0.05)
    calibrate(model, [x])
    converted = convert(mlp(48), [x], target_compute=0.5, steps=4)
    for each in model, converted:
        with budget(each, 0.3), track(each) as usage:
            each(x)
        assert usage.compute == pytest.approx(0.3, rel=0.02)
