"""The benchmarks of the kernels, end to end, on tiny layers and models."""

import json

import layer
import models
import pytest
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

pytestmark = [pytest.mark.own_device, pytest.mark.exhaustive]
WORDS = ["a", "good", "film", "and", "bad", "one"]
SIZE = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 1}
SIZE |= {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture
def saved(tmp_path):
    """Save a model with a tokenizer, and return its folder and a text."""

    def save(model):
        words = Tokenizer(WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="a"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "m")
        model.save_pretrained(tmp_path / "m")
        (tmp_path / "text.txt").write_text(f"{' '.join(WORDS)}\n" * 1000)
        return str(tmp_path / "m"), tmp_path / "text.txt"

    return save


def cases(printed):
    """The first cell of each row of a table."""
    return [line.split(" | ")[0][2:] for line in printed.splitlines() if line.startswith("|")][2:]


def test_the_layer_is_timed_beside_the_peer_and_the_floor(monkeypatch, tmp_path):
    monkeypatch.setattr(layer, "HELD_OUT_SHAPES", [layer.Shape("fine", 16, 8, 4, 2, 40)])
    options = {"compiled": False, "seconds": 0, "device": "cpu", "out": tmp_path / "out.json"}
    layer.main("float32", held_out=True, **options)
    rows = json.loads(options["out"].read_text())["rows"]
    assert [row["pass"] for row in rows] == ["infer", "train"]
    assert all({"top-k", "bidding", "peer eager", "floor 0"} <= row["ms"].keys() for row in rows)


def test_a_published_model_is_timed_in_prefill_and_decoding(saved, capsys):
    config = transformers.GraniteMoeConfig(**SIZE, num_local_experts=4, num_experts_per_tok=2)
    name, text = saved(transformers.GraniteMoeForCausalLM(config))
    models.published(name, text, prefill=8, seconds=0, int8=True)
    assert cases(capsys.readouterr().out) == ["prefill of 8 tokens", "decoding one token"]
    models.int8_quality(name, text, count=2, length=8)
    assert cases(capsys.readouterr().out) == ["float32", "int8"]


def test_int8_is_timed_beside_torchao(capsys):
    import int8_rivals

    int8_rivals.main(64, 1, ((1, 3),), compiled=False, seconds=0)
    assert cases(capsys.readouterr().out) == ["1 × 3 tokens"]
