"""A converted MLP stays the stock one, for whoever saves it, looks inside or trains it."""

import copy
import warnings
from contextlib import nullcontext

import peft
import pytest
import torch
import torch.distributed.checkpoint.state_dict as dcp
from architectures import DENSE, text
from builders import assert_same, snapshot
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.nn.utils import prune
from torch.testing import assert_close

import bidroute
from bidroute import convert, set_compute, stack_experts, track, upcycle

pytestmark = pytest.mark.filterwarnings("ignore:A converted MLP runs every unit")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
X = torch.randn(256, 16, generator=torch.Generator().manual_seed(0), device="cpu")
X = X.to(torch.get_default_device())


def mlp(hidden=96):
    return nn.Sequential(nn.Linear(16, hidden), nn.GELU(), nn.Linear(hidden, 16))


def converted(stock, batch=X, compute=0.5, **options):
    model = convert(copy.deepcopy(stock).eval(), [batch], target_compute=0.7, steps=2, **options)
    set_compute(model, compute)
    return model


# The test models have 50 hidden units, which 5 experts divide and 24 don't.
every_layout = pytest.mark.parametrize("num_experts", [5, 24], ids=["views", "spare places"])
every_mlp = pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "phi3"])


@every_mlp
@every_layout
def test_the_state_dict_is_the_stock_one_and_the_routing(name, num_experts):
    build, draw = DENSE[name]
    stock, batch = build().eval(), draw()
    model = converted(stock, draw(), num_experts=num_experts)
    dense = build().eval()
    keys = dense.load_state_dict(model.state_dict(), strict=False)
    assert not keys.missing_keys
    assert all(".mixture." in key for key in keys.unexpected_keys)
    assert_close(dense(**batch)[0], stock(**batch)[0], **CLOSE)
    trained = [[n for n, p in m.named_parameters() if p.requires_grad] for m in (model, stock)]
    assert trained[0] == trained[1]
    assert dcp.get_model_state_dict(model).keys() == model.state_dict().keys()


@every_mlp
@every_layout
def test_gradients_at_full_compute_are_the_stock_models(name, num_experts):
    build, draw = DENSE[name]
    stock, batch, grads = build().eval(), draw(), []
    for each in converted(stock, draw(), 1, num_experts=num_experts, mask=None), stock:
        weights = [p for p in each.parameters() if p.requires_grad]
        found = torch.autograd.grad(each(**batch)[0].sin().mean(), weights, materialize_grads=True)
        grads.append([grad.flatten().sort().values for grad in found])  # in any order of units
    assert_close(*grads, **CLOSE)


def test_a_write_into_the_state_dict_reaches_the_experts_as_an_ema_needs():
    model = converted(mlp(), compute=1)
    for key, tensor in model.state_dict().items():
        if key in ("0.weight", "2.weight"):
            tensor.mul_(2)
    assert_close(model(X), bidroute.stock_model(model)(X), **CLOSE)
    assert model[2].mixture.experts.up.data_ptr() == model[0].weight.data_ptr()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adafactor])
def test_an_optimizer_from_before_goes_on_as_on_the_stock_model(kind):
    models = [model := mlp(), copy.deepcopy(model)]
    optimizers = [kind(each.parameters(), 0.01) for each in models]

    def step():
        for each, optimizer in zip(models, optimizers, strict=True):
            each(X).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    step()
    set_compute(convert(model, [X], target_compute=0.5, steps=2), 1)
    step()
    step()
    assert_close(models[0](X), models[1](X), **CLOSE)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: upcycle(model, [X]),
        lambda model: stack_experts(convert(model, [X], target_compute=0.5, steps=2)),
        lambda model: bidroute.restore(model, upcycle(mlp(), [X]).state_dict()),
    ],
    ids=["upcycle", "stack_experts", "restore"],
)
def test_an_optimizer_from_before_the_weights_were_replaced_raises(change):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    change(model)(X).sum().backward()
    with pytest.raises(RuntimeError, match="Build the optimizer after"):
        optimizer.step()
    torch.optim.SGD(model.parameters(), 0.1).step()


def test_a_failed_change_leaves_an_optimizer_as_it_was():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    state = upcycle(mlp(), [X]).state_dict() | {"extra": X}
    with pytest.raises(ValueError, match="differs"):
        bidroute.restore(model, state)
    before = snapshot(model)
    optimizer.step()
    assert_same(snapshot(model), before)


@every_layout
@pytest.mark.parametrize("place", ["intermediate", "intermediate.dense", "output.dense"])
def test_a_hook_sees_the_hidden_units_and_changes_no_output(place, num_experts):
    model, batch, seen = converted(DENSE["bert"][0](), text(), num_experts=num_experts), text(), []
    stock, expected = bidroute.stock_model(model), model(**batch)[0]
    for each in model, stock:
        module = each.encoder.layer[0].get_submodule(place)
        if place == "output.dense":
            module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        else:
            module.register_forward_hook(lambda _, args, out: seen.append(out))
    with pytest.warns(UserWarning, match="a hook looks at its hidden units"):
        assert_close(model(**batch)[0], expected, **CLOSE)
    stock(**batch)
    assert_close(*seen)


def test_a_hook_after_the_down_projection_may_read_its_input():
    model, seen = converted(mlp()), []
    model[2].register_forward_hook(lambda _, args, out: seen.append(args[0]))
    model(X)
    assert_close(seen[0], model[1](model[0](X)))


def test_a_hook_can_steer_a_hidden_unit():
    model = converted(stock := mlp(), compute=1)
    for each in model, stock:
        each[1].register_forward_hook(lambda _, args, out: out.index_fill(-1, torch.tensor(3), 9))
    assert_close(model(X), stock(X), **CLOSE)


def test_a_hook_on_units_that_stacked_experts_lack_raises():
    model = upcycle(mlp(), [X])
    with model[1].register_forward_hook(print), pytest.raises(ValueError, match="none to show"):
        model(X)


def test_linear_layers_that_are_called_alone_are_the_stock_ones():
    model, hidden = converted(stock := mlp()), torch.randn(7, 96)
    assert_close(model[2](hidden), stock[2](hidden))
    assert_close(model[0](X), stock[0](X))
    assert_close(model[2](model[1](model[0](X))), model(X), **CLOSE)


def test_hidden_states_of_transformers_keep_the_fast_way():
    model = converted(DENSE["bert"][0](), text())
    with warnings.catch_warnings(action="error"):
        assert len(model(**text(), output_hidden_states=True).hidden_states) == 3


def test_pruning_afterwards_shows():
    model = converted(mlp(), compute=1)
    prune.l1_unstructured(model[0], "weight", 0.5)
    expected = model[2].weight @ nn.functional.gelu(X @ model[0].weight.T + model[0].bias).T
    for each in model, bidroute.stock_model(model):
        assert_close(each(X), expected.T + model[2].bias, **CLOSE)


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules="all-linear", init_lora_weights=False),
    "ia3": lambda: peft.IA3Config(init_ia3_weights=False),
    "ia3 on outputs": lambda: peft.IA3Config(
        target_modules=["up_proj", "down_proj"], feedforward_modules=[], init_ia3_weights=False
    ),
    "dora": lambda: peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, use_dora=True
    ),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_on_the_linear_layers_works_saves_and_merges(kind, tmp_path):
    base, batch = converted(DENSE["llama"][0](), text(), num_experts=5), text()
    model = peft.get_peft_model(copy.deepcopy(base), ADAPTERS[kind]()).eval()
    with track(model) as usage:
        expected = model(**batch).logits
    assert usage.compute < 0.8
    assert not torch.allclose(expected, base(**batch).logits, **CLOSE)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_same(loaded(**batch).logits, expected)
    assert_close(model.merge_and_unload()(**batch).logits, expected, atol=1e-3, rtol=1e-3)
    assert base.model.layers[0].mlp.down_proj.mixture.experts.compact
    assert model.base_model.model.model.layers[0].mlp.down_proj.mixture.experts.compact


def test_each_sample_can_have_its_own_adapter():
    model = peft.get_peft_model(converted(DENSE["llama"][0](), text()), ADAPTERS["lora"]()).eval()
    batch = text()
    mixed = model(**batch, adapter_names=["default", "__base__"] * 8).logits
    assert_close(mixed[::2], model(**batch).logits[::2], **CLOSE)
    with model.disable_adapter():
        assert_close(mixed[1::2], model(**batch).logits[1::2], **CLOSE)


def test_every_entry_point_of_peft_saves_the_prices():
    import peft.functional
    import peft.utils

    model = converted(DENSE["llama"][0](), text())
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    for select in peft.functional, peft.utils, peft:
        assert any(key.endswith(".price") for key in select.get_peft_model_state_dict(model))
    assert any(key.endswith(".price") for key in model.get_adapter_state_dict())


@pytest.mark.parametrize("part", ["", "down_proj.weight", "gate_proj.weight"])
def test_the_stock_models_weights_are_refused_once_the_units_have_moved(part):
    stock = DENSE["llama"][0]()
    model = converted(stock, text(), num_experts=5)
    model.load_state_dict(dict(model.named_parameters()), strict=False)
    state = {key: t for key, t in stock.state_dict().items() if key.endswith(part)}
    with pytest.raises(ValueError, match="another order"):
        model.load_state_dict(state, strict=False)


@pytest.mark.parametrize("loader", ["peft", "transformers"])
@pytest.mark.parametrize("made_on", ["stock", "converted"])
def test_an_adapter_fits_the_original_and_the_converted_model_alike(made_on, loader, tmp_path):
    stock, batch = DENSE["llama"][0]().eval(), {"input_ids": text()["input_ids"]}
    models = [stock, converted(stock, text(), 1, num_experts=5)]
    maker, taker = models if made_on == "stock" else models[::-1]
    (maker := peft.get_peft_model(maker, ADAPTERS["lora"]()).eval()).save_pretrained(tmp_path)
    if loader == "peft":
        taker = peft.PeftModel.from_pretrained(taker, tmp_path)
    else:
        taker.load_adapter(tmp_path)
    assert_close(taker.eval()(**batch).logits, maker(**batch).logits, atol=1e-3, rtol=1e-3)


def test_an_adapter_keeps_its_prices_beside_one_that_wraps_the_mlp(tmp_path):
    base, batch = converted(DENSE["llama"][0](), text()), text()
    first = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules=["q_proj"]))
    set_compute(first, 0.2)
    first.save_pretrained(tmp_path)
    second = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    second.load_adapter(tmp_path, "first")
    assert_close(second.eval()(**batch).logits, first.eval()(**batch).logits, **CLOSE)


@pytest.mark.parametrize(
    ("route", "saved", "works"),
    [("experts", "output", False), ("experts", "layer.1", True), ("tokens", "layer.1", True)],
)
def test_peft_may_train_a_copy_of_a_block_but_not_of_half_an_mlp(route, saved, works):
    model, batch = converted(DENSE["bert"][0](), text(), 0.7, route=route), text()
    expected = model(**batch)[0]
    config = peft.LoraConfig(target_modules=r".*layer\.0.*query", modules_to_save=[saved])
    with nullcontext() if works else pytest.raises(ValueError, match="part of a converted MLP"):
        model = peft.get_peft_model(model, config).eval()
    assert_close(model(**batch)[0], expected, **CLOSE)


def test_a_stock_copy_has_the_originals_weights_and_converts_by_itself():
    model = converted(stock := mlp())
    expected, again = model(X), bidroute.stock_model(model)
    assert_same(again.state_dict(), stock.state_dict())
    convert(again, [X.flip(1)], target_compute=0.3, steps=2)
    assert_same(model(X), expected)


def test_another_linear_layer_is_refused_and_another_activation_or_dropout_counts():
    stock = nn.Sequential(nn.Linear(16, 96), nn.GELU(), nn.Dropout(0), nn.Linear(96, 16))
    model = converted(stock, compute=1)
    with pytest.raises(ValueError, match="lose its routing"):
        model[3] = nn.Linear(96, 16)
    model[2].p = 0.5
    assert not torch.equal(model.train()(X), model(X))
    model[1] = stock[1] = nn.Tanh()
    assert_close(model.eval()(X), stock(X), **CLOSE)


def test_linear_layers_can_be_checkpointed_one_by_one():
    model = converted(mlp())
    expected = torch.autograd.grad(model(X).sum(), model[0].weight)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, nn.Linear))
    assert_close(torch.autograd.grad(model(X).sum(), model[0].weight), expected, **CLOSE)


@pytest.mark.own_device
@pytest.mark.parametrize("route", ["experts", "tokens"])
def test_a_converted_model_can_be_offloaded(route):
    import accelerate

    model, batch = converted(DENSE["bert"][0](), text(), 0.7, route=route, num_experts=5), text()
    with torch.no_grad():
        expected = model(**batch)[0]
        assert_close(accelerate.cpu_offload(model, "cpu")(**batch)[0], expected, **CLOSE)


@every_mlp
@every_layout
def test_stacking_keeps_the_outputs_and_the_dial(name, num_experts):
    build, draw = DENSE[name]
    model, batch = converted(build(), draw(), num_experts=num_experts), draw()
    stacked = stack_experts(copy.deepcopy(model))
    for each in model, stacked:
        set_compute(each, 0.3)
    assert_close(stacked(**batch)[0], model(**batch)[0], **CLOSE)
    restored = bidroute.restore(build().eval(), stacked.state_dict())
    assert_same(restored(**batch)[0], stacked(**batch)[0])


def test_padding_is_left_out_of_the_statistics_whatever_its_mask_is_called():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = mlp()

        def forward(self, x, keep):
            return (self.mlp(x) * keep[..., None]).sum(1)

    stock, keep = Model(), torch.arange(16) < torch.randint(2, 6, (16, 1))
    inputs = [X.view(16, 16, 16).where(keep[..., None], filler) for filler in (0, 30)]
    a, b = (converted(stock, (x, keep), mask="keep").mlp[2].mixture.experts for x in inputs)
    assert_close(a.down_bias, b.down_bias)


def test_a_checkpoint_around_half_an_mlp_is_named():
    model = converted(DENSE["bert"][0](), text())
    apply_activation_checkpointing(model, check_fn=lambda m: type(m).__name__ == "BertOutput")
    with pytest.raises(ValueError, match="a module that holds both"):
        model(**text())[0].sum().backward()


def test_blocks_that_peft_replicates_share_weights_that_stay_in_order():
    stock, batch = DENSE["llama"][0]().eval(), {"input_ids": text()["input_ids"]}
    config = peft.LoraConfig(target_modules=["q_proj"], layer_replication=[(0, 2), (0, 1)])
    models = converted(stock, text(), 1, num_experts=5), stock
    ours, theirs = (peft.get_peft_model(each, config).eval() for each in models)
    assert_close(ours(**batch).logits, theirs(**batch).logits, **CLOSE)


def test_routing_that_comes_without_its_weights_is_refused():
    model, other = converted(mlp()), converted(mlp())
    routing = {key: t for key, t in other.state_dict().items() if ".mixture." in key}
    expected = model(X)
    with pytest.raises(ValueError, match="all shards at once"):
        model.load_state_dict(routing, strict=False)
    assert_same(model(X), expected)
