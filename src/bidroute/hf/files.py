"""Reads the tensors that `save_pretrained` wrote."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from bidroute.checkpoint import migration, records
from bidroute.checkpoint.records import KEY, baked_in
from bidroute.hf.places import Samples

HUB_OPTIONS = [
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
]


class Checkpoint:
    """A folder or a hub id, read with the `options` of transformers' `from_pretrained`.

    Attributes:
        samples: Of the stock weights, if format 2 has noted them.
        dial_held: Whether the dial was found for those, if format 2 has noted it.
    """

    def __init__(self, source: str | Path, options: Mapping[str, Any]) -> None:
        self.source = source
        self.variant: str | None = options.get("variant")
        self.hub = {name: options[name] for name in HUB_OPTIONS if name in options}
        self.samples: Samples | None = None
        self.dial_held: bool | None = None
        self._unreachable: set[str] = set()  # files that the hub may or may not have
        # They are mapped into memory, and only what is used gets read.
        self._main = {key: t for file in self._files() for key, t in load_file(file).items()}
        self._side: dict[str, Tensor] = {}
        # A save of today's format may have left an earlier side file lying.
        self._records = records.read_all(self._main)
        ours = bool(self._records or baked_in(self._main))
        if not ours and (path := self._find(migration.SIDE_FILE)):
            with safe_open(path, "pt") as file:
                found = migration.side_file(file.metadata(), load_file(path))
            self._side, self.samples, self.dial_held = found
            ours = bool(records.read_all(self._side) or baked_in(self._main | self._side))
        if not ours:
            self._check_reached(migration.SIDE_FILE)
            raise ValueError(
                f"{source} has no routed layers. Use a stock model and its loader, or if an "
                f"earlier bidroute saved it, copy the whole folder with {migration.SIDE_FILE}."
            )

    def tensors(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], bool]:
        """The tensors under their names in `model`, and whether those are all.

        Any that transformers merges or reshapes as it loads them are left out.
        """
        mapping = get_model_conversion_mapping(model)
        renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, WeightConverter)]
        own, ours = model.state_dict(), tuple(f"{name}." for name in self._records)

        def renamed(key: str) -> str:
            new: str = rename_source_key(key, renamings, [])[0]
            if layer := next((each for each in ours if key.startswith(each)), None):
                # A rule for the model's own "experts" may match within our layer, and add a level.
                place = rename_source_key(layer + KEY, renamings, [])[0].removesuffix(KEY)
                kept = place + key.removeprefix(layer)
                new = new if new.count(".") == kept.count(".") else kept
            return key if key in own and new not in own else new

        state = {
            renamed(key): tensor
            for key, tensor in self._main.items()
            if key.startswith(ours) or rename_source_key(key, renamings, converters)[1] is None
        }
        return state | self._side, len(state) == len(self._main)

    def _check_reached(self, name: str) -> None:
        """Raise if the file of this name was not found because the hub could not be asked."""
        if name in self._unreachable:
            raise OSError(
                f"The cache has no {_with_variant(name, self.variant)} of {self.source}, and the "
                "hub is out of reach or offline mode is on. Load the model with bidroute.hf once "
                "while online."
            )

    def _files(self) -> list[str]:
        """As transformers does, prefer a single file to shards."""
        single = self._find(SAFE_WEIGHTS_NAME)
        local = Path(self.source).is_dir()
        index = self._find(SAFE_WEIGHTS_INDEX_NAME) if local or not single else None
        if single and index and _written(index) > _written(single):
            raise ValueError(
                f"{single} is left from an earlier save than the shards beside it, and "
                "transformers would load it instead. Delete it."
            )
        if single:
            return [single]
        if index is None:
            self._check_reached(SAFE_WEIGHTS_NAME)
            raise FileNotFoundError(f"{self.source} has no weights that save_pretrained wrote")
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        return [self._fetch(shard) for shard in sorted(shards)]

    def _find(self, name: str) -> str | None:
        """None if there is no such file, or if the hub is out of reach and the cache has none."""
        try:
            return self._fetch(_with_variant(name, self.variant))
        except LocalEntryNotFoundError:
            self._unreachable.add(name)
        except RemoteEntryNotFoundError, FileNotFoundError:
            pass
        return None

    def _fetch(self, name: str) -> str:
        if Path(self.source).is_dir():
            path = Path(self.source, self.hub.get("subfolder") or "", name)
            path.stat()  # It raises if the file is missing.
            return str(path)
        options = {key: value for key, value in self.hub.items() if key != "proxies"}  # now unused
        found: str = hf_hub_download(str(self.source), name, **options)
        return found


def _written(path: str) -> int:
    return Path(path).stat().st_mtime_ns


def _with_variant(name: str, variant: str | None) -> str:
    """The name of a file of this variant, by transformers' rule."""
    stem, _, suffix = name.rpartition(".")
    return name if variant is None else f"{stem}.{variant}.{suffix}"
