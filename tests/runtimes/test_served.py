"""What holds for every runtime that is put in place."""

import copy
import dataclasses
import io
import threading
import warnings

import pytest
import torch
import transformers as tf
from architectures import text
from torch import nn
from torch.testing import assert_close

import bidroute
from bidroute import set_runtime
from bidroute._utils.passes import own_precision
from bidroute._utils.tensors import error
from bidroute.runtimes import torch_16

pytestmark = [pytest.mark.own_device, pytest.mark.filterwarnings("error:The model runs in")]
SIZE = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 30}
SIZE |= {"num_attention_heads": 2, "initializer_range": 0.1}
IN_TORCH = ["torch-int8", "torch-bf16", "torch-fp16"]


@pytest.fixture(autouse=True)
def with_16_bits(monkeypatch):
    monkeypatch.setattr(torch_16, "_native", lambda *_: True)


def bert():
    return tf.BertForSequenceClassification(tf.BertConfig(**SIZE, num_labels=8)).eval()


def mlp():
    return nn.Sequential(nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32)).eval()


@torch.no_grad()
def apart(model, *args, **kwargs):
    """How far the runtime's output is from that in the model's own precision."""
    ours = model(*args, **kwargs)
    with own_precision():
        own = model(*args, **kwargs)
    assert type(ours) is type(own)
    ours, own = (each if isinstance(each, torch.Tensor) else each[0] for each in (ours, own))
    assert ours.dtype == own.dtype
    return error(ours, own)


def served(model, *args, **kwargs):
    return 1e-5 < apart(model, *args, **kwargs) < 0.08


@pytest.mark.parametrize("runtime", IN_TORCH)
def test_it_takes_only_calls_in_eval_mode_without_gradients(runtime):
    model, batch = bert(), text()
    stock = copy.deepcopy(model)
    set_runtime(model, runtime)
    assert served(model, **batch)
    assert served(model.bert, **batch)
    assert torch.equal(model(**batch).logits, stock(**batch).logits)
    model.bert.pooler.train()
    assert apart(model, **batch) == 0
    with torch.autocast("cpu"):
        assert apart(model.eval(), **batch) == 0
    assert served(model, **batch)
    assert stock.state_dict().keys() < model.state_dict().keys()
    for plain in bidroute.stock_model(model), set_runtime(model, "torch"):
        assert str(plain) == str(stock)
        assert not any("forward" in vars(module) for module in plain.modules())


def trained(model):
    model(torch.randn(4, 32)).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()


CHANGES = {
    "a step": trained,
    "one entry, through data": lambda m: m[2].weight.data[3, 5].add_(9),
    "new data": lambda m: setattr(m[0].bias, "data", m[0].bias.data + 1),
    "a new parameter": lambda m: setattr(m[0], "bias", nn.Parameter(torch.ones(96))),
    "a new layer": lambda m: m.__setitem__(2, nn.Linear(96, 32).eval()),
    "swapped rows": lambda m: m[0].weight.data.copy_(m[0].weight.data.flip(0)),
    "another view": lambda m: setattr(m[0].weight, "data", m[0].weight.data.view(32, 96).T),
    "a load": lambda m: m.load_state_dict(mlp().state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("runtime", ["torch-int8", "torch-bf16"])
def test_after_a_change_of_the_weights_it_runs_in_its_own_precision(runtime, change):
    model, x = set_runtime(mlp(), runtime), torch.randn(9, 32)
    assert served(model, x)
    CHANGES[change](model)
    with pytest.warns(UserWarning, match="weights have changed"):
        assert apart(model, x) == 0
    assert apart(model, x) == 0
    with pytest.raises(ValueError, match="weights have changed"):
        bidroute.compare(model, [x])
    assert served(set_runtime(model, runtime), x)


def test_reads_and_other_modules_leave_it_on_and_are_followed():
    model, x = set_runtime(mlp(), "torch-int8"), torch.randn(9, 32)
    assert served(model, x)
    model[0].weight.detach().numpy()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model[1] = nn.Tanh().eval()
    assert served(model, x)


def test_a_second_model_on_the_same_weights_hides_no_change():
    first, x = set_runtime(mlp(), "torch-int8"), torch.randn(9, 32)
    assert served(first, x)
    first[0].weight.data.neg_()
    assert served(set_runtime(bidroute.stock_model(first), "torch-int8"), x)
    with pytest.warns(UserWarning, match="weights have changed"):
        assert apart(first, x) == 0


def test_an_adapter_is_never_passed_by():
    peft = pytest.importorskip("peft")
    model, batch = set_runtime(bert(), "torch-int8"), text()
    assert served(model, **batch)
    config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    with pytest.warns(UserWarning, match="weights have changed"):
        assert apart(adapted, **batch) == 0
    assert served(set_runtime(adapted, "torch-int8"), **batch)
    assert served(set_runtime(adapted.merge_and_unload(), "torch-int8"), **batch)


@pytest.mark.parametrize("route", ["tokens", "experts", "both"])
@pytest.mark.parametrize("runtime", IN_TORCH[:2])
def test_the_dial_and_track_work_and_all_is_saved(runtime, route, tmp_path):
    model, batch = bert(), text()
    bidroute.convert(model, [batch], target_compute=0.8, route=route, steps=2, num_experts=3)
    set_runtime(model, runtime)
    with torch.no_grad():
        with bidroute.track(model) as usage:
            expected = model(**batch).logits
        assert usage.compute == pytest.approx(0.8, abs=0.1)
        with bidroute.budget(model, 1):
            assert served(model, **batch)
        model.save_pretrained(tmp_path)
        torch.save(model, pickled := io.BytesIO())
        for twin in (
            bidroute.hf.from_pretrained(tmp_path),
            bidroute.hf.restore(
                tf.AutoModelForSequenceClassification.from_pretrained(tmp_path), tmp_path
            ),
            bidroute.restore(bert(), model.state_dict()),
            copy.deepcopy(model),
            torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
        ):
            assert_close(twin(**batch).logits, expected)


def test_a_model_with_no_routing_loads_in_its_runtime_or_says_why_not(tmp_path, monkeypatch):
    batch = text()
    set_runtime(bert(), "torch-bf16").save_pretrained(tmp_path)
    assert served(bidroute.hf.from_pretrained(tmp_path), **batch)
    monkeypatch.setattr(torch_16, "_native", lambda *_: False)
    with pytest.warns(UserWarning, match="not in torch-bf16: this device only emulates"):
        loaded = bidroute.hf.from_pretrained(tmp_path)
    assert apart(loaded, **batch) == 0
    with pytest.raises(ValueError, match="only emulates"):
        set_runtime(bert(), "torch-bf16")


@pytest.mark.parametrize("runtime", IN_TORCH[:2])
def test_generation_runs_in_it(runtime):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    t5 = tf.T5ForConditionalGeneration(
        tf.T5Config(**sizes, vocab_size=40, decoder_start_token_id=0)
    )
    gpt = tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=40))
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    ids = text()["input_ids"]
    for model in t5.eval(), gpt.eval():
        own = model.generate(ids, **options).logits[0]
        assert (
            1e-5 < error(set_runtime(model, runtime).generate(ids, **options).logits[0], own) < 0.08
        )


def test_stacked_experts_get_int8_arithmetic():
    experts = bidroute.FeedForwardExperts(32, 24, 4)
    model, x = (
        bidroute.MixtureOfExperts(experts, bidroute.TopKRouter(32, 4, 2)).eval(),
        torch.randn(50, 32),
    )
    assert served(set_runtime(model, "torch-int8"), x)
    assert served(set_runtime(bidroute.quantize_experts(model), "torch-int8"), x)


def test_threads_get_what_one_alone_would():
    model, batch, found = set_runtime(bert(), "torch-int8"), text(), []

    @torch.inference_mode()
    def run():
        found.extend(model(**batch).logits for _ in range(5))

    threads = [threading.Thread(target=run) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(found) == 15
    assert all(torch.equal(each, found[0]) for each in found)


def test_weights_that_others_may_write_are_refused():
    with pytest.raises(ValueError, match="shared with other processes"):
        set_runtime(mlp().share_memory(), "torch-int8")
    with pytest.raises(ValueError, match="runtime must be one of"):
        set_runtime(mlp(), "int8")


def test_gradients_pass_through_int8_while_bids_are_fitted():
    from bidroute.runtimes.served import fitting_in

    model, x = mlp().requires_grad_(False), torch.randn(9, 32, requires_grad=True)
    (exact,) = torch.autograd.grad(model(x).square().sum(), x)
    with fitting_in(model, "torch-int8"):
        assert 1e-4 < error(torch.autograd.grad(model(x).square().sum(), x)[0], exact) < 0.05


@pytest.mark.onnx
def test_an_export_is_of_the_models_own_precision(tmp_path):
    model, x = set_runtime(mlp(), "torch-int8"), torch.randn(9, 32)
    assert served(model, x)
    session = bidroute.onnx.Session(bidroute.onnx.export(model, x, tmp_path / "model.onnx"))
    assert_close(session(x), model(x))


@pytest.mark.onnx
def test_a_file_serves_the_models_calls_at_any_budget_and_leaves_it_the_rest(caplog):
    model, batch = tf.BertModel(tf.BertConfig(**SIZE | {"num_hidden_layers": 1})).eval(), text()
    bidroute.convert(model, [batch], target_compute=0.6, steps=2, num_experts=2)
    set_runtime(model, "onnx-int8")
    caplog.set_level("INFO", "bidroute")
    with warnings.catch_warnings(action="error"):
        with bidroute.budget(model, 1):
            assert served(model, **batch)
            assert served(model, batch["input_ids"][:3, :5], batch["attention_mask"][:3, :5])
            with torch.no_grad():
                full = model(**batch)[0]
        with torch.no_grad():
            assert error(model(**batch)[0], full) > 2 * apart(model, **batch) > 0
        with bidroute.track(model) as usage:
            assert apart(model, **batch) == 0
        assert usage.compute < 1
        with model.pooler.register_forward_hook(lambda *_: None):
            assert apart(model, **batch) == 0
    model.config.output_hidden_states = True
    with pytest.warns(UserWarning, match="config has changed"):
        assert apart(model, **batch) == 0
    model.config.output_hidden_states = False
    with pytest.warns(UserWarning, match="other arguments"):
        assert apart(model, **batch, output_hidden_states=True) == 0
    model.pooler.dense.weight.detach().numpy()
    assert apart(model, **batch) > 0
    assert caplog.text.count("Exporting") == 1
    model.pooler.dense.bias.data.add_(1)
    with pytest.warns(UserWarning, match="weights have changed"):
        assert apart(model, **batch) == 0


@pytest.mark.onnx
def test_a_file_follows_a_change_of_buffers_and_a_load():
    def build():
        return nn.Sequential(nn.BatchNorm1d(32), nn.Linear(32, 32)).eval()

    model, x = set_runtime(build(), "onnx-int8"), torch.randn(9, 32)
    assert served(model, x)
    model[0].running_mean.add_(3)
    assert served(model, x)
    assert served(bidroute.restore(build(), model.state_dict()), x)


@pytest.mark.onnx
def test_a_model_that_cannot_be_exported_runs_in_torch_and_says_so():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    with pytest.warns(UserWarning, match="cannot be exported"):
        assert apart(set_runtime(Branching(32, 32).eval(), "onnx"), torch.ones(4, 32)) == 0


def test_it_comes_back_with_the_weights():
    model, x = set_runtime(mlp(), "torch-int8"), torch.randn(9, 32)
    model[0].weight.data.neg_()
    with pytest.warns(UserWarning, match="weights have changed"):
        assert apart(model, x) == 0
    model[0].weight.data.neg_()
    assert served(model, x)


def test_upcycling_sees_the_models_own_precision_and_a_part_gets_no_runtime_of_its_own():
    model = set_runtime(bert(), "torch-int8")
    with pytest.raises(ValueError, match="Pass the whole model"):
        set_runtime(model.bert, "torch")
    bidroute.upcycle(model, [text()], num_experts=4, target_compute=0.5)
    assert any(isinstance(module, bidroute.MixtureOfExperts) for module in model.modules())


def test_a_dataclass_comes_back_in_float32():
    result = dataclasses.make_dataclass("Result", ["y"], frozen=True)

    class Model(nn.Sequential):
        def forward(self, x):
            return result([super().forward(x)])

    with torch.no_grad():
        assert (
            set_runtime(Model(mlp()).eval(), "torch-bf16")(torch.ones(2, 32)).y[0].dtype
            == torch.float32
        )
