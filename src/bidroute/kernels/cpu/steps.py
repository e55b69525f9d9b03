"""What each thread does. No two shares write to the same place, and each sum has a fixed order.

A matrix with a row for each slot starts at the wave's first slot. int8 weights are multiplied as
the whole numbers that they are, and `factors` [experts, outputs] then scales each sum.
"""

from bidroute.kernels.cpu import products, vectors
from bidroute.kernels.cpu.activations import activate
from bidroute.kernels.cpu.launch import Share, Step, inlined
from bidroute.kernels.cpu.matrices import (
    FLOAT32,
    Matrix,
    Stack,
    at,
    clear,
    columns,
    copy,
    dense,
    get,
    load,
    load_downward,
    of_expert,
    part,
    picked,
    pieces,
    rows,
    search,
    store,
    store_downward,
)
from bidroute.kernels.cpu.products import FEW, ROWS, WIDTH, Hints, multiply
from bidroute.kernels.cpu.slots import Run, Wave, blocks_of, run_at, runs_of
from bidroute.kernels.cpu.vectors import LENGTH, Address, nowhere, read_real, splat

# A weight's gradient is found in blocks of ROWS rows and this many columns, this deep at a time.
_COLUMNS, _DEPTH = 512, 128
_PITCH = ROWS + 16  # A power of two would crowd a column into few sets of the cache.
# The bytes that a thread needs. The product's come first.
FORWARD_SCRATCH = products.SCRATCH + FLOAT32 * ROWS * 2 * WIDTH
BACKWARD_SCRATCH = products.SCRATCH + FLOAT32 * (ROWS * _COLUMNS + _DEPTH * _PITCH)


@Step
def up(
    share: Share,
    wave: Wave,
    x: Matrix,
    stack: Stack,
    value_stack: Stack,
    outputs: int,
    factors: Matrix,
    bias: Matrix,
    activation: int,
    pre: Matrix,
    hidden: Matrix,
) -> None:
    """Project up, and write that to `pre`, if present, and its weighted activation to `hidden`.

    Of gated experts, `stack` starts with the gate, and `value_stack` ends with the value.
    """
    units, strips = hidden.width, pieces(hidden.width, WIDTH)
    gated, first_value = outputs > units, value_stack.first.width - units
    for block in blocks_of(share, wave.slots.run_edges, runs_of(wave), strips):
        run, unit = run_at(wave, block // strips), block % strips * WIDTH
        a, width = picked(x, run.items), min(WIDTH, units - unit)
        gates = columns(dense(share.scratch + products.SCRATCH, a.height, WIDTH), 0, width)
        values = columns(dense(gates.address + ROWS * gates.stride, a.height, WIDTH), 0, width)
        then = _next_strip(run, stack, unit, unit + WIDTH if unit + WIDTH < units else 0)
        value_strip = at(of_expert(value_stack, run.expert), 0, first_value + unit)
        _apply(share, run, a, stack, unit, value_strip if gated else then, gates, False)
        if gated:
            _apply(share, run, a, value_stack, first_value + unit, then, values, False)

        for column in range(0, width, LENGTH):
            gate_bias = value_bias = splat(0)
            gate_factor = value_factor = splat(1)
            own = unit + column
            if factors.address:
                gate_factor = load(factors, run.expert, own)
                value_factor = load(factors, run.expert, units + own) if gated else value_factor
            if bias.address:
                gate_bias = load(bias, run.expert, own)
                value_bias = load(bias, run.expert, units + own) if gated else value_bias
            for row in range(a.height):
                slot = run.place + row
                gate = vectors.read(at(gates, row, column)) * gate_factor + gate_bias
                y = activate(gate, activation)[0] * read_real(at(run.scales, row, 0))
                if pre.address:
                    store_downward(columns(pre, 0, units), slot, own, gate)
                if gated:
                    value = vectors.read(at(values, row, column)) * value_factor + value_bias
                    y = y * value
                    if pre.address:
                        store_downward(pre, slot, units + own, value)
                store_downward(hidden, slot, own, y)


@Step
def project(
    share: Share, wave: Wave, x: Matrix, stack: Stack, factors: Matrix, bias: Matrix, out: Matrix
) -> None:
    """Apply each slot's expert to its row of `x`, and add that to its item's row of `out`.

    A share has a part of `out` to itself: whole strips, and some items of the strips at its ends.
    """
    items, scaled = out.height, bool(factors.address)
    cells = pieces(out.width, WIDTH) * items
    begin, end = cells * share.number // share.total, cells * (share.number + 1) // share.total
    first, stop = begin // items, pieces(end, items)
    for index in range(*runs_of(wave)):
        run = run_at(wave, index)
        for strip in range(first, stop):
            low, high = (
                search(run.items, begin - strip * items),
                search(run.items, end - strip * items),
            )
            if low == high:
                continue
            column = strip * WIDTH
            then = _next_strip(
                run, stack, column, (strip + 1 if strip + 1 < stop else first) * WIDTH
            )
            sums = columns(picked(out, part(run.items, low, high)), column, WIDTH)
            a, target = rows(x, run.place + low, high - low), sums
            if scaled:
                spare = dense(share.scratch + products.SCRATCH, a.height, WIDTH)
                target = columns(spare, 0, sums.width)
            _apply(share, run, a, stack, column, then, target, not scaled)
            for own in range(0, sums.width if scaled else 0, LENGTH):
                factor = load(factors, run.expert, column + own)
                for row in range(sums.height):
                    store(sums, row, own, load(sums, row, own) + load(target, row, own) * factor)
            for own in range(0, sums.width if bias.address else 0, LENGTH):
                shift = load(bias, run.expert, column + own)
                for row in range(sums.height):
                    scale = read_real(at(run.scales, low + row, 0))
                    store(sums, row, own, load(sums, row, own) + scale * shift)


@Step
def through_down(
    share: Share,
    wave: Wave,
    grad: Matrix,
    stack: Stack,
    activation: int,
    pre: Matrix,
    hidden: Matrix,
    grad_pre: Matrix,
    grad_scales: Matrix,
) -> None:
    """Take `grad` back to `grad_pre`, and write `hidden` again.

    `grad_scales` [slots, strips] gets the terms of the gradient of each slot's weight.
    """
    units, strips = hidden.width, pieces(hidden.width, WIDTH)
    gates, grad_gates = columns(pre, 0, units), columns(grad_pre, 0, units)
    for block in blocks_of(share, wave.slots.run_edges, runs_of(wave), strips):
        run, unit = run_at(wave, block // strips), block % strips * WIDTH
        a, width = picked(grad, run.items), min(WIDTH, units - unit)
        sums = columns(dense(share.scratch + products.SCRATCH, a.height, WIDTH), 0, width)
        then = _next_strip(run, stack, unit, (block + 1) % strips * WIDTH)
        _apply(share, run, a, stack, unit, then, sums, False)

        for row in range(a.height):
            slot, scale, grad_scale = run.place + row, read_real(at(run.scales, row, 0)), splat(0)
            for own in range(unit, unit + width, LENGTH):
                back = load(sums, row, own - unit)
                y, slope = activate(load_downward(gates, slot, own), activation)
                if pre.width > units:
                    store_downward(grad_pre, slot, units + own, back * scale * y)
                    value = load_downward(pre, slot, units + own)
                    y, slope = y * value, slope * value
                store_downward(grad_gates, slot, own, back * scale * slope)
                store_downward(hidden, slot, own, y * scale)
                grad_scale = grad_scale + back * y
            vectors.write_real(at(grad_scales, slot, block % strips), vectors.total(grad_scale))


@Step
def weight_gradient(share: Share, wave: Wave, left: Matrix, right: Matrix, out: Stack) -> None:
    """Write `left.T @ right`, over each expert's slots, to `out`."""
    edges, across = wave.slots.edges, pieces(right.width, _COLUMNS)
    blocks = pieces(left.width, ROWS) * across
    for block in blocks_of(share, edges, (wave.first, wave.stop), blocks):
        expert, row, column = (
            block // blocks,
            block % blocks // across * ROWS,
            block % across * _COLUMNS,
        )
        place, count = (
            get(edges, expert) - get(edges, wave.first),
            get(edges, expert + 1) - get(edges, expert),
        )
        a, b = (
            columns(rows(left, place, count), row, ROWS),
            columns(rows(right, place, count), column, _COLUMNS),
        )
        _outer_products(
            share, a, b, columns(rows(of_expert(out, expert), row, ROWS), column, _COLUMNS)
        )


@inlined
def _outer_products(share: Share, left: Matrix, right: Matrix, out: Matrix) -> None:
    """Write `left.T @ right` to `out`."""
    spare, size, depth = share.scratch + products.SCRATCH, left.size, _DEPTH * FLOAT32 // left.size
    round_later = out.size != FLOAT32 and left.height > depth
    sums = dense(spare + FLOAT32 * _DEPTH * _PITCH, out.height, out.width) if round_later else out
    for start in range(0, left.height, depth):
        height = min(depth, left.height - start)
        panel = dense(spare, pieces(height * size, FLOAT32), _PITCH)
        products.pack(rows(left, start, height), size, panel, nowhere())
        a = Matrix(spare, out.height, height, FLOAT32, _PITCH * size, size, nowhere())  # panel.T
        for column in range(0, out.width, WIDTH):
            b, target = (
                columns(rows(right, start, height), column, WIDTH),
                columns(sums, column, WIDTH),
            )
            multiply(a, b, target, start > 0, Hints(False, False, nowhere(), 0, 0), share.scratch)
    if round_later:
        copy(sums, out, False)
    if left.height == 0:
        clear(out)


@inlined
def _next_strip(run: Run, stack: Stack, column: int, then: int) -> Address:
    """The strip at `then`: of this run if it lies beyond `column`, and else of the next."""
    return at(of_expert(stack, run.expert if then > column else run.next_expert), 0, then)


@inlined
def _apply(
    share: Share,
    run: Run,
    a: Matrix,
    stack: Stack,
    column: int,
    then: Address,
    out: Matrix,
    add: bool,
) -> None:
    """Multiply `a` by the strip at `column` of the run's expert. That at `then` will follow."""
    b, following = of_expert(stack, run.expert), of_expert(stack, run.next_expert)
    if b.step == b.size:  # A strip is strewn over memory, so fetch as much of the next expert.
        row, inside = divmod(column * b.height, b.width)
        upcoming, length, pitch = at(following, row, inside), b.width * b.size, b.stride
    else:
        upcoming, length, pitch = then, b.height * b.size, b.step
    hints = Hints(run.items.length <= FEW, column == 0, upcoming, length, pitch)
    multiply(a, columns(b, column, out.width), out, add, hints, share.scratch)
