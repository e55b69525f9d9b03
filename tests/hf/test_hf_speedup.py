"""Front ends on raw samples."""

import logging
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from architectures import DENSE, TEXT
from builders import assert_same, snapshot
from PIL import Image
from sparse_models import tiny
from tiers import further
from torch.testing import assert_close

import bidroute.hf
from bidroute.hf.frontends import frontend
from bidroute.hf.recorder import CALL, recording, written_logits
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
    assert "lost (spans)" in caplog.text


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
    assert_close(batch[CALL].repeat(model).sequences, output.sequences)
    if name == "gpt2":  # Another model follows the same text, and shows its own scores.
        other, scores = build().eval(), batch[CALL].scores(model)
        assert_close(batch[CALL].repeat(other).sequences, output.sequences)
        assert (batch[CALL].scores(other) != scores).any(1).all()
        assert beams > 1 or len(scores) == len(logits)


@pytest.mark.filterwarnings("ignore:.*lower k")
def test_a_published_model_is_sped_up_on_the_text_that_it_writes():
    model = tiny("granitemoe", num_hidden_layers=2).eval()
    processor = tokenizer(padding_side="left", model_input_names=["input_ids", "attention_mask"])
    options = {"processor": processor, "call_options": {"max_new_tokens": 3}}
    bidroute.hf.speed_up(model, texts(), max_loss=0.3, time_limit=1e5, **options)
    report = bidroute.report(model)
    assert report.chosen.routes == ("gates",)
    assert "generated" in repr(report)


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


def tokens_judged(table):
    return int(re.search(r"from (\d+) tokens", table.caption)[1])


def converted(model, batch, **options):
    return bidroute.convert(model.eval(), [batch], target_compute=0.7, steps=2, **options)


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({"truncate_dim": 4}, lambda v: v[:, :4]),
        ({"precision": "binary"}, torch.sign),
        ({"precision": "int8"}, lambda v: v),
        ({"precision": "ubinary", "truncate_dim": 8}, lambda v: v[:, :8].sign()),
    ],
)
def test_the_vectors_that_encode_returns_are_judged(options, served, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    config = tf.BertConfig(**TEXT | {"hidden_size": 16})
    x = library.SentenceTransformer(saved(tf.BertModel(config), tmp_path))
    batches = [dict(x.preprocess([each])) for each in texts()]

    def embed(model, batch):
        return model(dict(batch))["sentence_embedding"]

    converted(x, dict(x.preprocess(texts())), route="tokens", forward=embed)
    told = bidroute.hf.compare(x, texts(), [0.7], call_options={"batch_size": 8, **options})
    true = bidroute.compare(
        x, batches, [0.7], kind="embeddings", forward=lambda m, b: F.normalize(served(embed(m, b)))
    )
    assert told.rows[1].loss == pytest.approx(true.rows[1].loss, rel=0.02)


def test_a_cross_encoders_queries_are_judged_as_rankings(tmp_path, caplog):
    caplog.set_level(logging.INFO, "bidroute")
    model = tf.BertForSequenceClassification(tf.BertConfig(**TEXT, num_labels=1))
    x = pytest.importorskip("sentence_transformers").CrossEncoder(saved(model, tmp_path))
    pairs = [(query, each) for each in texts(8) for query in "abcdef"]
    bidroute.hf.speed_up(x, pairs, **LOOSE, call_options={"batch_size": 8})
    assert "judged as scores, rankings" in caplog.text


def test_a_zero_shot_pipeline_is_judged_on_other_labels_too():
    names = {"contradiction": 0, "neutral": 1, "entailment": 2}
    model = tf.BertForSequenceClassification(tf.BertConfig(**TEXT, num_labels=3, label2id=names))
    x = tf.pipeline("zero-shot-classification", model, tokenizer=tokenizer())
    with pytest.raises(ValueError, match="call_options"):
        bidroute.hf.speed_up(x, texts())
    converted(model, dict(tokenizer()(texts(), padding=True, return_tensors="pt")), route="tokens")
    options = {"call_options": {"candidate_labels": ["b", "a"], "hypothesis_template": "{}"}}
    both, own = (
        bidroute.hf.compare(x, texts(12), [0.7, 1], other_labels=others, **options)
        for others in (["c", "d", "e"], [])
    )
    assert "with scores judged as classes; scores for other labels judged" in both.caption
    assert "other labels" not in own.caption
    assert both.rows[1].loss >= own.rows[1].loss > 1e-4 > both.rows[2].loss


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    ids = {"pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3}
    sizes |= {"vocab_size": 60, "d_model": 16, "num_mel_bins": 16, "max_source_positions": 50}
    config = tf.WhisperConfig(init_std=0.2, begin_suppress_tokens=None, **sizes, **ids)
    model = tf.WhisperForConditionalGeneration(config)
    model.generation_config = tf.GenerationConfig(
        no_timestamps_token_id=49, is_multilingual=False, max_initial_timestamp_index=2, **ids
    )
    batch = {"input_features": torch.randn(4, 16, 100), "decoder_input_ids": torch.full((4, 2), 3)}
    extractor = tf.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    return converted(model, batch), partial(extractor, sampling_rate=16000)


def clips(*lengths):
    return [0.1 * torch.randn(length).numpy() for length in lengths]


def test_every_window_of_a_long_recording_is_judged():
    (model, extractor), audio = whisper(), clips(40_000)
    extractor = partial(extractor, truncation=False, padding="longest", return_attention_mask=True)
    options = {"max_new_tokens": 4, "return_timestamps": True}
    with bidroute.budget(model, 1):
        written = model.generate(**extractor(audio, return_tensors="pt"), **options).shape[1]
    table = bidroute.hf.compare(model, audio, [1], processor=extractor, call_options=options)
    assert tokens_judged(table) >= written > 8
    assert table.rows[1].loss < 1e-5


def test_audio_may_be_of_unequal_lengths_and_the_model_of_16_bits():
    (model, extractor), audio = whisper(), clips(800, 900, 1000)
    options = {"batch_size": 3, "max_new_tokens": 2}
    table = bidroute.hf.compare(
        model.bfloat16(), audio, [1], processor=extractor, call_options=options
    )
    assert tokens_judged(table) == 6
    sizes = {"conv_dim": [12], "conv_stride": [20], "conv_kernel": [20]}
    model = tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(**TEXT, **sizes, num_conv_pos_embedding_groups=2))
    converted(model, torch.randn(2, 800))
    options = {"processor": tf.Wav2Vec2FeatureExtractor(), "call_options": {"batch_size": 3}}
    assert "3 samples" in bidroute.hf.compare(model, audio, [1], **options).caption


@pytest.mark.parametrize(
    "draft", [None, *further("assistant_model", "prompt_lookup_num_tokens", "do_sample")]
)
def test_every_token_is_judged_however_it_is_written(draft):
    build, draw = DENSE["gpt2"]
    model, options = converted(build(), draw()), {"max_new_tokens": 6, "min_new_tokens": 6}
    ways = {"assistant_model": build().eval(), "prompt_lookup_num_tokens": 2, "do_sample": True}
    options |= {draft: ways[draft]} if draft else {}
    names = ["input_ids", "attention_mask", *([] if draft else ["token_type_ids"])]
    words = tokenizer(model_input_names=names)
    table = bidroute.hf.compare(model, texts(2), [0.7, 1], processor=words, call_options=options)
    assert tokens_judged(table) == 12
    assert table.rows[1].loss > 1e-5 > table.rows[2].loss


@torch.no_grad()
def test_a_prompts_image_reaches_both_the_fit_and_the_judge():
    sizes = {key: TEXT[key] for key in TEXT.keys() - {"vocab_size", "pad_token_id"}}
    vision = tf.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = tf.LlavaConfig(
        vision_config=vision, text_config=DENSE["llama"][0]().config, image_token_id=4
    )
    model = tf.LlavaForConditionalGeneration(config).eval()

    def processor(text, images, **options):
        words = tokenizer(model_input_names=["input_ids", "attention_mask"])(text, **options)
        return {**words, "pixel_values": torch.stack(images)}

    samples = [{"text": "[MASK] " * 4 + "a b", "images": x} for x in torch.randn(2, 3, 8, 8)]
    with recording(model) as batches:
        frontend(model, processor, {"max_new_tokens": 3}, []).run(samples)
    first, second = (batch[CALL].scores(model) for batch in batches)
    assert not torch.allclose(first[0], second[0], atol=1e-4)
    assert_close(written_logits(model, batches[0])["logits"], first, atol=1e-4, rtol=1e-4)


@pytest.mark.onnx
def test_in_onnx_the_users_own_call_gets_the_files_output(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    x = library.SentenceTransformer(
        saved(tf.BertModel(tf.BertConfig(**TEXT | {"num_hidden_layers": 1})), tmp_path)
    )
    converted(
        x,
        dict(x.preprocess(texts())),
        num_experts=2,
        forward=lambda m, b: m(dict(b))["sentence_embedding"],
    )
    options = {"call_options": {"batch_size": 8, "truncate_dim": 4}}
    own, served = (
        bidroute.hf.compare(x, texts(16), [0.7], runtime=name, **options).rows[1].loss
        for name in ("torch", "onnx")
    )
    assert served == pytest.approx(own, rel=0.01)
    assert own > 1e-6


@torch.no_grad()
def test_a_pipelines_own_keywords_say_what_is_judged():
    def front(task, head, **options):
        x = tf.pipeline(task, head(tf.BertConfig(**TEXT)).eval(), tokenizer=tokenizer(), **options)
        return frontend(x, None, {}, [])

    classifier = tf.BertForSequenceClassification
    assert front("text-classification", classifier, function_to_apply="sigmoid").kind == "labels"
    labels = {"candidate_labels": ["a", "b"], "multi_label": True}
    assert front("zero-shot-classification", classifier, **labels).kind == "labels"
    masks = front("fill-mask", tf.BertForMaskedLM)
    with recording(masks.model) as batches:
        masks.run(["a b [MASK] c"])
    expected = masks.model(**batches[0]).logits[:, 3]
    assert_close(masks.forward(masks.model, batches[0])["logits"], expected)
