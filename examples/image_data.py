"""Loads a small image data set into memory, for the examples."""

from typing import NamedTuple

import datasets
import numpy as np
import torch
from torch import Tensor


class Split(NamedTuple):
    images: Tensor  # [images, height, width, channels], uint8
    labels: Tensor


class Data(NamedTuple):
    train: Split
    validation: Split  # held out from the data set's own train split
    test: Split
    classes: list[str]


def load(source: str, validation_share: float = 0.05) -> Data:
    """Read `source`, a hub id or a folder, which has train and test splits of labelled images."""
    try:
        splits = datasets.load_dataset(source)
    except (OSError, datasets.exceptions.DatasetsError) as error:
        raise SystemExit(
            f"Cannot load {source!r}: {error}\nWith no network, download the data set's "
            "train*.parquet and test*.parquet elsewhere, and pass their folder as --data."
        ) from error
    features = next(iter(splits.values())).features
    columns = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
    if not ({"train", "test"} <= splits.keys() and columns and "label" in features):
        raise SystemExit(
            f"{source!r} must have train and test splits with images and a label column, got the "
            f"splits {list(splits)} with the columns {list(features)}."
        )

    def read(split: datasets.Dataset) -> Split:
        images = np.stack([np.atleast_3d(image) for image in split[:][columns[0]]])
        return Split(
            torch.from_numpy(images), torch.tensor(split.select_columns("label")[:]["label"])
        )

    train, test = read(splits["train"]), read(splits["test"])
    order = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))
    held_out = max(round(validation_share * len(order)), 1)
    rest, validation = (
        Split(*(t[rows] for t in train)) for rows in (order[held_out:], order[:held_out])
    )
    numbers = [str(label) for label in range(int(train.labels.max()) + 1)]
    return Data(rest, validation, test, getattr(features["label"], "names", numbers))
