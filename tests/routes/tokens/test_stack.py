"""How the tokens that are left get from one block to the next."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from test_token_route import CLOSE, Own, pair
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from bidroute import convert, fixed_counts, restore, set_compute, track

STEER = torch.linspace(-3, 3, 16)


@pytest.fixture
def model():
    return pair("timm")[1]


@pytest.fixture
def x():
    return torch.randn(3, 20, 16, requires_grad=True)


def stacks(model):
    return {m.stack for name, m in model.named_modules() if name.endswith("token_auction")}


def test_each_list_of_blocks_has_one_stack_also_in_copies_and_when_restored(x):
    stock = nn.Sequential(Own(), nn.Linear(16, 16), Own()).eval()
    model = convert(copy.deepcopy(stock), [x.detach()], target_compute=0.6, steps=2, route="tokens")
    others = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for other in *others, restore(stock, model.state_dict()):
        assert len(stacks(other) - stacks(model)) == 2
        assert len(stacks(other[0])) == 1
        assert_close(other(x), model(x))


def test_a_copy_of_one_block_takes_no_others_along(model):
    assert list(copy.deepcopy(model.blocks[1]).token_auction.stack.blocks) == [1]


@torch.no_grad()
def test_a_pass_leaves_nothing_on_its_tensors_or_in_the_stack(model, x):
    hidden = model.blocks[0](x)
    assert not vars(hidden)
    (stack,) = stacks(model)
    sizes = weakref.ref(stack.find(1, hidden, None).groups[0].sizes)
    model.blocks[1:](hidden)
    assert stack.find(1, hidden.clone(), None) is None
    del hidden
    gc.collect()
    assert sizes() is None


def test_passes_may_take_turns_change_threads_and_go_on_twice(model, x):
    a, b = model.blocks[0](x), model.blocks[0](x.flip(1))
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(model.blocks[1:], b).result(), model(x.flip(1)))
    for _ in range(2):
        assert_close(model.blocks[1:](a), model(x))


def test_a_copy_keeps_the_joins_beside_a_nan(model, x):
    x = x.detach().index_fill(0, torch.tensor(1), torch.nan)
    expected = model(x)
    with model.blocks[0].register_forward_hook(lambda _, args, y: y.clone()):
        assert_close(model(x), expected, equal_nan=True)


def edit(y, place, in_place):
    y = y if in_place else y.clone()
    y[0, place] += STEER
    return y


def joined_place(model, x):
    """Of a token of the first sample that another carries, after the first block."""
    with track(model) as usage:
        model(x)
    carriers = usage.layers["blocks.0.token_auction"].carriers[0]
    return int((carriers != torch.arange(len(carriers))).nonzero()[0])


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("side", ["after", "before"])
def test_an_edit_of_a_joined_token_restarts_only_its_sample(model, x, side, in_place, mode):
    place, unedited = joined_place(model, x), model(x)
    expected = copy.deepcopy(model).blocks[1:](edit(model.blocks[0](x), place, False))
    if side == "after":
        model.blocks[0].register_forward_hook(lambda _, args, y: edit(y, place, in_place))
    else:
        model.blocks[1].register_forward_pre_hook(lambda _, args: edit(args[0], place, in_place))
    with mode():
        actual = model(x)
    assert_close(actual[0], expected[0], **CLOSE)
    assert_close(actual[1:], unedited[1:], **CLOSE)


def test_a_write_between_blocks_needs_no_hook_to_be_heeded(model, x):
    place, first, rest = joined_place(model, x), model.blocks[0], model.blocks[1:]
    assert_close(rest(edit(first(x), place, True)), rest(edit(first(x), place, False)))


@pytest.mark.parametrize("in_place", [True, False])
def test_at_full_compute_an_edit_between_blocks_is_as_in_the_stock_model(x, in_place):
    stock, model, _ = pair("timm")
    set_compute(model, 1)
    for each in stock, model:
        each.blocks[0].register_forward_hook(lambda _, args, y: edit(y, 2, in_place))
    assert_close(model(x), stock(x), **CLOSE)


def gradient(blocks, x, call=lambda block, x: block(x)):
    """Of two passes, with one backward."""
    outputs, x.grad = [], None
    for y in x, x.flip(1):
        for block in blocks:
            y = call(block, y)
        outputs.append(y)
    (outputs[0] * outputs[1]).sum().backward()
    return x.grad


def offloaded(tensor):
    return tensor.detach().clone()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("together", [1, 2])
@pytest.mark.own_device
def test_an_offloading_checkpoint_repeats_its_first_pass(model, x, reentrant, together):
    expected = gradient(model.blocks, x)
    parts = [model.blocks[: 3 - together], model.blocks[3 - together :]]
    with torch.autograd.graph.saved_tensors_hooks(offloaded, offloaded):
        assert_close(gradient(parts, x, partial(checkpoint, use_reentrant=reentrant)), expected)


def test_a_second_pass_keeps_its_layout_when_a_hook_is_gone(model, x):
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    with model.blocks[1].mlp.register_forward_hook(lambda *_: None), pytest.warns(match="hook"):
        y = checkpoint(model, x, use_reentrant=False)
    with pytest.warns(match="hook"):
        assert_close(torch.autograd.grad(y.sum(), x)[0], expected, **CLOSE)


def test_a_checkpoint_around_a_compiled_block_repeats_its_first_pass(model, x):
    torch.compiler.reset()
    expected = gradient(model.blocks, x)
    model.blocks[1].compile(fullgraph=True, backend="eager")
    actual = gradient(model.blocks, x, partial(checkpoint, use_reentrant=False))
    assert_close(actual, expected, **CLOSE)


def test_the_operator_repeats_itself_in_a_graph_that_has_no_gradients(model, x):
    def call(y):
        with torch.no_grad():  # as after a graph break
            seen.append(torch.ops.bidroute.carriers(link._key, y.detach(), None))
        return y.sin()

    link, seen = model.blocks[1].token_auction.stack_link, []
    y = checkpoint(call, model.blocks[0](x), use_reentrant=False)
    model(x)
    y.sum().backward()
    assert_close(*seen)


@torch.no_grad()
def test_a_graph_with_fixed_counts_heeds_an_edit(model, x):
    torch.compiler.reset()
    blocks, x = model.blocks[:2], x.detach()
    with fixed_counts(model, [x]):
        place = joined_place(model, x)
        blocks[0].register_forward_hook(lambda _, args, y: edit(y, place, True))
        compiled = torch.compile(blocks, fullgraph=True, backend="eager")
        assert_close(compiled(x), blocks(x), **CLOSE)
