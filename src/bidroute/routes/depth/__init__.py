"""The route "depth": before each block a sample bids to go on, and a loser leaves with a guess.

Shapes in this package:

    B samples of a batch    b samples that are left    L positions of a sample    D features
    N samples of a fit      C outputs of the model     n blocks of the stack
"""

from bidroute.routes.depth.layer import DepthAuction
from bidroute.routes.depth.route import DepthRoute

__all__ = ["DepthAuction", "DepthRoute"]
