from functools import partial

import pytest
import torch
from builders import DIM, ROUTERS, gradients, make_layer, make_stack, mlp, snapshot
from tiers import further
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from bidroute import LagrangianComputeController, bind_mask, budget, calibrate, set_compute, track


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def train(router, prepare, wrap=None):
    torch.manual_seed(0)
    model = make_stack(router, wrap=wrap)
    target = 0.4 if router == "bidding" else None
    controller = LagrangianComputeController(model, target, balance_weight=1, compute_weight=1)
    forward, results = prepare(model), []
    for items in 40, 23, 57:
        x = torch.randn(items, DIM) + 1
        torch._dynamo.mark_dynamic(x, 0)
        model.zero_grad()
        loss = 3 * (forward(x).square().mean() + controller.penalty())
        loss.backward()
        controller.step()
        results.append((loss, gradients(model), snapshot(model), controller.compute))
    return results


@pytest.mark.parametrize(
    ("router", "backend"), [*((r, "aot_eager") for r in ROUTERS), *further(("bidding", "inductor"))]
)
def test_one_full_graph_serves_every_routing_price_and_batch_size(router, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = train(router, partial(torch.compile, fullgraph=True, backend=counter))
    assert_close(compiled, train(router, lambda model: model), atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


def test_checkpointing_inside_a_compiled_graph_counts_once():
    compile = partial(torch.compile, fullgraph=True, backend="aot_eager")
    compiled = train("bidding", compile, partial(checkpoint, use_reentrant=False))
    assert_close(compiled, train("bidding", lambda model: model))


def test_checkpointed_layers_share_one_compiled_graph():
    counter = CompileCounterWithBackend("aot_eager")

    def compile_layers(model):
        for layer in model.layers:
            layer.compile(fullgraph=True, backend=counter)
        return model

    compiled = train("topk", compile_layers, partial(checkpoint, use_reentrant=False))
    assert_close(compiled, train("topk", lambda model: model))
    assert counter.frame_count == 2  # for the first batch size, and for any


def test_a_bound_mask_and_track_work_in_a_full_graph():
    model = bind_mask(make_stack())
    compiled, results = torch.compile(model, fullgraph=True, backend="aot_eager"), []
    x, mask = torch.randn(3, 9, DIM), torch.rand(3, 9) < 0.5
    for forward in compiled, model:
        with track(model) as usage:
            results.append((forward(x, mask), forward(x, ~mask), usage.item_flops))
    assert_close(*results)


def test_turning_the_dial_does_not_recompile():
    layer, x, counter = (
        make_layer().eval(),
        torch.randn(64, DIM),
        CompileCounterWithBackend("eager"),
    )
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    calibrate(layer, [x])
    for compute in 0.3, 0.6, 1:
        set_compute(layer, compute)
        assert_close(compiled(x), layer(x))
        for own in 0.4, torch.rand(64) * 0.7 + 0.3:
            with budget(layer, own):
                assert_close(compiled(x), layer(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("router", ROUTERS)
def test_export_keeps_routing_and_batch_size_dynamic(router):
    layer, x = make_layer(router, shared=mlp(3)).eval(), torch.randn(31, DIM)
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(layer, (torch.zeros(4, DIM),), dynamic_shapes=shapes)
    assert_close(program.module()(x), layer(x))


def test_a_budget_is_refused_where_a_compiled_checkpoint_would_lose_it():
    model, x = make_stack(wrap=partial(checkpoint, use_reentrant=False)), torch.randn(64, DIM)
    calibrate(model, [x])
    with budget(model, 0.3):
        loss = torch.compile(model, fullgraph=True, backend="aot_eager")(x).sum()
    with pytest.raises(RuntimeError, match="Switch checkpointing off"):
        loss.backward()
