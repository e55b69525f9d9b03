"""Front ends on raw samples."""

import logging
import random

import numpy as np
import pytest
import torch
import transformers as tf
from architectures import DENSE, TEXT
from builders import assert_same, snapshot
from PIL import Image
from torch.testing import assert_close

import bidroute.hf
from bidroute.hf.recorder import generate_again, recording, written_logits
from bidroute.routes.registry import route_of

pytestmark = [pytest.mark.own_device, pytest.mark.usefixtures("clock")]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxy"]
LOOSE = {"max_loss": 0.3, "routes": ["tokens"]}


def texts(count=48):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS[5:], k=draw.randint(4, 20))) for _ in range(count)]


def tokenizer(**options):
    return tf.BertTokenizer({word: i for i, word in enumerate(WORDS)}, **options)


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_sentence_transformers_models_speed_up_save_and_compare(kind, tmp_path):
    build = getattr(pytest.importorskip("sentence_transformers"), kind)
    pairs = kind == "CrossEncoder"
    head = tf.BertForSequenceClassification if pairs else tf.BertModel
    x = build(saved(head(tf.BertConfig(**TEXT, num_labels=1)), tmp_path / "stock"))
    samples, options = [(t, t[::-1]) if pairs else t for t in texts()], {"batch_size": 8}
    run = "predict" if pairs else "encode"
    stock = getattr(x, run)(samples)
    assert bidroute.hf.speed_up(x, samples, **LOOSE, call_options=options) is x
    ours = getattr(x, run)(samples)
    assert not np.allclose(ours, stock, atol=1e-5)
    x.save(folder := str(tmp_path / "fast"))
    assert_close(getattr(bidroute.hf.restore(build(folder), folder), run)(samples), ours)
    _, half, full = bidroute.hf.compare(x, samples, [0.6, 1], call_options=options).rows
    assert half.loss > 1e-5 > full.loss


@pytest.mark.parametrize("task", ["text-classification", "token-classification"])
def test_a_text_pipeline(task):
    head = tf.BertForTokenClassification if "token" in task else tf.BertForSequenceClassification
    x = tf.pipeline(task, head(tf.BertConfig(**TEXT)), tokenizer=tokenizer(), batch_size=8)
    assert route_of(bidroute.hf.speed_up(x, iter(texts()), **LOOSE).model) == "tokens"
    assert len(x(texts(3))) == 3


def test_an_image_pipeline():
    model = tf.ViTForImageClassification(
        DENSE["vit"][0]().config.from_dict(DENSE["vit"][0]().config.to_dict() | {"patch_size": 2})
    )
    processor = tf.ViTImageProcessor(size={"height": 8, "width": 8})
    x = tf.pipeline("image-classification", model, image_processor=processor)
    images = [Image.new(mode, (9, 12), 8 * i) for i in range(12) for mode in ("L", "RGB")]
    assert route_of(bidroute.hf.speed_up(x, images, **LOOSE).model) == "tokens"


def test_questions_go_through_a_processor(caplog):
    caplog.set_level(logging.INFO, "bidroute")
    model, pairs = tf.BertForQuestionAnswering(tf.BertConfig(**TEXT)), [("a b", t) for t in texts()]
    options = {"processor": tokenizer(), "call_options": {"batch_size": 8}, "routes": ["experts"]}
    assert route_of(bidroute.hf.speed_up(model, pairs, 0.3, **options)) == "experts"
    assert "as for spans" in caplog.text


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["t5", "llama", "gpt2", "whisper"])
@torch.no_grad()
def test_a_generation_is_recorded_as_the_pass_that_gives_its_logits(name, beams):
    build, draw = DENSE[name]
    model = build().eval()
    inputs = {key: t[:4].flip(1) for key, t in draw().items() if key != "decoder_input_ids"}
    options = {"max_new_tokens": 5, "num_beams": beams, "pad_token_id": 0, "eos_token_id": 2}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    with torch.inference_mode(), recording(model) as batches:
        output = model.generate(**inputs, **options)
    (batch,) = batches
    assert not {"forward", "generate"} & vars(model).keys()
    logits, written = written_logits(model, batch)["logits"], batch["bidroute.written"]
    steps = torch.stack(output.logits, 1)[::beams]
    if beams == 1:
        assert_close(logits, steps[written[:, -steps.shape[1] :]], atol=1e-4, rtol=1e-4)
    assert_close(logits[0], steps[0, 0], atol=1e-4, rtol=1e-4)
    assert len(generate_again(model, batch).logits) == steps.shape[1]


def test_an_encoder_decoder_needs_no_decoder_inputs():
    model, processor = (
        DENSE["t5"][0](),
        tokenizer(model_input_names=["input_ids", "attention_mask"]),
    )
    options = {"processor": processor, "call_options": {"batch_size": 8, "max_new_tokens": 3}}
    assert route_of(bidroute.hf.speed_up(model, texts(24), 0.3, **options)) == "experts"


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (texts(), {}, "needs its tokenizer"),
        ("a b", {"processor": tokenizer()}, "must be a list"),
        ([], {"processor": tokenizer()}, "samples is empty"),
        (texts(4), {"processor": tokenizer(), "call_options": {"batch_size": 8}}, "at least two"),
        (texts(), {"processor": tokenizer(), "max_loss": 5}, "share below 1"),
        # With no samples, these can only show before the recording.
        ([], {"processor": tokenizer(), "kind": "clases"}, "kind must be"),
        ([], {"processor": tokenizer(), "runtme": "onnx"}, "runtme"),
    ],
)
def test_bad_input_is_named(samples, options, message):
    model = DENSE["bert"][0]()
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=message):
        bidroute.hf.speed_up(model, samples, **options)
    assert_same(snapshot(model), before)
    assert "forward" not in vars(model)
