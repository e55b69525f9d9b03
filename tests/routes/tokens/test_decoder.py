import copy
from functools import cache

import pytest
import torch
import transformers as tf
from architectures import WHISPER, text
from torch.testing import assert_close

import bidroute
from bidroute.routes.tokens.decoder import unshorten

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
SIZES = {name: value for name, value in WHISPER.items() if "source" not in name}


@cache
def _converted(name):
    torch.manual_seed(0)
    if name == "whisper":
        config = tf.WhisperConfig(**SIZES, max_source_positions=20, begin_suppress_tokens=None)
        model = tf.WhisperForConditionalGeneration(config)
        inputs = {"input_features": torch.randn(3, 4, 40)}
    else:
        model, inputs = tf.BartForConditionalGeneration(tf.BartConfig(**SIZES)), text()
    rows = len(next(iter(inputs.values())))
    batch = inputs | {"decoder_input_ids": torch.randint(30, (rows, 5))}
    options = {"target_compute": 0.7, "steps": 2, "route": "tokens"}
    return bidroute.convert(model.eval(), [batch], **options), inputs, batch


@pytest.mark.parametrize("name", ["whisper", "bart"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_decoder_gets_each_joined_token_once_and_writes_the_same(name, beams):
    model, inputs, batch = copy.deepcopy(_converted(name))
    whole = copy.deepcopy(model)
    unshorten(whole.model.decoder.layers)
    options = {"num_beams": beams, "min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with torch.no_grad():
        ours, theirs = model(**batch), whole(**batch)
        assert_close(ours.logits, theirs.logits, **CLOSE)
        ours, theirs = (each.generate(**inputs, **options) for each in (model, whole))
        assert_close(ours.logits, theirs.logits, **CLOSE)
        assert_close(*(each.cache.cross_attention_cache.layers[0].keys for each in (ours, theirs)))


@pytest.mark.parametrize("name", ["whisper", "bart"])
def test_the_cache_is_short_until_someone_reads_it(name):
    model, inputs, batch = _converted(name)
    mask = {"attention_mask": inputs["attention_mask"]} if name == "bart" else {}
    with torch.no_grad():
        first = model(**batch)
        step = {"encoder_outputs": (first.encoder_last_hidden_state,), **mask}
        step["decoder_input_ids"] = batch["decoder_input_ids"][:, :1]
        first.cache.reorder_cache(torch.arange(len(first.logits)))
        short, read = first.cache, copy.deepcopy(first.cache)
        length = read.cross_attention_cache.layers[0].keys.shape[2]
        assert_close(*(model(**step, cache=each).logits for each in (short, read)), **CLOSE)
    layer = short.cross_attention_cache.layers[0]
    assert layer.is_short
    assert layer.short.get_seq_length() < layer.get_seq_length() == length


def test_clips_that_fall_back_to_a_higher_temperature_join_the_others_in_one_cache(monkeypatch):
    model, inputs, _ = copy.deepcopy(_converted("whisper"))
    # The last clip fails once. It is then run alone, with as many joined frames as it has itself.
    verdicts = iter([False, False, True, False])
    monkeypatch.setattr(model, "_need_fallback", lambda *_: (next(verdicts), False))
    inputs["input_features"][2] = inputs["input_features"][2, :, :1]
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "return_dict_in_generate": True}
    cache = model.generate(**inputs, temperature=(0.0, 0.5), **options).cache
    assert cache.cross_attention_cache.layers[0].keys.shape[::2] == (3, 20)


def test_attention_maps_keep_every_frame():
    model, _, batch = copy.deepcopy(_converted("whisper"))
    with torch.no_grad():
        frames = model.model.encoder(batch["input_features"])
        model.set_attn_implementation("eager")
        batch = {"encoder_outputs": frames, "decoder_input_ids": batch["decoder_input_ids"]}
        assert model(**batch, output_attentions=True).cross_attentions[0].shape[-1] == 20


def test_a_tensor_that_is_filled_anew_is_read_anew():
    model, _, batch = copy.deepcopy(_converted("whisper"))
    ids = batch["decoder_input_ids"]
    with torch.inference_mode():
        frames = model.model.encoder(batch["input_features"])[0]
        first = model(encoder_outputs=(frames,), decoder_input_ids=ids).logits
        frames.copy_(frames.flip(0))
        second = model(encoder_outputs=(frames,), decoder_input_ids=ids.flip(0)).logits
    assert_close(second.flip(0), first, **CLOSE)


def test_the_stock_model_has_no_wrapper_left():
    stock = bidroute.stock_model(_converted("whisper")[0])
    assert not any("forward" in vars(module) for module in stock.modules())
