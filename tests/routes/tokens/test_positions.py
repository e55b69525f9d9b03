"""Blocks that know where a token stands: rotary, windowed, biased and causal ones."""

import copy
import pickle
from functools import cache

import pytest
import torch
import transformers as tf
from architectures import IMAGE, TEXT, images
from builders import assert_same
from torch import nn
from torch.testing import assert_close

import bidroute
from bidroute import convert, fixed_counts, restore, set_compute, track

CLOSE = {"atol": 3e-4, "rtol": 3e-4}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = TEXT | IDS | {"num_key_value_heads": 1, "use_cache": False}
LENGTHS = [24, 9, 17, 23]


def prompts(side="left", **more):
    mask = torch.arange(24) < torch.tensor(LENGTHS)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, 30, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), **more}


def last_logits():
    return prompts(logits_to_keep=1)


def texts():
    return prompts("right")


def modernbert():
    ids = IDS | {"cls_token_id": 1, "sep_token_id": 2}
    return tf.ModernBertModel(tf.ModernBertConfig(**TEXT, **ids, local_attention=8))


def dinov3():
    sizes = IMAGE | {"patch_size": 2, "num_register_tokens": 4}
    return tf.DINOv3ViTModel(tf.DINOv3ViTConfig(**sizes))


class Maskless(nn.Module):
    """A block as torchvision writes one."""

    def __init__(self):
        super().__init__()
        self.attention, self.mlp = nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(16, 16)

    def forward(self, x):
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return x + self.mlp(x).relu()


def maskless():
    return nn.Sequential(Maskless(), Maskless())


MODELS = {
    "modernbert": (modernbert, texts),
    "dinov3": (dinov3, images),
    "mpnet": (lambda: tf.MPNetModel(tf.MPNetConfig(**TEXT)), texts),
    "llama": (lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**LLAMA)), last_logits),
    "windowed": (
        lambda: tf.MistralForCausalLM(tf.MistralConfig(**LLAMA, sliding_window=8)),
        last_logits,
    ),
    "classifier": (lambda: tf.LlamaForSequenceClassification(tf.LlamaConfig(**LLAMA)), texts),
    "maskless": (maskless, lambda: {"input": torch.randn(4, 24, 16)}),
}


@cache
def _pair(name):
    torch.manual_seed(0)
    stock, batch = MODELS[name][0]().eval(), MODELS[name][1]()
    options = {"target_compute": 0.7, "steps": 2, "route": "tokens"}
    return stock, convert(copy.deepcopy(stock), [batch], **options), batch


def pair(name):
    return copy.deepcopy(_pair(name))


def answer(model, batch):
    out, mask = model(**batch), batch.get("attention_mask")
    out = out if isinstance(out, torch.Tensor) else out[0]
    return out[mask.bool()] if mask is not None and mask.shape == out.shape[:2] else out


@pytest.mark.parametrize("name", MODELS)
def test_it_meets_the_budget_comes_back_and_is_the_original_at_full_compute(name):
    stock, model, batch = pair(name)
    with torch.no_grad():
        with track(model) as usage:
            routed = answer(model, batch)
        expected = answer(stock, batch)
        assert usage.compute == pytest.approx(0.7, abs=0.04)
        assert not torch.allclose(routed, expected, **CLOSE)
        assert_same(answer(restore(stock, model.state_dict()), batch), routed)
        assert_same(answer(pickle.loads(pickle.dumps(model)), batch), routed)
        assert_close(answer(bidroute.stock_model(model), batch), expected, **CLOSE)
        set_compute(model, 1)
        assert_close(answer(model, batch), expected, **CLOSE)


@pytest.mark.parametrize("name", ["modernbert", "mpnet", "llama", "windowed", "classifier"])
def test_a_sample_fares_the_same_alone(name):
    _, model, batch = pair(name)
    with torch.no_grad():
        together = model(**batch)[0]
        for row, real in enumerate(batch["attention_mask"].bool()):
            own = batch | {"input_ids": batch["input_ids"][row, real][None], "attention_mask": None}
            expected = together[row, real] if together.shape[1] == len(real) else together[row]
            assert_close(model(**own)[0][0], expected, **CLOSE)


@pytest.mark.parametrize("name", ["modernbert", "dinov3", "llama"])
def test_a_hook_inside_gets_every_place_with_its_carriers_position(name):
    """That path needs no gathering of tokens, so it is a reference for the usual one."""
    _, model, batch = pair(name)
    with torch.no_grad():
        expected = answer(model, batch)
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(lambda *_: None)
        with pytest.warns(UserWarning, match="a hook is on a module inside"):
            assert_close(answer(model, batch), expected, **CLOSE)


def test_class_and_register_tokens_stay():
    _, model, batch = pair("dinov3")
    with torch.no_grad(), fixed_counts(model, [batch]), track(model) as fixed:
        model(**batch)
    with torch.no_grad(), track(model) as priced:
        model(**batch)
    for layer in (*fixed.layers.values(), *priced.layers.values()):
        assert layer.won[:, :5].all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logits_to_keep": 5},
        {"logits_to_keep": 1, "use_cache": True},
        {"logits_to_keep": torch.tensor([3])},
        {"logits_to_keep": 1, "output_hidden_states": True},
    ],
)
def test_a_call_that_reads_more_than_the_last_token_is_the_stock_one(options):
    stock, model, _ = pair("llama")
    with torch.no_grad():
        batch = prompts(**options)
        assert_same(model(**batch).logits, stock(**batch).logits)


def test_no_other_way_into_a_causal_stack_shows_a_token_its_future():
    stock, model, batch = pair("classifier")
    tagger = tf.LlamaForTokenClassification(copy.deepcopy(stock.config)).eval()
    expected = copy.deepcopy(tagger)
    state = {key: t for key, t in model.state_dict().items() if key.startswith("model.")}
    expected.model.load_state_dict(stock.model.state_dict())
    restore(tagger, tagger.state_dict() | state)
    with torch.no_grad():
        assert_same(tagger(**batch).logits, expected(**batch).logits)
        assert_same(model.model(**batch)[0], stock.model(**batch)[0])
        assert_same(model.train()(**batch).logits, stock.train()(**batch).logits)


def test_a_bare_causal_model_gives_only_its_last_token():
    model, batch = copy.deepcopy(_pair("llama")[0].model), prompts()
    options = {"target_compute": 0.7, "steps": 2, "route": "tokens"}
    with pytest.raises(ValueError, match="left layers: its blocks are causal, and more than"):
        convert(model, [batch], **options)
    convert(model, [batch], forward=lambda m, b: m(**b)[0][:, -1], **options)
    tokens = model(**batch)[0]
    assert tokens[:, -1].isfinite().all()
    assert tokens[0, :-1].isnan().all()


def test_the_decoder_of_an_encoder_is_left_alone(caplog):
    sizes = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = tf.MvpModel(tf.MvpConfig(d_model=32, vocab_size=30, use_cache=False, **sizes)).eval()
    caplog.set_level("INFO", "bidroute")
    options = {"route": "tokens", "steps": 2, "forward": lambda m, batch: m(**batch)[0][:, -1]}
    convert(model, [prompts("right")], target_compute=0.8, **options)
    assert "left decoder.layers: its blocks are those of a decoder" in caplog.text


def test_a_stack_that_fills_a_cache_is_refused():
    batch = prompts(logits_to_keep=1, use_cache=True)
    with pytest.raises(ValueError, match="its blocks fill a cache"):
        convert(pair("llama")[0], [batch], target_compute=0.7, route="tokens")


@pytest.mark.parametrize("name", ["llama", "windowed"])
def test_a_hook_in_a_causal_block_changes_no_answer(name):
    _, model, batch = pair(name)
    expected = answer(model, batch)
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="a hook"):
        assert_close(answer(model, batch), expected, **CLOSE)


def test_documents_that_lie_end_to_end_are_not_joined():
    stock, model, _ = pair("llama")
    batch = {"input_ids": torch.randint(3, 30, (1, 24)), "logits_to_keep": 1, "use_cache": False}
    batch["position_ids"] = torch.arange(24)[None] % 12
    with torch.no_grad(), pytest.warns(UserWarning, match="does more than hide padding"):
        assert_close(model(**batch).logits, stock(**batch).logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llama", "maskless"])
def test_a_graph_gives_the_same(name):
    _, model, batch = pair(name)
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_close(answer(compiled, batch), answer(model, batch), **CLOSE)
