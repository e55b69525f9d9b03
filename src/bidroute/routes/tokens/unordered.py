"""Recognises a block that doesn't know where a token stands.

There, a repeated token gives what one copy with log(copies) on its attention mask gives, in any
order. That finds the mask's argument too.
"""

import math
import warnings
from itertools import product

import torch
from torch import Tensor, nn

from bidroute._utils.rejections import Rejection
from bidroute._utils.tensors import error, mismatch
from bidroute.routes.tokens.blocks import Block, Call, Convention

SHORT = 24


def unordered_convention(module: nn.Module, call: Call) -> Convention | None:
    """Try each argument as the mask, in each shape and layout, and then none."""
    given = [name for name, value in call.named.items() if value is not None and value is not False]
    names = dict.fromkeys([*Block(module, Convention("", 0)).names[1:], *call.named])
    for (mask, dims), length_first in product([*product(names, (4, 2)), ("", 2)], (False, True)):
        harmless = tuple(name for name in given if name != mask)
        convention = Convention(mask, dims, length_first, harmless=harmless)
        if joins_anywhere(block := Block(module, convention), call, 2, SHORT):
            return convention._replace(true_is_real=not (mask and _true_hides(block, call)))
    return None


def _tokens(call: Call, samples: int, length: int) -> Tensor:
    rows: Tensor = call.x.flatten(0, 1)
    return rows[
        torch.arange(samples * length, device=rows.device).view(samples, -1) * 7 % len(rows)
    ]


def joins_anywhere(block: Block, call: Call, samples: int, length: int) -> bool:
    """Whether copies of a token act as one heavier token, in any order and beside a hidden one."""
    copies = length // 2
    x = _tokens(call, samples, length - copies + 2)
    distinct = x[:, 1:]
    repeated = torch.cat([distinct, distinct[:, -1:].expand(-1, copies - 1, -1)], 1)
    order = torch.randperm(x.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    hidden = x.new_zeros(x.shape[:2])
    hidden[:, 0] = torch.finfo(x.dtype).min
    weighted = hidden.clone()
    weighted[:, -1] = math.log(copies)

    def shuffled(bias: Tensor) -> Tensor:
        y, _ = block.run(x[:, order], bias[:, order], call.named)
        return y[:, order.argsort()][:, 1:]

    # A block may reject an argument that is not its mask, or warn of it.
    with Rejection() as rejection, warnings.catch_warnings(action="ignore"):
        expected, out = block.run(repeated, None, {})
        # With no mask, a switch such as is_causal may count that a mask overrides.
        as_called, _ = block.run(repeated, None, call.named)
        right, wrong = shuffled(weighted), shuffled(hidden)
    if rejection:
        return False
    if isinstance(out, tuple) and any(extra is not None for extra in out[1:]):
        return False
    if mismatch(as_called, expected) >= 1:
        return False
    expected = expected[:, : distinct.shape[1]]
    # Across the wrong dimension, or within the rounding of 16 bits, an ignored mask would pass.
    heeded = error(wrong, expected) > max(3 * error(right, expected), 1e-6)
    return heeded and mismatch(right, expected) < 1


def _true_hides(block: Block, call: Call) -> bool:
    """Whether true in a boolean mask hides a token. In torch's attention kernel it shows one."""
    x = _tokens(call, 2, SHORT)
    marked = (torch.arange(SHORT, device=x.device) >= 2).expand(2, -1)
    with Rejection() as rejection:
        actual, expected = block.run(x, marked, call.named)[0], block.run(x[:, :2], None, {})[0]
        shown = block.run(x[:, 2:], None, {})[0]
    if rejection:  # It takes no boolean mask, so it will be given none.
        return False
    return mismatch(actual[:, :2], expected) < min(1, mismatch(actual[:, 2:], shown))
