import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peft
import pytest
import torch
from architectures import DENSE, text
from builders import DIM, assert_same, make_layer, make_stack, snapshot
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from bidroute import bind_mask, budget, calibrate, convert, set_compute
from bidroute.pricing import dial

X = partial(torch.randn, 4, 16, DIM)
BUDGETS = [0.25, 0.3, 0.61, 1.0]


def calibrated(model=None):
    model = make_stack() if model is None else model
    calibrate(model, [X() for _ in range(4)])
    return model


def answer_at(model, compute, *inputs):
    set_compute(twin := copy.deepcopy(model), compute)
    return twin(*inputs)


@pytest.mark.parametrize("experts", ["stacked", "modules"])
def test_a_block_gives_what_set_compute_gives_and_nests_and_leaves_the_default(experts):
    model, x = calibrated(make_stack(experts=experts)), X()
    default, before = model(x), snapshot(model)
    for compute in BUDGETS:
        with budget(model, compute):
            with budget(model, 0.5):
                assert_same(model(x), answer_at(model, 0.5, x))
            assert_same(model(x), answer_at(model, compute, x))
    assert_same((model(x), snapshot(model)), (default, before))


@pytest.mark.parametrize("padded", [False, True])
def test_each_sample_can_have_its_own_budget(padded):
    model, x = calibrated(bind_mask(make_stack())), X()
    mask = torch.rand(4, 16) < 0.7 if padded else None
    with budget(model, torch.tensor(BUDGETS, dtype=torch.float64)):
        together = model(x, mask)
    for sample, compute in enumerate(BUDGETS):
        assert_close(together[sample], answer_at(model, compute, x, mask)[sample])


def test_samples_are_found_in_torchs_length_first_layout():
    model, x = nn.TransformerEncoderLayer(DIM, 2, 48).eval(), torch.randn(8, 4, DIM)
    convert(model, [x], target_compute=0.5, steps=3)
    with budget(model, torch.tensor(BUDGETS, dtype=torch.float64)):
        together = model(x)
    for sample, compute in enumerate(BUDGETS):
        assert_close(together[:, sample], answer_at(model, compute, x)[:, sample])


@pytest.mark.parametrize("beams", [1, 3])
def test_budgets_hold_in_generate(beams):
    model = convert(DENSE["llama"][0]().eval(), [text()], target_compute=0.5, steps=3)
    prompts = text()["input_ids"][:2]
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "pad_token_id": 0, "num_beams": beams}
    with budget(model, torch.tensor([0.125, 1.0])):
        together = model.generate(prompts, **options)
    for sample, compute in enumerate([0.125, 1.0]):
        set_compute(model, compute)
        assert_same(together[sample], model.generate(prompts, **options)[sample])


def test_threads_and_tasks_each_have_their_own_budget():
    model, x = calibrated(), X()
    expected, barrier = [answer_at(model, c, x) for c in BUDGETS], threading.Barrier(len(BUDGETS))

    def in_thread(compute):
        with budget(model, compute):
            barrier.wait(30)
            return model(x)

    async def in_task(compute):
        with budget(model, compute):
            await asyncio.sleep(0)
            return model(x)

    async def main():
        return await asyncio.gather(*map(in_task, BUDGETS))

    with ThreadPoolExecutor(len(BUDGETS)) as pool:
        assert_close(list(pool.map(in_thread, BUDGETS)), expected)
    assert_same(asyncio.run(main()), expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_that_would_lose_the_budget_is_refused(reentrant):
    model = calibrated(make_stack(wrap=partial(checkpoint, use_reentrant=reentrant)))
    with budget(model, 0.3), pytest.raises(RuntimeError, match="Switch checkpointing off"):
        model(X())


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (0.1, "from 0.25 to 1"),
        ("half", "must be a number"),
        (torch.tensor([0.5, 2, 0.5, 0.5]), "from 0 to 1, got 2"),
        (torch.ones(4, 16), "one budget a sample"),
        (torch.ones(3), r"3 samples, .* \[4, 16\]"),
    ],
)
def test_a_bad_budget_is_named(compute, message):
    model = calibrated()
    with pytest.raises((TypeError, ValueError), match=message), budget(model, compute):
        model(X())


def test_nested_layers_take_only_one_budget():
    model = calibrated(make_layer(experts=[make_layer() for _ in range(4)]))
    with pytest.raises(ValueError, match="Pass one number"):
        budget(model, torch.ones(4))


def one_small_step(model):
    model(X()).square().mean().backward()
    torch.optim.AdamW(model.parameters(), 1e-4).step()


@pytest.mark.parametrize("turn", [set_compute, budget])
@pytest.mark.parametrize(
    "change",
    [
        one_small_step,
        lambda model: model.layers[1].router.weight.data.mul_(1.1),
        lambda model: model.embed.bias.data.neg_(),
        lambda model: model.bfloat16().embed.weight.data.mul_(2),
        lambda model: setattr(model.layers[0], "experts", make_layer().experts),
        lambda model: model.load_state_dict(dict(make_stack().named_parameters()), strict=False),
    ],
)
def test_a_dial_that_the_weights_have_outgrown_says_so(turn, change, monkeypatch):
    monkeypatch.setattr(dial, "_PATIENCE", 0)
    turn(model := calibrated(), 0.5)
    change(model)
    with pytest.raises(RuntimeError, match="weights have changed"):
        turn(model, 0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("seed", range(3))
def test_a_cast_of_the_model_or_its_state_keeps_the_dial(dtype, seed):
    torch.manual_seed(seed)
    model = calibrated(make_stack(depth=12))
    set_compute(model, 0.5)
    twin, expected = make_stack(depth=12), model.layers[0].router.price.clone()
    twin.load_state_dict({name: t.to(dtype) for name, t in model.state_dict().items()})
    for each in twin, model.to(dtype):
        set_compute(each, 0.5)
        assert_close(each.layers[0].router.price, expected, atol=0, rtol=0.01)


def test_the_dial_turns_through_a_wrapper_or_a_part():
    model, x = calibrated(), X()
    expected = answer_at(model, 0.4, x)
    for handle in nn.Sequential(model, nn.Linear(DIM, 2)), model.layers:
        with budget(handle, 0.4):
            assert_same(model(x), expected)


def test_items_that_may_be_length_first_are_not_guessed():
    model = calibrated()
    with budget(model, torch.tensor([0.3, 0.9])), pytest.raises(ValueError, match="batch_first"):
        model(torch.randn(8, 2, DIM))


def test_an_adapter_outdates_the_dial_only_once_it_has_trained():
    model = peft.get_peft_model(calibrated(), peft.LoraConfig(r=2, target_modules=["embed"]))
    set_compute(model, 0.5)
    one_small_step(model)
    with pytest.raises(RuntimeError, match="weights have changed"):
        set_compute(model, 0.5)
