"""Reads raw samples: texts or pairs of them, RGB images, or audio."""

import glob
import io
import random
from pathlib import Path
from typing import Any

import datasets
import soundfile
import soxr
from PIL.Image import Image

from bidroute_cli.tables import Columns, column_named, read_table, texts_in

_MOST = 3000
_SIDE = 512  # pixels, of which an image keeps at least as many on its shorter side
_TABLES = ".csv", ".tsv", ".json", ".jsonl", ".txt"


def read(data: str, kind: str, columns: Columns, rate: int = 16000) -> list[Any]:
    """Samples of a `kind`, "text", "pair", "image" or "audio", from a file, a folder or the hub."""
    path, textual = Path(data), kind in ("text", "pair")
    if path.suffix.lower() in _TABLES and not path.is_dir():
        if not textual:
            raise ValueError(f"The model takes {kind} samples. Give a folder of such files.")
        return _some(texts_in(read_table(path, columns), data, columns, kind == "pair"))
    rows = _first_split(data)
    if textual:
        plain = [name for name, own in rows.features.items() if isinstance(own, datasets.Value)]
        names = [column_named(rows.features, name, data) for name in columns.names]
        table = rows.select_columns(plain).to_dict()
        return _some(texts_in(table, data, Columns(names), kind == "pair"))

    wanted = datasets.Image if kind == "image" else datasets.Audio
    found = [name for name, own in rows.features.items() if isinstance(own, wanted)]
    names = [column_named(rows.features, name, data) for name in columns.names] or found
    if len(names) != 1 or names[0] not in found:
        raise ValueError(
            f"The model takes {kind} samples, and {data} has those in the columns {found}. It "
            "needs one, which --column can name."
        )
    rows = rows.select(_some(list(range(len(rows))))).select_columns(names)
    if kind == "image":
        return [_shrunk(row[names[0]].convert("RGB")) for row in rows]
    files = rows.cast_column(names[0], datasets.Audio(decode=False))[names[0]]
    return [_heard(file, rate) for file in files]


def describe(sample: Any) -> str:
    """One sample, in a line."""
    if isinstance(sample, Image):
        return f"an image of {sample.width} × {sample.height} pixels"
    if not isinstance(sample, str | tuple):
        return f"a clip of {len(sample)} values"
    texts = [sample] if isinstance(sample, str) else sample
    return " with ".join(repr(text if len(text) < 120 else f"{text[:117]}...") for text in texts)


def _some[T](samples: list[T]) -> list[T]:
    """At most so many, in their order."""
    picked = random.Random(0).sample(range(len(samples)), min(len(samples), _MOST))
    return [samples[at] for at in sorted(picked)]


def _shrunk(image: Image) -> Image:
    """Thousands of whole photographs would not fit in memory."""
    return image.reduce(max(min(image.size) // _SIDE, 1))


def _heard(file: dict[str, Any], rate: int) -> Any:
    source = io.BytesIO(file["bytes"]) if file["bytes"] else file["path"]
    try:
        channels, own = soundfile.read(source, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{file['path']} cannot be read as audio: {error}") from error
    return soxr.resample(channels.mean(1), own, rate)


def _first_split(data: str) -> Any:
    """Of a Parquet file, a folder or a data set on the hub. That is train, if there is one."""
    if (path := Path(data)).suffix.lower() == ".parquet":
        return datasets.load_dataset("parquet", data_files=glob.escape(data), split="train")
    if path.is_file():
        raise ValueError(f"The name of {data} must end in {', '.join(_TABLES)} or .parquet.")
    source = datasets.load_dataset_builder(data)
    if source.name == "audiofolder":  # Loading it would take torchcodec and FFmpeg.
        files = next(iter(source.config.data_files.values()))
        clips = [{"path": f} for f in files if Path(f).suffix.lower() in source.EXTENSIONS]
        return datasets.Dataset.from_dict({"audio": clips}).cast_column("audio", datasets.Audio())
    if source.name in ("csv", "json", "text") and path.is_dir():
        raise ValueError(f"{data} is a folder of tables. Name one of its files.")
    return next(iter(datasets.load_dataset(data).values()))
