"""The files that `save_pretrained` leaves for a model with our layers.

If all of them have a stock form, that is a stock checkpoint with a routing file beside it. If not,
and in format 1, it is the whole `state_dict`, with a config that stock loaders refuse.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from bidroute.checkpoint import records
from bidroute.hf.places import Samples

# In a folder of its own, since some servers take every *.safetensors for a shard.
ROUTING_NAME = "routing/bidroute.safetensors"
HUB_OPTIONS = [
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
]


class RoutingFile(NamedTuple):
    """What turns a stock model into the saved one."""

    state: dict[str, Tensor]  # the entries that the stock checkpoint doesn't have, in their order
    samples: Samples  # of the stock weights
    dial_holds: bool  # whether the dial was found for just these weights

    def write(self, path: Path) -> None:
        notes = {"format": records.FORMAT, **self._asdict(), "state": list(self.state)}
        tensors = {key: t.cpu().contiguous().clone() for key, t in self.state.items()}
        path.parent.mkdir(exist_ok=True)
        save_file(tensors, unfinished := path.with_suffix(".tmp"), {"bidroute": json.dumps(notes)})
        unfinished.replace(path)

    @classmethod
    def read(cls, path: str) -> RoutingFile:
        with safe_open(path, "pt") as file:
            notes = json.loads(file.metadata()["bidroute"])
            records.check_format(notes["format"])
            state = {key: file.get_tensor(key) for key in notes["state"]}
        return cls(state, notes["samples"], notes["dial_holds"])


class Checkpoint:
    """A folder or a hub id, read with the `options` of transformers' `from_pretrained`."""

    def __init__(self, source: str | Path, options: Mapping[str, Any]) -> None:
        self.source = source
        self.variant: str | None = options.get("variant")
        self.hub = {name: options[name] for name in HUB_OPTIONS if name in options}
        self._unreachable: set[str] = set()  # files that the hub may or may not have
        path = self._find(ROUTING_NAME)
        self.routing = None if path is None else RoutingFile.read(path)

    def weights(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], bool]:
        """The main files' tensors under their names in `model`, and whether those are all.

        Any that transformers merges or reshapes as it loads them are left out.
        """
        mapping = get_model_conversion_mapping(model)
        renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, WeightConverter)]
        saved = {key: t for file in self._files() for key, t in load_file(file).items()}
        own, ours = model.state_dict(), tuple(f"{name}." for name in records.read_all(saved))
        state = {}
        for key, tensor in saved.items():
            renamed, converter = rename_source_key(key, renamings, converters)[:2]
            if converter is None or key.startswith(ours):
                renamed = rename_source_key(key, renamings, [])[0]
                state[key if key in own and renamed not in own else renamed] = tensor
        return state, len(state) == len(saved)

    def check_reached(self, name: str) -> None:
        """Raise if the file of this name was not found because the hub could not be asked."""
        if name in self._unreachable:
            raise OSError(
                f"The cache has no {with_variant(name, self.variant)} of {self.source}, and the "
                "hub is out of reach or offline mode is on. Load the model with bidroute.hf once "
                "while online: a stock loader doesn't fetch the routing."
            )

    def _files(self) -> list[str]:
        """As transformers does, prefer a single file to shards."""
        if single := self._find(SAFE_WEIGHTS_NAME):
            return [single]
        index = self._find(SAFE_WEIGHTS_INDEX_NAME)
        if index is None:
            self.check_reached(SAFE_WEIGHTS_NAME)
            raise FileNotFoundError(f"{self.source} has no weights that save_pretrained wrote")
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        return [self._fetch(shard) for shard in sorted(shards)]

    def _find(self, name: str) -> str | None:
        """None if there is no such file, or if the hub is out of reach and the cache has none."""
        try:
            return self._fetch(with_variant(name, self.variant))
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


def with_variant(name: str, variant: str | None) -> str:
    """The name of a file of this variant, by transformers' rule."""
    stem, _, suffix = name.rpartition(".")
    return name if variant is None else f"{stem}.{variant}.{suffix}"
