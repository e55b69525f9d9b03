"""Lottery tickets and supermasks, for the weight matrices of any model.

After "Deconstructing Lottery Tickets: Zeros, Signs, and the Supermask" (Zhou, Lan, Liu and
Yosinski, 2019). A set of masks is a dict from layer names to boolean tensors; `initial` is a copy
of the model's `state_dict` from before training.
"""

from bidroute.supermask.criteria import CRITERIA, select
from bidroute.supermask.learned import learn, mask_experts
from bidroute.supermask.masks import bake, masks
from bidroute.supermask.storage import load, save
from bidroute.supermask.tickets import apply, prune_iteratively

__all__ = [
    "CRITERIA",
    "apply",
    "bake",
    "learn",
    "load",
    "mask_experts",
    "masks",
    "prune_iteratively",
    "save",
    "select",
]
