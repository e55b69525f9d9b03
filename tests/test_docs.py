"""Runs the `python` blocks of each page, in order. `py` blocks are fragments.

The tutorials run as they are written, with their commands, on stand-ins for what they download.
"""

import io
import json
import random
import re
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.own_device
ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
SNIPPETS = {
    name: "\n".join(code for language, code in blocks if language == "python")
    for name, blocks in PAGES.items()
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.onnx] * ("onnx" in code))
        for name, code in SNIPPETS.items()
        # test_extending.py runs architecture.md. restore would refuse two of each of its classes.
        if code and not name.startswith(("tutorial", "architecture"))
    ],
)
def test_a_pages_snippets_run_and_build_a_model(page):
    names = {"__name__": "page"}
    exec(SNIPPETS[page], names)
    assert any(isinstance(value, nn.Module) for value in names.values())


def test_the_bidnet_tutorial_trains_a_model_that_loads_as_it_was_saved(monkeypatch):
    import datasets
    from PIL import Image

    pixels = torch.randint(256, (64, 32, 32, 3), dtype=torch.uint8).numpy()
    rows = {"img": [Image.fromarray(each) for each in pixels], "label": [0, 9] * 32}
    splits = dict.fromkeys(["train", "test"], datasets.Dataset.from_dict(rows))
    monkeypatch.setattr(datasets, "load_dataset", lambda name: splits)

    names = {"__name__": "page"}
    exec(SNIPPETS["tutorial-bidnet.md"], names)
    images = names["test_images"]
    torch.testing.assert_close(names["loaded"](images), names["model"](images))


@pytest.mark.usefixtures("clock")
def test_the_speed_up_tutorial_ends_in_a_server_that_answers(monkeypatch):
    import datasets
    import transformers as tf
    from architectures import TEXT
    from typer.testing import CliRunner

    from bidroute_cli.app import app

    # A folder comes before a model of the same name on the hub.
    folder = "sentence-transformers/all-MiniLM-L6-v2"
    words = [letter * 20 for letter in "abcdefghij"]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tf.BertModel(tf.BertConfig(**TEXT)).save_pretrained(folder)
    tf.BertTokenizer({word: at for at, word in enumerate(vocabulary)}).save_pretrained(folder)
    draw = random.Random(0)
    rows = {"text": [" ".join(draw.choices(words, k=12)) for _ in range(32)]}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"validation": rows, "test": rows})

    names = {"__name__": "page"}
    for language, code in PAGES["tutorial-speed-up.md"]:
        if language == "python":
            exec(code, names)
        elif code.startswith("bidroute "):
            # So few samples vouch for no small loss, and the made-up clock runs fast.
            lenient = ["--max-loss", "0.3", "--time-limit", "1e5"] * ("speed-up" in code)
            done = CliRunner().invoke(app, shlex.split(code)[1:] + lenient, catch_exceptions=False)
            assert done.exit_code == 0, done.stderr

    assert names["rough"].shape == names["usual"].shape
    body = b'["one", "two"]'
    request = {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
    (answer,) = names["app"](request, lambda *_: None)
    assert torch.tensor(json.loads(answer)).shape == (2, TEXT["hidden_size"])
