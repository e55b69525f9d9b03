"""Whether a call reads only the last token of a causal stack.

A join lets a token see a little of its future, so no other call may have any.
"""

from typing import Any

from torch import Tensor

from bidroute.routes.reader import Reader

_KEPT = "logits_to_keep"


def reads_last_token(reader: Reader | None) -> bool:
    """Whether this thread is in a call of the reader's model that reads no other."""
    if reader is None or (call := reader.call) is None:
        return False
    kept = call.named.get(_KEPT) if _KEPT in reader.names else 1
    return isinstance(kept, int) and kept == 1 and not call.asks_for("output_hidden_states")


def has_cache(named: dict[str, Any]) -> bool:
    """Whether a block gets a `Cache` of transformers, from which later calls read every token."""
    return any(hasattr(type(value), "get_seq_length") for value in named.values())


def before_the_last(real: Tensor) -> Tensor:
    """Of the `real` tokens [B, L], all but each sample's last."""
    return real & (real.cumsum(1) < real.sum(1, True))
