"""Fixtures of data, for the examples and benchmarks."""

import numpy as np
import pytest


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Noise, which is redder in one class and bluer in the other."""
    import datasets
    from PIL import Image

    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"]))
    for split, size in {"train": 200, "test": 48}.items():
        pixels = random.integers(128, size=(size, 32, 32, 3), dtype=np.uint8)
        pixels[::2, ..., 0] += 127
        pixels[1::2, ..., 2] += 127
        columns = {"img": [Image.fromarray(p) for p in pixels], "label": [0, 1] * (size // 2)}
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / f"{split}.parquet")
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("a good film, [bold] and a bad one\n" * 400)
    return tmp_path / "text.txt"
