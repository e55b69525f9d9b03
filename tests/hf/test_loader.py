import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from architectures import DENSE, IMAGE, SPARSE, TEXT, images, text, translation
from builders import assert_same, mlp, snapshot
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import bidroute.hf
from bidroute import (
    BiddingRouter,
    FeedForwardExperts,
    MixtureOfExperts,
    calibrate,
    convert,
    set_compute,
    supermask,
    track,
)

pytestmark = pytest.mark.own_device
WEIGHTS = "model.safetensors"
SAVED = Path(__file__).parents[1] / "saved"


def assert_comes_back(model, batch, folder, **options):
    loaded = bidroute.hf.from_pretrained(folder, **options)
    assert type(loaded) is type(model)
    assert_same(snapshot(loaded), snapshot(model))
    assert_same(loaded(**batch)[0], model(**batch)[0])
    return loaded


def converted(stock, batch, **options):
    return convert(copy.deepcopy(stock.eval()), [batch], target_compute=0.5, steps=2, **options)


def by_hand(model, own_modules=False):
    experts = [mlp(4, 16), mlp(8, 16)] if own_modules else FeedForwardExperts(16, 8, 2)
    layer = MixtureOfExperts(experts, BiddingRouter(16, 2))
    model.model.layers[1].mlp = nn.Sequential(nn.Linear(16, 16), layer) if own_modules else layer
    return model.eval()


def llama(kind):
    stock = DENSE["llama"][0]()
    if kind == "stock":
        return stock
    if kind == "swapped":
        return bidroute.hf.swap_experts(SPARSE["mixtral"]().eval())
    return converted(stock, text()) if kind == "converted" else by_hand(stock)


def clip():
    config = tf.CLIPConfig(text_config=TEXT | {"eos_token_id": 2}, vision_config=IMAGE)
    return tf.CLIPModel(config).eval()


def assert_refused(loader, folder):
    with pytest.raises(RuntimeError, match="mismatched"):
        loader.from_pretrained(folder)


def compute(model, batch):
    with track(model) as usage:
        model(**batch)
    return usage.compute


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("num_experts", [5, 24], ids=["views", "spare places"])
def test_a_converted_model_comes_back_and_the_stock_loader_gives_the_original(
    name, num_experts, tmp_path
):
    build, draw = DENSE[name]
    model = converted(stock := build(), draw(), num_experts=num_experts)
    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    assert_comes_back(model, draw(), tmp_path / "first").save_pretrained(tmp_path / "second")
    set_compute(assert_comes_back(model, draw(), tmp_path / "second"), 0.3)
    dense, info = type(model).from_pretrained(tmp_path / "second", output_loading_info=True)
    assert all(".mixture." in key for key in info.pop("unexpected_keys"))
    assert not any(info.values())
    assert_same(dense.state_dict(), stock.state_dict())


def test_a_tuned_model_is_saved_as_what_it_computes_in_full(tmp_path):
    model, batch = converted(DENSE["llama"][0](), text(), tune_steps=3, tune_lr=0.01), text()
    model.save_pretrained(tmp_path)
    set_compute(model, 1)
    dense = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path, config=tf.LlamaConfig(**TEXT, tie_word_embeddings=True)
    )
    assert_close(dense(batch["input_ids"])[0], model(batch["input_ids"])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("saved", [tf.BertModel, tf.BertForMaskedLM])
@pytest.mark.parametrize("loader", [tf.AutoModel, tf.AutoModelForSequenceClassification])
@pytest.mark.parametrize("outdated", [False, True])
def test_restore_takes_another_head_and_keeps_the_dial_as_it_was(tmp_path, saved, loader, outdated):
    model, batch = converted(saved(tf.BertConfig(**TEXT)), text()), text()
    if outdated:
        model.base_model.embeddings.word_embeddings.weight.data.mul_(2)
    model.save_pretrained(tmp_path)
    loaded = bidroute.hf.restore(loader.from_pretrained(tmp_path), tmp_path)
    ours, theirs = (m(**batch, output_hidden_states=True).hidden_states for m in (loaded, model))
    assert_same(ours, theirs)
    assert compute(loaded, batch) == compute(model, batch)
    if not outdated:
        set_compute(loaded, 0.3)
        loaded.base_model.embeddings.word_embeddings.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="calibrate"):
        set_compute(loaded, 0.3)


def test_restore_takes_one_tower(tmp_path):
    model, pictures, words = (
        converted(stock := clip(), text() | images()),
        images(),
        text(),
    )
    model.save_pretrained(tmp_path)
    towers = (
        (tf.CLIPVisionModel, "vision_model", pictures),
        (tf.CLIPTextModel, "text_model", {"input_ids": words["input_ids"]}),
    )
    for loader, name, batch in towers:
        tower = loader.from_pretrained(tmp_path)
        assert_close(tower(**batch)[0], getattr(stock, name)(**batch)[0], atol=1e-4, rtol=1e-4)
        bidroute.hf.restore(tower, tmp_path)
        assert_same(tower(**batch)[0], getattr(model, name)(**batch)[0])
        set_compute(tower, 0.3)


def test_restore_takes_an_encoder_in_any_holder(tmp_path):
    model, batch = converted(DENSE["t5"][0](), translation()), {"input_ids": text()["input_ids"]}
    model.save_pretrained(tmp_path)
    holder = nn.ModuleList([nn.Linear(2, 2), tf.T5EncoderModel.from_pretrained(tmp_path)])
    assert bidroute.hf.restore(holder, tmp_path) is holder
    assert_same(holder[1](**batch)[0], model.encoder(**batch)[0])
    with pytest.raises(ValueError, match="holds 2"):
        bidroute.hf.restore(holder.append(model), tmp_path)


def test_restore_follows_weights_that_transformers_has_renamed(tmp_path):
    model, batch = converted(DENSE["gpt2"][0](), text()), {"input_ids": text()["input_ids"]}
    model.save_pretrained(tmp_path)
    renamed = tf.GPT2LMHeadModel.from_pretrained(tmp_path)
    for block in renamed.transformer.h:
        block.mlp = nn.Sequential(block.mlp.c_fc, block.mlp.act, block.mlp.c_proj)
    assert_same(bidroute.hf.restore(renamed, tmp_path)(**batch)[0], model(**batch)[0])


def test_restore_refuses_other_weights_and_changes_nothing(tmp_path):
    llama("converted").save_pretrained(tmp_path)
    other = llama("stock")
    before = snapshot(other)
    with pytest.raises(ValueError, match="for other weights"):
        bidroute.hf.restore(other, tmp_path)
    assert_same(snapshot(other), before)


@pytest.mark.parametrize("kind", ["converted", "by hand"])
def test_a_reused_folder_and_a_variant_give_the_last_save(tmp_path, kind):
    llama("by hand" if kind == "converted" else "converted").save_pretrained(tmp_path)
    (model := llama(kind)).save_pretrained(tmp_path, max_shard_size="20KB")
    with pytest.raises(ValueError, match="left from an earlier save"):
        bidroute.hf.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_comes_back(model, text(), tmp_path)
    (other := llama(kind)).save_pretrained(tmp_path, variant="other")
    assert_comes_back(other, text(), tmp_path, variant="other")
    assert_comes_back(model, text(), tmp_path)


@pytest.mark.parametrize("kind", ["converted", "by hand"])
@pytest.mark.parametrize("change", ["extra", "lost"])
def test_every_tensor_is_loaded_or_named(tmp_path, kind, change):
    llama(kind).save_pretrained(tmp_path)
    state = load_file(file := tmp_path / "model.safetensors")
    norm = state.pop("model.norm.weight") if change == "lost" else None
    save_file(state | ({"extra": torch.ones(1)} if norm is None else {}), file, {"format": "pt"})
    with pytest.raises(ValueError, match=r"extra|model\.norm\.weight"):
        bidroute.hf.from_pretrained(tmp_path)


def test_a_stock_folder_is_named(tmp_path):
    DENSE["bert"][0]().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no routed layers"):
        bidroute.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_bfloat16_model_keeps_its_float32_prices(tmp_path, name):
    model = converted(DENSE[name][0](), text()).bfloat16()
    model.save_pretrained(tmp_path)
    loaded = bidroute.hf.from_pretrained(tmp_path)
    assert_same(snapshot(loaded), snapshot(model))
    assert type(model).from_pretrained(tmp_path).dtype == torch.bfloat16


def test_t5_keeps_its_float32_layers_under_float16(tmp_path):
    model, batch = converted(DENSE["t5"][0](), translation()), translation()
    model.save_pretrained(tmp_path)
    loaded = bidroute.hf.from_pretrained(tmp_path, dtype=torch.float16)
    assert loaded.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    for each in model, loaded:
        set_compute(each, 1)
    assert_close(loaded(**batch).logits.float(), model(**batch).logits, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("kind", ["converted", "by hand", "swapped"])
def test_an_offloaded_model_runs_and_saves(tmp_path, kind):
    model, batch = llama(kind), text()
    model.save_pretrained(tmp_path / "first")
    places = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = dict.fromkeys(places, "cpu") | {"model.layers.1": "disk"}
    loaded = bidroute.hf.from_pretrained(
        tmp_path / "first", device_map=device_map, offload_folder=tmp_path / "disk"
    )
    with torch.no_grad():
        assert_close(loaded(**batch).logits, model(**batch).logits)
    assert all(
        p.is_meta
        for p in loaded.model.layers[1].mlp.parameters()
        if p.ndim == 3 or (kind == "converted" and p.requires_grad)
    )
    loaded.save_pretrained(tmp_path / "second")
    again = bidroute.hf.from_pretrained(tmp_path / "second")
    assert_close(again(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize("name", SPARSE)
def test_swapped_experts_come_back_and_the_stock_loader_gives_the_original(name, tmp_path):
    stock = SPARSE[name]().eval()
    model = bidroute.hf.swap_experts(copy.deepcopy(stock))
    calibrate(model, [text()])
    set_compute(model, 0.3)
    model.save_pretrained(tmp_path)
    set_compute(assert_comes_back(model, text(), tmp_path), 0.2)
    assert_same(tf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock.state_dict())
    headless, batch = bidroute.hf.restore(tf.AutoModel.from_pretrained(tmp_path), tmp_path), text()
    assert compute(headless, batch) == compute(model, batch)


@pytest.mark.parametrize("own_modules", [False, True])
def test_layers_swapped_in_by_hand_come_back(tmp_path, own_modules):
    model = by_hand(DENSE["llama"][0](), own_modules)
    model.save_pretrained(tmp_path)
    assert_refused(type(model), tmp_path)
    if own_modules:
        with pytest.raises(ValueError, match=r"prepare=|original was built"):
            bidroute.hf.from_pretrained(tmp_path)
    prepare = (lambda stock: by_hand(stock, True)) if own_modules else None
    assert_comes_back(model, text(), tmp_path, prepare=prepare)
    fresh = bidroute.hf.restore(by_hand(DENSE["llama"][0](), own_modules), tmp_path)
    assert_same(snapshot(fresh), snapshot(model))


def test_a_placeholder_covers_towers_and_leaves_the_config_alone(tmp_path):
    model = clip()
    layer = MixtureOfExperts(FeedForwardExperts(16, 8, 2), BiddingRouter(16, 2))
    model.vision_model.encoder.layers[0].mlp = layer
    model.save_pretrained(tmp_path)
    assert_refused(tf.CLIPVisionModel, tmp_path)
    loaded = assert_comes_back(model.eval(), text() | images(), tmp_path)
    assert "bidroute" not in json.dumps([model.config.to_dict(), loaded.config.to_dict()])


def test_config_options_apply(tmp_path):
    converted(DENSE["bert"][0](), text()).save_pretrained(tmp_path)
    loaded = bidroute.hf.from_pretrained(tmp_path, output_hidden_states=True, dtype=torch.float64)
    assert loaded(**text()).hidden_states[-1].dtype == torch.float64


@pytest.mark.parametrize(
    ("name", "layers"), [("bert", None), ("vit", ["vit.embeddings.position_embeddings"])]
)
def test_a_masked_model_is_saved_as_what_it_computes(name, layers, tmp_path):
    model, batch = supermask.learn(DENSE[name][0](), "bernoulli", layers=layers), DENSE[name][1]()
    model.train().save_pretrained(tmp_path)
    for loader in type(model), bidroute.hf:
        assert_same(loader.from_pretrained(tmp_path)(**batch)[0], model.eval()(**batch)[0])


def test_a_model_saved_in_format_1_still_opens_with_its_dial():
    model = bidroute.hf.from_pretrained(SAVED / "format-1")
    case = load_file(SAVED / "format-1-outputs.safetensors")
    batch = {name: case[name] for name in ("input_ids", "attention_mask")}
    assert_close(model(**batch).logits, case["as_saved"], atol=1e-4, rtol=1e-4)
    set_compute(model, 0.3)
    assert_close(model(**batch).logits, case["at_0.3"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["converted", "by hand"])
def test_a_cached_model_loads_without_asking_the_hub(kind, tmp_path, monkeypatch):
    def download(*args, **options):
        asked.append(options["local_files_only"])
        return hf_hub_download(*args, **options)

    model, repo, asked = llama(kind), tmp_path / "models--me--model", []
    monkeypatch.setattr(bidroute.hf.files, "hf_hub_download", download)
    model.save_pretrained(repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    assert_comes_back(model, text(), "me/model", cache_dir=tmp_path, local_files_only=True)
    assert asked == [True]


def test_offline_a_side_file_that_is_not_cached_is_named(tmp_path):
    repo = tmp_path / "models--me--model"
    without = shutil.ignore_patterns("routing")  # as a stock loader leaves the cache
    shutil.copytree(SAVED / "format-2-all/llama", repo / "snapshots" / ("a" * 40), ignore=without)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    with pytest.raises(OSError, match=r"cache has no routing/.*offline"):
        bidroute.hf.from_pretrained("me/model", cache_dir=tmp_path, local_files_only=True)


def test_a_save_over_format_2_ignores_its_side_file(tmp_path):
    shutil.copytree(SAVED / "format-2-all/llama", tmp_path, dirs_exist_ok=True)
    (model := llama("converted")).save_pretrained(tmp_path)
    assert_comes_back(model, text(), tmp_path)


NO_STOCK_FORM = {
    "by hand": lambda: llama("by hand"),
    "by hand, twice": lambda: by_hand(llama("by hand")),
    "upcycled": lambda: bidroute.upcycle(llama("stock").eval(), [text()]),
    "int8": lambda: bidroute.quantize_experts(llama("converted")),
    "published int8": lambda: bidroute.quantize_experts(llama("swapped")),
}


@pytest.mark.parametrize("kind", NO_STOCK_FORM)
def test_the_file_of_weights_alone_keeps_stock_loaders_off(kind, tmp_path):
    (model := NO_STOCK_FORM[kind]()).save_pretrained(tmp_path)
    tf.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert_refused(tf.AutoModelForCausalLM, tmp_path)
    assert any("bidroute_hf_from_pretrained" in key for key in load_file(tmp_path / WEIGHTS))
    assert_comes_back(model, text(), tmp_path)
    model.load_state_dict(model.state_dict())


@pytest.mark.parametrize("kind", ["converted", "swapped", "by hand"])
def test_the_files_that_a_trainer_pushes_hold_the_whole_model(kind, tmp_path):
    llama(kind).save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "config.json",
        "generation_config.json",
        WEIGHTS,
    }
    assert tf.PreTrainedModel.save_pretrained.__code__.co_filename == tf.modeling_utils.__file__
    assert not any("bidroute" in type(finder).__module__ for finder in sys.meta_path)


@pytest.mark.filterwarnings("ignore:A converted MLP runs every unit")
@pytest.mark.parametrize("kind", ["converted", "swapped"])
def test_a_model_that_is_loaded_with_a_quantization_config_saves(kind, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    llama(kind).save_pretrained(tmp_path / "float")
    config = tf.TorchAoConfig(Int8WeightOnlyConfig(version=2), modules_to_not_convert=["lm_head"])
    model = bidroute.hf.from_pretrained(tmp_path / "float", quantization_config=config)
    model.save_pretrained(tmp_path / "int8")
    loaded, batch = bidroute.hf.from_pretrained(tmp_path / "int8"), text()
    assert_same(loaded(**batch).logits, model(**batch).logits)
    assert compute(loaded, batch) == compute(model, batch) < 0.7


def test_a_plain_dense_save_has_no_entry_of_ours(tmp_path):
    model, batch = llama("converted"), text()
    bidroute.stock_model(model).save_pretrained(tmp_path)
    dense, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    set_compute(model, 1)
    real = batch["attention_mask"].bool()
    assert_close(dense(**batch).logits[real], model(**batch).logits[real], atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="no stock form"):
        bidroute.stock_model(llama("by hand"))


@pytest.mark.parametrize("change", ["upcycle", "convert"])
def test_sentence_transformers_ends_with_its_best_model(change, tmp_path):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses, modules

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    tf.BertModel(tf.BertConfig(**TEXT)).save_pretrained(tmp_path / "bert")
    tf.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    parts = modules.Transformer(str(tmp_path / "bert")), modules.Pooling(16), modules.Dense(16, 4)
    model = st.SentenceTransformer(modules=list(parts), device="cpu")
    if change == "upcycle":
        bidroute.upcycle(parts[0].auto_model, [text()])
    else:
        convert(parts[0].auto_model, [text()], target_compute=0.5, steps=2)
    pairs = {"a": ["a b", "c d", "e f", "g h"], "b": ["b c", "d e", "f g", "h a"]}
    data, states = datasets.Dataset.from_dict(pairs), []

    class Scores(tf.TrainerCallback):
        def on_evaluate(self, *args, metrics, **kwargs):
            metrics["eval_score"] = -len(states)  # The first is the best.
            states.append(snapshot(model))

    options = {"max_steps": 3, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    arguments = st.SentenceTransformerTrainingArguments(
        str(tmp_path), learning_rate=0.01, use_cpu=True, report_to=[], **options
    )
    loss = losses.MultipleNegativesRankingLoss(model)
    trainer = st.SentenceTransformerTrainer(model, arguments, data, data, loss, callbacks=[Scores])
    trainer.train()
    assert any(not torch.equal(t, states[-1][key]) for key, t in states[0].items())
    assert_same(snapshot(model), states[0])
