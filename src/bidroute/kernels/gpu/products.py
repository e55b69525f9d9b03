"""The matrix products. Each program computes one tile of one expert.

A stack of weights comes as a pointer and its strides, indexed [expert, output, input].
A tile has HEIGHT rows and WIDTH columns, and sums DEPTH inputs at a time.
Every offset that can pass 2^31 is computed in 64 bits.
"""

import triton
import triton.language as tl

from bidroute.kernels.gpu.activations import activate

# This many tiles of rows take their columns together, so that both operands stay in the L2 cache.
BAND = tl.constexpr(8)


@triton.jit
def up(
    x: tl.tensor,
    x_stride: tl.tensor,
    stack: tl.tensor,
    strides: tl.tuple,
    bias: tl.tensor,
    weights: tl.tensor,
    kept: tl.tensor,
    hidden: tl.tensor,
    edges: tl.tensor,
    items: tl.tensor,
    E: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    NAME: tl.constexpr,
    GATED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Gather, project up, and write that to `kept` and its weighted activation to `hidden`."""
    expert, slots, real, columns = _tile(edges, E, H, HEIGHT, WIDTH)
    if expert >= E:
        return
    rows = tl.load(items + slots).to(tl.int64)
    stack += expert * strides[0]
    pre, value = _product(
        x + rows * x_stride, stack, strides, columns, D, H, GATED, HEIGHT, WIDTH, DEPTH
    )
    U: tl.constexpr = 2 * H if GATED else H
    inside = real[:, None] & (columns < H)[None, :]
    if bias is not None:
        bias += expert * U + columns[None, :] % H
        pre += tl.load(bias)
        if GATED:
            value += tl.load(bias + H)
    if kept is not None:
        kept += slots[:, None] * U + columns[None, :]
        tl.store(kept, pre, inside)
        if GATED:
            tl.store(kept + H, value, inside)
    if hidden is not None:
        out, _ = activate(pre, NAME)
        if GATED:
            out *= value
        out *= tl.load(weights + rows * E + expert).to(tl.float32)[:, None]
        tl.store(hidden + slots[:, None] * H + columns[None, :], out, inside)


@triton.jit
def project(
    x: tl.tensor,
    stack: tl.tensor,
    strides: tl.tuple,
    bias: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    edges: tl.tensor,
    items: tl.tensor,
    E: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """From slots to slots. The bias counts as much as the slot's weight."""
    expert, slots, real, columns = _tile(edges, E, OUTPUTS, HEIGHT, WIDTH)
    if expert >= E:
        return
    stack += expert * strides[0]
    y, _ = _product(
        x + slots * INPUTS, stack, strides, columns, INPUTS, OUTPUTS, False, HEIGHT, WIDTH, DEPTH
    )
    if bias is not None:
        scales = tl.load(weights + tl.load(items + slots).to(tl.int64) * E + expert)
        y += scales.to(tl.float32)[:, None] * tl.load(bias + expert * OUTPUTS + columns % OUTPUTS)
    inside = real[:, None] & (columns < OUTPUTS)[None, :]
    tl.store(out + slots[:, None] * OUTPUTS + columns[None, :], y, inside)


@triton.jit
def hidden_gradient(
    grad: tl.tensor,
    stack: tl.tensor,
    strides: tl.tuple,
    weights: tl.tensor,
    kept: tl.tensor,
    hidden: tl.tensor,
    grad_pre: tl.tensor,
    grad_scales: tl.tensor,
    edges: tl.tensor,
    items: tl.tensor,
    E: tl.constexpr,
    OUTPUTS: tl.constexpr,
    H: tl.constexpr,
    NAME: tl.constexpr,
    GATED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Take `grad` back to `grad_pre`, and write `hidden` again.

    `grad_scales` [S, tiles of columns] gets the parts of the gradient of each slot's weight.
    """
    expert, slots, real, columns = _tile(edges, E, H, HEIGHT, WIDTH)
    if expert >= E:
        return
    rows = tl.load(items + slots).to(tl.int64)
    stack += expert * strides[0]
    back, _ = _product(
        grad + rows * OUTPUTS, stack, strides, columns, OUTPUTS, H, False, HEIGHT, WIDTH, DEPTH
    )
    inside = real[:, None] & (columns < H)[None, :]
    offsets = slots[:, None] * (2 * H if GATED else H) + columns[None, :]
    scales = tl.load(weights + rows * E + expert).to(tl.float32)[:, None]
    out, slope = activate(tl.load(kept + offsets, inside, other=0).to(tl.float32), NAME)
    if GATED:
        tl.store(grad_pre + offsets + H, back * scales * out, inside)
        value = tl.load(kept + offsets + H, inside, other=0).to(tl.float32)
        out *= value
        slope *= value
    tl.store(grad_pre + offsets, back * scales * slope, inside)
    tl.store(hidden + slots[:, None] * H + columns[None, :], out * scales, inside)
    grad_scales += slots * tl.cdiv(H, WIDTH) + tl.min(columns) // WIDTH
    tl.store(grad_scales, tl.sum(back * out, 1), real)


@triton.jit
def weight_gradient(
    of_slots: tl.tensor,
    of_items: tl.tensor,
    item_stride: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    edges: tl.tensor,
    items: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write `of_slots.T @ of_items[items]` over each expert's slots to `out` [E, ROWS, COLUMNS]."""
    across: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    tiles: tl.constexpr = (ROWS + HEIGHT - 1) // HEIGHT * across
    expert, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    rows = tile // across * HEIGHT + tl.arange(0, HEIGHT)
    columns = tile % across * WIDTH + tl.arange(0, WIDTH)
    end = tl.load(edges + expert + 1)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(tl.load(edges + expert), end, DEPTH):
        slots = first + tl.arange(0, DEPTH).to(tl.int64)
        real = slots < end
        sources = tl.load(items + slots, real, other=0).to(tl.int64)
        left = of_slots + slots[None, :] * ROWS + rows[:, None]
        right = of_items + sources[:, None] * item_stride + columns[None, :]
        total = tl.dot(
            tl.load(left, real[None, :] & (rows < ROWS)[:, None], other=0),
            tl.load(right, real[:, None] & (columns < COLUMNS)[None, :], other=0),
            total,
        )
    out += expert * strides[0] + rows.to(tl.int64)[:, None] * strides[1]
    inside = (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(out + columns.to(tl.int64)[None, :] * strides[2], total, inside)


@triton.jit
def _tile(
    edges: tl.tensor,
    E: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's expert (E or more if it is surplus), slots, which are real, and columns.

    Past the expert's last slot the tile repeats that one, so loads need no mask.
    """
    across: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    band, within = tl.program_id(0) // (BAND * across), tl.program_id(0) % (BAND * across)
    tile = band * BAND + within % BAND
    experts = tl.arange(0, triton.next_power_of_2(E))
    starts = tl.load(edges + experts, experts < E, other=0)
    ends = tl.load(edges + experts + 1, experts < E, other=0)
    tiles = tl.cdiv(ends - starts, HEIGHT)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    first = tl.max(tl.where(passed, ends, 0)) + (tile - tl.sum(tl.where(passed, tiles, 0))) * HEIGHT
    last = tl.load(edges + expert + 1, expert < E, other=0) - 1
    slots = first.to(tl.int64) + tl.arange(0, HEIGHT)
    columns = within // BAND * WIDTH + tl.arange(0, WIDTH)
    return expert.to(tl.int64), tl.minimum(slots, last), slots <= last, columns


@triton.jit
def _product(
    rows: tl.tensor,
    matrix: tl.tensor,
    strides: tl.tuple,
    columns: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TWICE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`rows @ matrix[columns].T`, and if `TWICE`, the same for the matrix's second half."""
    inner = tl.arange(0, DEPTH)
    stride_out, stride_in = tl.cast(strides[1], tl.int64), tl.cast(strides[2], tl.int64)
    rows = rows[:, None] + inner[None, :]
    matrix += columns[None, :] * stride_out + inner[:, None] * stride_in
    first = tl.zeros((HEIGHT, WIDTH), tl.float32)
    second = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for done in range(0, INPUTS, DEPTH):
        # Where tiles divide the sizes, the masks are constants and compile away.
        left = (inner < INPUTS - done) | (INPUTS % DEPTH == 0)
        inside = left[:, None] & ((columns < OUTPUTS) | (OUTPUTS % WIDTH == 0))[None, :]
        x = tl.load(rows, left[None, :], other=0)
        first = tl.dot(x, tl.load(matrix, inside, other=0), first)
        if TWICE:
            second = tl.dot(x, tl.load(matrix + OUTPUTS * stride_out, inside, other=0), second)
        rows += DEPTH
        matrix += DEPTH * stride_in
    return first, second
