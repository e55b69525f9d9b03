"""A probe concludes nothing from an error of ours, or of the machine."""

import copy
import threading

import pytest
import torch
from architectures import DENSE, text
from builders import DIM, assert_same, make_layer, mlp, snapshot
from torch import nn

import bidroute
from bidroute._utils.rejections import Rejection, call_theirs

pytestmark = pytest.mark.own_device


class Raising(nn.Module):
    def forward(self, error):
        raise error


def test_a_model_may_reject_an_input_with_any_error():
    class Own(Exception):
        pass

    for error in Own(), AttributeError(), KeyError():
        with Rejection() as rejection:
            Raising()(error)
        assert rejection.error is error
    with Rejection() as by_a_function:
        call_theirs(int, "text")
    with Rejection() as by_our_layer:
        make_layer()(torch.ones(2, DIM + 1))
    with Rejection() as by_none:
        Raising()
    assert by_a_function
    assert by_our_layer
    assert not by_none


@pytest.mark.parametrize(
    "kind", [MemoryError, OSError, torch.OutOfMemoryError, FutureWarning, KeyboardInterrupt]
)
def test_trouble_of_the_machine_is_no_rejection(kind):
    with pytest.raises(kind), Rejection():
        Raising()(kind())


def test_nor_is_a_lack_of_memory_on_the_cpu():
    with pytest.raises(RuntimeError, match="allocate"), Rejection():
        call_theirs(torch.empty, 2**60, dtype=torch.uint8)


def convert(model, route, batches=1):
    options = {"target_compute": 0.8, "steps": 2, "route": route, "num_experts": 4}
    return bidroute.convert(model, [text() for _ in range(batches)], **options)


def speed_up(model, route):
    return bidroute.speed_up(
        model, [text() for _ in range(6)], 0.3, routes=[route], runtime="torch"
    )


# Each runs, for the first time, inside a probe.
@pytest.mark.parametrize("kind", [AttributeError, RuntimeError, ValueError])
@pytest.mark.parametrize(
    ("broken", "call"),
    [
        ("moe.mixture.refuse_recording", lambda m: convert(m, "experts")),
        ("moe.mixture.refuse_recording", lambda m: speed_up(m, "experts")),
        ("routes.mlp.probes._of_every_size", lambda m: convert(m, "experts")),
        ("routes.padding.pad", lambda m: convert(m, "experts")),
        ("routes.masked_calls._cut", lambda m: convert(m, "experts")),
        ("routes.masked_calls.replace", lambda m: convert(m, "tokens")),
        ("routes.tokens.blocks.Block.unwrap", lambda m: convert(m, "tokens")),
        ("routes.tokens.blocks.Block.unwrap", lambda m: speed_up(m, "tokens")),
        ("routes.tokens.costs.nested_flops", lambda m: convert(m, "tokens")),
        ("search.plan._divided", lambda m: speed_up(m, "tokens")),
        ("search.judge.answers_in", lambda m: convert(m, "experts", batches=10)),
        ("routes.mlp.slices.SlicedExperts.stacks", lambda m: convert(m, "experts")),
    ],
)
def test_an_error_in_our_own_code_surfaces_as_itself(broken, call, kind, monkeypatch):
    model, error = DENSE["roberta"][0](), kind("ours")
    before = snapshot(model)

    def fail(*_, **__):
        monkeypatch.undo()  # Only once, so that no later call makes up for a probe that hid it.
        raise error

    monkeypatch.setattr(f"bidroute.{broken}", fail)
    with pytest.raises(kind) as raised:
        call(model)
    assert raised.value is error
    assert_same(snapshot(model), before)


def test_a_typo_of_ours_on_a_module_is_not_the_models_fault(monkeypatch):
    monkeypatch.delattr(bidroute.MixtureOfExperts, "_item_shape")
    with pytest.raises(AttributeError, match="_item_shape"):
        bidroute.convert(mlp(48), [torch.randn(64, DIM)], target_compute=0.5, steps=2)


def test_a_model_that_fails_without_its_linear_layer_is_left_with_the_reason():
    class Peeking(nn.Sequential):
        def forward(self, x):
            return super().forward(x.to(self[0].weight.dtype)[:, : self[0].in_features])

    with pytest.raises(ValueError, match=r"with it replaced, the model fails.*in_features"):
        bidroute.upcycle(Peeking(*mlp(48)), [torch.randn(64, DIM)])


def test_a_model_that_cannot_be_copied_converts_unjudged(caplog):
    model = mlp(48)
    stock, model.lock = copy.deepcopy(model), threading.Lock()
    with caplog.at_level("INFO", "bidroute"):
        bidroute.convert(model, torch.randn(10, 64, DIM).unbind(), target_compute=1, steps=2)
    assert "could not be judged: cannot pickle" in caplog.text
    torch.testing.assert_close(model(x := torch.randn(4, DIM)), stock(x))
