import json
import subprocess
import sys
from importlib import metadata

import pytest
import transformers as tf
from architectures import DENSE, IMAGE, TEXT
from PIL import Image
from typer.testing import CliRunner

import bidroute.hf
import bidroute_cli
from bidroute.hf.tasks import task_of
from bidroute_cli.app import app
from bidroute_cli.folder import staged

pytestmark = pytest.mark.own_device
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "film"]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def saved(name, folder):
    """A model's folder, and its data."""
    stock, data = folder / "stock", folder / "data"
    data.mkdir()
    if name == "vit":
        tf.ViTForImageClassification(tf.ViTConfig(**IMAGE)).save_pretrained(stock)
        tf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(stock)
        for index in range(30):
            Image.new("L" if index % 2 else "RGBA", (9, 7), 8 * index).save(data / f"{index}.png")
        return stock, data
    DENSE[name][0]().save_pretrained(stock)
    names = {"model_input_names": ["input_ids", "attention_mask"]}
    tf.BertTokenizer({w: i for i, w in enumerate(WORDS)}, **names).save_pretrained(stock)
    (data / "lines.txt").write_text("a good film\ngood\nfilm a\n" * 10)
    return stock, data / "lines.txt"


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize(
    ("name", "kind"), [("vit", "ImageClassificationPipeline"), ("llama", "TextGenerationPipeline")]
)
def test_a_model_is_sped_up_saved_loaded_and_compared(name, kind, tmp_path):
    (stock, data), out = saved(name, tmp_path), tmp_path / "new" / "fast"
    options = "--max-loss", "3e-1", "--time-limit", 1e5, "--max-new-tokens", 3, "--json"
    done = run("speed-up", stock, data, "--output", out, *options)
    assert done.exit_code == 0, done.stderr
    report = json.loads(done.stdout)
    assert report == json.loads((out / "report.json").read_text())
    assert "bidroute.hf.load('fast')" in (out / "README.md").read_text("utf-8")
    assert (out / "model.safetensors").stat().st_mode == (out / "quality.png").stat().st_mode

    loaded = bidroute.hf.load(out)
    assert type(loaded).__name__ == kind
    assert bidroute.report(loaded).to_dict() == report
    stock_row, ours = json.loads(run("compare", out, data, "--json").stdout)["rows"]
    assert (stock_row["route"], ours["compute"]) == ("stock", report["chosen"]["compute"])


def test_no_gain_has_its_own_exit_code_and_leaves_no_folder(tmp_path):
    stock, data = saved("vit", tmp_path)
    done = run("speed-up", stock, data, "--output", tmp_path / "out", "--max-loss", 1e-9)
    assert done.exit_code == 3
    assert {each.name for each in tmp_path.iterdir()} == {"stock", "data"}


def test_bad_input_gets_one_line_and_changes_nothing(tmp_path):
    stock, data = saved("vit", tmp_path)
    for arguments, code, message in [
        ((data, "--output", stock, "--overwrite"), 1, "speed-up didn't write it"),
        ((tmp_path / "a.csv", "--output", tmp_path / "out"), 1, "takes image samples"),
        ((data, "--output", tmp_path / "out", "--max-loss", 1), 2, "such as 0.01 for 1%"),
    ]:
        done = run("speed-up", stock, *arguments)
        assert (done.exit_code, done.stdout) == (code, "")
        assert message in done.stderr
    assert "has no bidroute.json" in run("compare", stock, data).stderr
    assert {each.name for each in tmp_path.iterdir()} == {"stock", "data"}


def test_a_folder_is_replaced_only_when_asked_and_only_by_a_whole_one(tmp_path):
    def write(text, overwrite, fail=False):
        with staged(tmp_path / "out", overwrite) as folder:
            for name in "report.json", "bidroute.json":
                (folder / name).write_text(text)
            if fail:
                raise KeyboardInterrupt

    write("first", False)
    with pytest.raises(FileExistsError, match="--overwrite"):
        write("second", False)
    with pytest.raises(KeyboardInterrupt):
        write("second", True, fail=True)
    assert (tmp_path / "out" / "report.json").read_text() == "first"
    write("third", True)
    assert [each.read_text() for each in tmp_path.glob("*/report.json")] == ["third"]
    assert [each.name for each in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("architecture", "labels", "task"),
    [
        ("BertModel", 2, "embeddings"),
        ("BertForSequenceClassification", 1, "reranking"),
        ("BertForSequenceClassification", 3, "text-classification"),
        ("BertForQuestionAnswering", 2, "model"),
    ],
)
def test_the_task_follows_from_the_config(architecture, labels, task, tmp_path):
    tf.BertConfig(**TEXT, architectures=[architecture], num_labels=labels).save_pretrained(tmp_path)
    assert task_of(str(tmp_path)) == task


def test_help_imports_no_torch():
    code = (
        "import sys, bidroute_cli\ntry: bidroute_cli.main()\nfinally: print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, "speed-up", "--help"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "--max-loss" in output
    assert output.split()[-1] == "False"


def test_the_version_is_the_installed_one():
    result = run("--version")
    assert (result.exit_code, result.stdout) == (0, f"bidroute {metadata.version('bidroute')}\n")


def test_a_missing_extra_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(SystemExit, match=r'needs soxr.*pip install "bidroute\[cli\]"'):
        bidroute_cli.main()
