import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from architectures import DENSE
from builders import DIM, ROUTERS, Stack, every_output, gradients, make_layer, make_stack
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bidroute import (
    BiddingRouter,
    LagrangianComputeController,
    Routing,
    TopKRouter,
    bind_mask,
    convert,
    replay,
    track,
    upcycle,
)
from bidroute.routers import overruled

reentrant, non_reentrant = (partial(checkpoint, use_reentrant=each) for each in (True, False))
saving_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
CHECKPOINTS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "selective": partial(non_reentrant, context_fn=saving_products),
    "nested": partial(non_reentrant, non_reentrant),
    "reentrant inside": partial(non_reentrant, reentrant),
    "reentrant outside": partial(reentrant, non_reentrant),
}


class OwnRouter(nn.Linear):
    dim = DIM

    def forward(self, x, recorded=None):
        bids = super().forward(x).sigmoid()
        won = overruled(bids > 0.5, recorded)
        return Routing(bids, won, bids * won)


def softmax_weights(logits, won, norm):
    weights = logits.softmax(-1) * won
    return weights / norm(weights)[:, None]


# Each router, and its weights for given logits and winners.
WEIGHTS = {
    "bidding": (
        ROUTERS["bidding"],
        partial(softmax_weights, norm=lambda w: (w.square().sum(-1) + 1 / 16).sqrt() / 1.2),
    ),
    "topk": (ROUTERS["topk"], partial(softmax_weights, norm=lambda w: w.sum(-1))),
    "dense": (ROUTERS["dense"], lambda logits, won: logits.softmax(-1)),
    "deepseek": (
        partial(TopKRouter, k=2, scores="sigmoid", renormalize=False, groups=2, top_groups=1),
        lambda logits, won: logits.sigmoid() * won,
    ),
    "own": (partial(OwnRouter, bias=False), lambda logits, won: logits.sigmoid() * won),
}


def recorded(model, *calls):
    """Track these calls, and then give the routers other weights."""
    with torch.inference_mode(), track(model) as usage:
        for call in calls:
            model(*call) if isinstance(call, tuple) else model(call)
    return drifted(model, usage)


def drifted(model, usage):
    for name, parameter in model.named_parameters():
        if "router" in name:
            nn.init.normal_(parameter, std=0.3)
    return usage


def winners(usage):
    return [layer.won for layer in usage.layers.values()]


@pytest.mark.parametrize("router", WEIGHTS)
def test_recorded_winners_run_with_live_weights_and_gradients(router):
    build, weigh = WEIGHTS[router]
    layer, x = make_layer(build(DIM, 4)), torch.randn(30, DIM)
    usage = recorded(layer, x)
    with replay(layer, usage):
        out = layer(x)
    weights = weigh(x @ layer.router.weight.T, usage.layers[""].won)
    expected = (weights[..., None] * every_output(layer.experts, x)).sum(1)
    assert_close(out, expected)
    grads = (torch.autograd.grad(y.square().sum(), [*layer.parameters()]) for y in (out, expected))
    assert_close(*grads, atol=1e-4, rtol=1e-4)
    assert torch.allclose(layer(x), out) == (router == "dense")


def test_value_bids_and_nested_layers_repeat_too():
    inner = make_layer(BiddingRouter(DIM, 4, bids="value"))
    inner.router.price.fill_(1)
    model = make_layer(experts=[inner, nn.Linear(DIM, DIM)], count=2)
    usage = recorded(model, x := torch.randn(30, DIM))
    with replay(model, usage), track(model) as again:
        model(x)
    assert_close(winners(again), winners(usage))


def two_replays_and_a_live_pass(wrap, prepare=lambda model: model, shared=True):
    """One backward pass, after the block and in another thread."""
    torch.manual_seed(0)
    first, second = make_layer("bidding"), make_layer("topk")
    model = Stack(first, second, *([nn.Sequential(first, first)] if shared else []))
    bind_mask(model, batch_first=True)
    calls = [(torch.randn(3, 5, DIM), torch.rand(3, 5) > 0.3) for _ in range(2)]
    usage, model.wrap = recorded(model, *calls), wrap
    controller, run = LagrangianComputeController(model, balance_weight=1), prepare(model)
    with replay(model, usage):
        outputs = [run(*call) for call in calls]
    outputs.append(run(*calls[0]))
    loss = torch.stack(outputs).square().mean() + controller.penalty()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    return outputs, gradients(model)


@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_each_checkpoint_reruns_with_the_winners_of_its_own_pass(wrap):
    assert_close(two_replays_and_a_live_pass(CHECKPOINTS[wrap]), two_replays_and_a_live_pass(None))


@pytest.mark.parametrize("wrap", [None, non_reentrant])
def test_a_compiled_graph_replays(wrap):
    torch.compiler.reset()
    compile = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_close(
        two_replays_and_a_live_pass(wrap, compile, shared=False),
        two_replays_and_a_live_pass(None, shared=False),
    )


def test_rows_replay_part_of_a_batch_on_a_copy_of_the_model():
    model, x = make_stack(), torch.randn(6, 5, DIM)
    usage, other = recorded(model, x), copy.deepcopy(model)
    for rows in slice(2, 4), [5, 0, 1]:
        with replay(other, usage, rows=rows), track(other) as again:
            other(x[rows])
        assert_close(winners(again), [won[rows] for won in winners(usage)])


def test_one_pass_repeats_a_generate_call_with_padding_on_the_left():
    build, batch = DENSE["llama"]
    model = upcycle(build().eval(), [batch()], num_experts=8)
    prompt, mask = torch.randint(3, 30, (3, 6)), torch.arange(6) >= torch.tensor([[0], [4], [2]])
    with track(model) as usage:
        tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=4, min_new_tokens=4)
    drifted(model, usage)
    mask = nn.functional.pad(mask, (0, 4), value=True)
    for length in 9, 10:
        with replay(model, usage), track(model) as again:
            model(tokens[:, :length], attention_mask=mask[:, :length])
        for ours, theirs in zip(again.layers.values(), usage.layers.values(), strict=True):
            calls = torch.cat([call.won for call in theirs._calls], 1)
            assert torch.equal(ours.won[:, :9], calls)
            assert torch.equal(ours.won.any(-1), mask[:, :length])
    with pytest.raises(ValueError, match="padding on the same side"), replay(model, usage):
        model(tokens, attention_mask=mask.flip(1))


@pytest.mark.parametrize("shape", [(4, 7), (4, 5), (3, 6), (6, 4), (24,)])
def test_a_record_of_another_shape_raises(shape):
    usage = recorded(model := make_stack(), torch.randn(4, 6, DIM))
    with pytest.raises(ValueError, match=r"layers.0 got items .*\[4, 6\]"), replay(model, usage):
        model(torch.randn(*shape, DIM))


def test_a_record_is_used_once_in_a_block_and_only_in_its_thread():
    usage = recorded(model := make_stack(), x := torch.randn(9, DIM))
    live = model(x)
    with replay(model, usage), ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(model, x).result(), live)
        model(x)
        with pytest.raises(ValueError, match="no call left"):
            model(x)


def test_what_cannot_be_replayed_is_refused_at_once():
    class Deaf(OwnRouter):
        def forward(self, x):
            return super().forward(x)

    build, batch = DENSE["vit"]
    tokens = convert(build(), [batch()], target_compute=0.8, route="tokens", steps=2)
    deaf, x = make_layer(Deaf(DIM, 4)), torch.randn(9, DIM)
    for model, usage, message in [
        (make_layer(count=5), recorded(make_layer(), x), "another model"),
        (make_layer("topk"), recorded(make_layer("dense"), x), "4 winners .* can have 2"),
        (deaf, recorded(deaf, x), "recorded=None"),
        (tokens, recorded(tokens), "TokenAuction cannot repeat"),
    ]:
        with pytest.raises(ValueError, match=message), replay(model, usage):
            pass
