"""Lets a `Trainer` resume from its own checkpoints.

It hands a file's entries to `load_state_dict` as they are. That misses the routing beside them,
and every key that transformers renamed as it saved, with no more than a warning.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.utils import CONFIG_NAME

from bidroute.hf.files import Checkpoint
from bidroute.hf.loader import whole_state
from bidroute.hf.places import transformers_model
from bidroute.routes.mlp.stock import prefixed, under
from bidroute.routes.saved import fitted


def load_checkpoint(load: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Call the trainer's own `load`, whose first argument is a folder."""
    with _supplying(trainer, [*args, *kwargs.values()][0]):
        load(trainer, *args, **kwargs)


def load_best(load: Callable[[Trainer], None], trainer: Trainer) -> None:
    """Call the trainer's own `load` of its best checkpoint."""
    with _supplying(trainer, str(trainer.state.best_model_checkpoint)):
        load(trainer)


@contextmanager
def _supplying(trainer: Trainer, folder: str) -> Iterator[None]:
    """Within this, the model loads all of `folder`, whatever `state_dict` it is handed."""
    # Adapters, plain modules and sharded models are saved under their own keys, with no config.
    sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if sharded or not Path(folder, CONFIG_NAME).exists():
        yield
        return
    model = transformers_model(trainer.model)
    saved = fitted(model, whole_state(model, Checkpoint(folder, {})))

    def supply(_: nn.Module, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for key in under(state, prefix):
            del state[prefix + key]
        state.update(prefixed(prefix, saved))

    with model.register_load_state_dict_pre_hook(supply):
        yield
