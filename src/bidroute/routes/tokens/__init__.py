"""The route "tokens": a transformer's own blocks, called on shorter sequences.

Pairing even with odd tokens, and weighting attention by a token's size, come from ToMe (Bolya et
al., 2023). A joined token is a weighted mean that lies at its carrier's place.

Shapes in this package:

    B samples of a batch    L tokens of the padded input    D features
    b samples of a group    n tokens that are left in its longest sample
"""

from bidroute.routes.tokens.blocks import Block, Convention
from bidroute.routes.tokens.fixed import fixed_counts
from bidroute.routes.tokens.layer import TokenAuction
from bidroute.routes.tokens.route import TokenRoute

__all__ = ["Block", "Convention", "TokenAuction", "TokenRoute", "fixed_counts"]
