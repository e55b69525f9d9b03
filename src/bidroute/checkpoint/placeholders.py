"""Makes a stock loader fail on a model that has no stock form, rather than leave random weights.

transformers only warns of a weight that is missing, but raises if one has the wrong shape. So where
a stock weight is gone, the `state_dict` has a single zero under its name. Being in the file of
weights, that holds whatever becomes of the config.
"""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# The loader lists the entries that it doesn't know, so this name tells its reader what to do.
ADVICE = "load_this_model_with_bidroute_hf_from_pretrained"
RESERVED = "bidroute_placeholder"  # the attribute of a module that has one


def reserve(module: nn.Module, key: str, ndim: int, undo: ExitStack) -> None:
    """Have `module` save a placeholder for the weight `key`, and ignore it when it loads."""
    vars(module)[RESERVED] = key, ndim
    undo.callback(vars(module).pop, RESERVED)
    # torch.distributed.checkpoint follows each key from attribute to attribute.
    for name in key, ADVICE:
        first, *rest = name.split(".")
        if not hasattr(module, first):
            vars(module)[first] = functools.reduce(_holding, reversed(rest), None)
            undo.callback(vars(module).pop, first)
    undo.enter_context(module.register_state_dict_post_hook(partial(_save, key, ndim)))
    undo.enter_context(module.register_load_state_dict_post_hook(partial(_forgive, key)))


def placeholders_in(state: Mapping[str, Tensor]) -> set[str]:
    """The keys of a `state_dict` that are only placeholders."""
    advice = {key for key in state if key.endswith(ADVICE)}
    hosts = tuple(key.removesuffix(ADVICE) for key in advice)
    # Of real entries, scalars have no dimensions and nothing else has two of size 1.
    beside = (key for key in state if key.startswith(hosts))
    return advice | {key for key in beside if state[key].ndim > 1 and state[key].numel() == 1}


def _holding(inner: object, name: str) -> SimpleNamespace:
    return SimpleNamespace({name: inner})


def _save(key: str, ndim: int, _: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    for name in key, ADVICE:
        state[prefix + name] = torch.zeros([1] * ndim, device="cpu")


def _forgive(key: str, _: nn.Module, keys: Any) -> None:
    """This hook isn't told the module's prefix, but the advice beside the placeholder has it."""
    hosts = [each.removesuffix(ADVICE) for each in keys.unexpected_keys if each.endswith(ADVICE)]
    for host in hosts:
        if host + key in keys.unexpected_keys:
            keys.unexpected_keys.remove(host + key)
            keys.unexpected_keys.remove(host + ADVICE)
