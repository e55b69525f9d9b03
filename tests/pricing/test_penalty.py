import gc
import warnings
from functools import partial

import pytest
import torch
from builders import (
    DIM,
    Stack,
    assert_same,
    every_layer,
    gradients,
    make_layer,
    make_stack,
    snapshot,
)
from tiers import further
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from bidroute import LagrangianComputeController, track


def run(router, experts, parts=1, wrap=None, between=lambda model: None):
    """Three steps on lopsided data, with a scaled loss. Returns all that they produce."""
    torch.manual_seed(0)
    model = make_stack(router, experts, wrap=wrap).double()
    target = 0.45 if router == "bidding" else None
    controller = LagrangianComputeController(model, target, balance_weight=1, compute_weight=1)
    penalties = []
    with track(model) as usage:
        for batch in torch.randn(3, 48, DIM, dtype=torch.float64) + 1:
            model.zero_grad()
            penalties.append(0)
            for x in batch.chunk(parts):
                loss = model(x).square().mean()
                between(model)
                penalty = controller.penalty()
                (7 * (loss + penalty) / parts).backward()
                penalties[-1] += penalty.item() / parts
            controller.step()
    figures = penalties, gradients(model), snapshot(model), controller.compute
    return figures, usage.flops


@every_layer
def test_micro_batches_add_up_to_one_large_batch(router, experts):
    parts, whole = run(router, experts, parts=4), run(router, experts)
    assert_close(parts, whole)
    assert_same(parts[0][2], whole[0][2])


def keep_products(_, operator, *args, **kwargs):
    keep = operator in (torch.ops.aten.mm.default, torch.ops.bidroute.feed_forward.default)
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


@every_layer
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": partial(create_selective_checkpoint_contexts, keep_products),
        },
    ],
)
def test_checkpointing_counts_nothing_twice_and_loses_no_gradient(router, experts, options):
    assert_close(run(router, experts, 2, partial(checkpoint, **options)), run(router, experts, 2))


@every_layer
def test_eval_passes_count_nothing(router, experts):
    def evaluate(model):
        model.eval()(torch.ones(99, DIM, dtype=torch.float64))
        model.train()

    assert_same(run(router, experts, between=evaluate)[0], run(router, experts)[0])


@every_layer
def test_a_layer_called_twice_counts_twice(router, experts):
    layer, x = make_layer(router, experts), torch.randn(32, DIM) + 1
    model = Stack(layer, layer)
    controller = LagrangianComputeController(model)
    with track(model) as usage:
        model(x)
    controller.penalty()
    controller.step()
    assert usage.layers["layers.0"].items == 64
    assert controller.compute == pytest.approx(usage.compute, rel=1e-4)


def test_two_passes_can_share_one_penalty():
    results, x = [], torch.randn(2, 32, DIM) + 1
    for passes in x, [x.flatten(0, 1)]:
        torch.manual_seed(0)
        model = make_stack()
        controller = LagrangianComputeController(model, compute_weight=1)
        (0 * sum(model(part).sum() for part in passes) + controller.penalty()).backward()
        results.append(gradients(model))
    assert_close(*results)
    assert results[0]["layers.0.router.weight"].any()


def test_a_pass_whose_backward_had_no_penalty_does_not_break_the_next():
    model, x = make_stack(), torch.randn(8, DIM)
    controller = LagrangianComputeController(model)
    earlier = model(x).sum()
    earlier.backward()
    (model(x).sum() + controller.penalty()).backward()
    assert all(g.isfinite().all() for g in gradients(model).values())


def live_tensors():
    gc.collect()
    return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())


@pytest.mark.parametrize(
    ("calls", "warning"),
    [
        ("backward penalty step", None),
        ("backward step", "penalty"),
        ("backward penalty", "step"),
        ("backward", "penalty"),
        ("", "penalty"),
    ],
)
@pytest.mark.parametrize(
    ("router", "experts"), [("bidding", "stacked"), *further(("topk", "modules"))]
)
def test_memory_is_flat_and_a_forgotten_call_gets_one_warning(router, experts, calls, warning):
    model, x = make_layer(router, experts, count=3), torch.randn(4, DIM)
    controller, counts = LagrangianComputeController(model), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index in range(650):  # The warning comes at 600.
            loss = model(x).sum() + (controller.penalty() if "penalty" in calls else 0)
            if "backward" in calls:
                loss.backward()
            if "step" in calls:
                controller.step()
            del loss
            if index in (9, 649):
                counts.append(live_tensors())
    assert counts[1] <= counts[0]
    assert [str(w.message).split("()")[0] for w in caught] == [f"controller.{warning}"] * bool(
        warning
    )


def test_a_forgotten_step_is_noticed_within_a_few_updates(recwarn):
    model = make_layer()
    controller = LagrangianComputeController(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        (model(torch.randn(4, DIM)).sum() + controller.penalty()).backward()
        optimizer.step()
    assert "step() is not being called" in str(recwarn.pop().message)


WRAPS = [None, *(partial(checkpoint, use_reentrant=each) for each in (True, False))]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_passes_without_gradients_count_nothing(wrap, mode):
    def look(model):
        with mode():
            model(torch.ones(99, DIM, dtype=torch.float64))

    assert_same(
        run("bidding", "stacked", wrap=wrap, between=look)[0],
        run("bidding", "stacked", wrap=wrap)[0],
    )


def test_a_look_at_the_penalty_leaves_it_for_the_loss():
    controller = LagrangianComputeController(layer := make_layer())
    out = layer(torch.randn(9, DIM))
    with torch.no_grad():
        logged = controller.penalty()
    assert_same(controller.penalty().detach(), logged)
    assert logged > 0
    assert out.requires_grad


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("task_first", [False, True])
def test_a_penalty_that_cannot_reach_the_routers_raises(compiled, task_first):
    model = make_stack(wrap=None if compiled else WRAPS[1])
    controller = LagrangianComputeController(model)
    forward = torch.compile(model, backend="aot_eager") if compiled else model
    task, penalty = forward(torch.randn(9, DIM)).sum(), controller.penalty()
    if task_first:
        task.backward()
    else:
        penalty.backward()
    with pytest.raises(RuntimeError, match="Add the penalty to the task loss"):
        penalty.backward() if task_first else controller.step()
