"""Feed-forward experts in Triton, for NVIDIA GPUs in 16 bits. Importing this imports Triton.

The winners lie in slots, expert by expert, with no padding. A product is cut into tiles of one
expert's slots. Buffers and grids are sized from a bound on the winners, and surplus tiles exit at
once, so the host never has to learn who won. There are no atomics, so results repeat bit for bit.
"""

from bidroute.kernels.gpu.passes import backward, forward

__all__ = ["backward", "forward"]
