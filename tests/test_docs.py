"""Runs the `python` blocks of each page, in order. `py` blocks are fragments."""

import re
from pathlib import Path

import pytest
from torch import nn

pytestmark = pytest.mark.own_device
ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    # test_extending.py runs this one. restore would refuse its classes if there were two of each.
    if page.name != "architecture.md"
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.onnx] * any("onnx" in block for block in blocks))
        for name, blocks in PAGES.items()
        if blocks
    ],
)
def test_a_pages_snippets_run_and_build_a_model(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    exec("\n".join(PAGES[page]), names)
    assert any(isinstance(value, nn.Module) for value in names.values())
