"""The example that speeds up a pretrained model, and how it reads a user's files."""

import json
import wave

import convert_pretrained
import numpy as np
import pytest
import sample_data
import transformers as tf
from architectures import DENSE, IMAGE
from PIL import Image
from safetensors.torch import load_file

from bidroute.checkpoint.records import read_all

pytestmark = pytest.mark.own_device
TEXTS = ["a good film", "NA", "bad, and «dull»"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,a good film\n2,NA\n3,"bad, and «dull»"\n'),
        ("[B].CSV", '\ufefftext\r\na good film\r\nNA\r\n"bad, and «dull»"\r\n\r\n'),
        ("c.tsv", "label\ttext\n1\ta good film\n0\tNA\n0\tbad, and «dull»\n1\t\n"),
        ("d.jsonl", "".join(json.dumps({"id": 1, "text": t}) + "\n" for t in [*TEXTS, None])),
        ("e.txt", "\ufeff" + "\r\n\r\n".join(TEXTS)),
    ],
)
def test_texts_are_read_from_any_file(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert sorted(sample_data.read(str(tmp_path / name), "text", None)) == sorted(TEXTS)


def test_an_ambiguous_column_is_not_guessed(tmp_path):
    (path := tmp_path / "rows.csv").write_text("id,question,context\nq1,who,she did\n")
    with pytest.raises(ValueError, match=r"\['id', 'question', 'context'\].*--columns"):
        sample_data.read(str(path), "text", None)
    assert sample_data.read(str(path), "text", ["question", "context"]) == [("who", "she did")]
    with pytest.raises(ValueError, match="takes image"):
        sample_data.read(str(path), "image", None)
    (path := tmp_path / "semicolons.csv").write_text("id;text\n1;good\n")
    with pytest.raises(ValueError, match="with commas"):
        sample_data.read(str(path), "text", None)


def test_audio_is_read_as_one_channel_at_the_models_rate(tmp_path):
    with wave.open(str(tmp_path / "clip.wav"), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.full(2 * 4000, 8192, np.int16).tobytes())
    (clip,) = sample_data.read(str(tmp_path), "audio", None)
    assert (clip.shape, np.median(clip)) == ((8000,), pytest.approx(0.25, abs=0.01))


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("name", ["vit", "llama"])
def test_a_model_is_sped_up_saved_and_compared(name, tmp_path):
    stock, data = tmp_path / "stock", tmp_path / "data"
    data.mkdir()
    if name == "vit":
        tf.ViTForImageClassification(tf.ViTConfig(**IMAGE)).save_pretrained(stock)
        tf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(stock)
        for index in range(30):
            Image.new("L" if index % 2 else "RGBA", (9, 7), 8 * index).save(data / f"{index}.png")
    else:
        DENSE[name][0]().save_pretrained(stock)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "film"]
        names = {"model_input_names": ["input_ids", "attention_mask"]}
        tf.BertTokenizer({w: i for i, w in enumerate(words)}, **names).save_pretrained(stock)
        (data := data / "lines.txt").write_text("a good film\ngood\n" * 15)
    convert_pretrained.main(str(stock), str(data), max_loss=0.3, time_limit=1e5, out=tmp_path)
    assert read_all(load_file(tmp_path / "model" / "model.safetensors"))
    assert (tmp_path / "table.txt").read_text(encoding="utf-8").split()[:3] == [
        "route",
        "compute",
        "runtime",
    ]
