"""The Dconv's backward pass on the planar route. Of its wide maps, only the gradient of the hidden one is stored.

A program keeps one block of hidden channels, and rolls down a strip. Each row of the input finishes the Dconv's result
one row above it, and the gradient of the hidden map two rows above. So a cell of `CELL_W` pixels has a halo of two.

What follows the Dconv is one of these `STEP`s, each with its `operands`:

- `GATE`, of GDFN: a gate and a projection. (the result's gradient, the projection, its partial gradients or None, None)
- `GELU`: the same, ungated.
- `VALUES`, of MDTA: the same with no activation, and with a projection for each image.
- `COSINES`, of MDTA: those between a narrow head's q and k. (None, `mdta_cosines_bwd`'s matrix, None, its factors)
- `WIDE_COSINES`: a block cannot hold a wider head, so the first operand is the map of q and k.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .common.activations import activate, activate_with_slope
from .common.launch import Grads, in_parts, kernel, launch, new_sums, settings
from .common.packed import (
    add,
    as_words,
    awaited,
    from_words,
    in_one_register,
    multiply,
    multiply_add,
    narrow,
    ones_where,
    pair_sums,
)
from .common.places import pixels
from .common.thirds import channel_parts, dot_each, dot_parts, load_parts, zero_parts
from .common.tiles import by_columns, dot, load_tile, repeated, store_tile
from .dconv import BIAS, Dconv, Frame, unpadded
from .dconv_backward import pointwise_backward
from .planar import abreast, join_pairs, load_filters, multiplied, program_strip, split_pairs, strips

GATE, GELU, VALUES, COSINES, WIDE_COSINES = map(tl.constexpr, range(5))
CELL_W = tl.constexpr(4)
PAIR = tl.constexpr(8)
MOST_ROWS = 64  # of a block: sixteen for each warp


@triton.jit
def block_outputs(
    number: tl.tensor,
    STEP: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """The padded outputs that are the rows of a block, and which exist; then the same in the stored weights."""
    row = tl.arange(0, ROWS)
    if STEP == GATE:
        within = number * (ROWS // 2) + row // (2 * PAIR) * PAIR + row % PAIR
        output, exists = row // PAIR % 2 * PADDED + within, within < PADDED
    elif STEP == COSINES:
        within = row % (ROWS // 2)
        output, exists = (row // (ROWS // 2) * (GROUPS // 3) + number) * PADDED + within, within < PADDED
    else:
        output = (STEP == VALUES) * (2 * GROUPS // 3 * PADDED) + number * ROWS + row
        exists = output < (2 * GROUPS // 3 if STEP == WIDE_COSINES else GROUPS) * PADDED
    stored, real = unpadded(output, GROUPS, GROUP, PADDED)
    return output, exists, stored, real & exists


@triton.jit
def cell_row(
    corner: tl.tuple,
    down: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    wanted: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tuple:
    """The pixels at `COUNT` positions of each cell, `down` from `corner`. None of them exists unless `wanted`."""
    image, top, left, height, width = corner
    column = tl.arange(0, COUNT * LANES)
    right = column % LANES * CELL_W + column // LANES + FIRST
    origin, offsets, inside = pixels((image, top + down, left, tl.zeros_like(right), right, height, width))
    return origin, offsets, inside & wanted


@triton.jit
def load_columns(x: tl.tensor, at: tl.tuple, matrix: tl.tuple, CHANNELS: tl.constexpr) -> tl.tuple:
    """As `load_normed`, of a map that `matrix` is to multiply."""
    parts = load_parts(x, at, CHANNELS, len(matrix) * matrix[0].shape[1])
    return [tl.trans(part.to(matrix[0].dtype)) for part in parts], at[2]


@triton.jit
def pointwise_row(
    matrix: tl.tuple,
    taps: tl.tuple,
    factor: tl.tensor,
    x: tl.tensor,
    corner: tl.tuple,
    down: tl.constexpr,
    HALO: tl.constexpr,
    wanted: tl.tensor,
    CHANNELS: tl.constexpr,
    RUN: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """`multiplied` for a row of cells with their halos, by position, or else times a `factor`. A dot takes `RUN`."""
    row: tl.tuple = ()
    for first in tl.static_range(-HALO, CELL_W + HALO, RUN):
        at = cell_row(corner, down, first, 2 if CELL_W + HALO - first == 2 else RUN, wanted, LANES)
        columns = load_columns(x, at, matrix, CHANNELS)
        if factor is None:
            row += by_columns(multiplied(matrix, columns, taps, "ieee"), LANES)
        else:
            row += by_columns(narrow(dot_parts(matrix, columns[0], None, "ieee") * factor, taps[0]), LANES)
    return row[: CELL_W + 2 * HALO]


@triton.jit
def products(total: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """`total`, which may be None, plus the products of `a` and `b`."""
    result = multiply(a[0], b[0]) if total is None else multiply_add(a[0], b[0], total)
    for k in tl.static_range(1, len(a)):
        result = multiply_add(a[k], b[k], result)
    return result


@triton.jit
def tapped(sums: tl.tuple, row: tl.tuple, taps: tl.tuple) -> tl.tuple:
    """`sums`, which may be None, plus a row of positions through three taps. They are two positions fewer."""
    result: tl.tuple = ()
    for k in tl.static_range(len(row) - 2):
        result += (products(None if sums is None else sums[k], row[k : k + 3], taps),)
    return result


@triton.jit
def carried(row: tl.tuple) -> tl.tuple:
    """Each row goes through this on every trip: Triton loads nothing ahead in a loop that only passes a value on."""
    words: tl.tuple = ()
    for k in tl.static_range(len(row)):
        words += (as_words(row[k]),)
    return words


@triton.jit
def restored(words: tl.tuple, like: tl.tensor) -> tl.tuple:
    row: tl.tuple = ()
    for k in tl.static_range(len(words)):
        row += (from_words(words[k], like),)
    return row


@triton.jit
def through_gate(result: tl.tuple, d_gated: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """The gated values, in the rows of both halves, and the gradient of `result`."""
    gated: tl.tuple = ()
    d_result: tl.tuple = ()
    for k in tl.static_range(len(result)):
        gate, value = split_pairs(result[k], PAIR)
        active, slope = activate_with_slope(gate, DTYPE)
        d_product, product = split_pairs(d_gated[k], PAIR)[0], multiply(active, value)
        gated += (join_pairs(product, product),)
        d_result += (join_pairs(multiply(multiply(slope, value), d_product), multiply(active, d_product)),)
    return gated, d_result


@triton.jit
def through_gelu(result: tl.tuple, d_active: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    d_result: tl.tuple = ()
    both = [activate_with_slope(x, DTYPE) for x in result]
    for k in tl.static_range(len(result)):
        d_result += (multiply(both[k][1], d_active[k]),)
    return [pair[0] for pair in both], d_result


@triton.jit
def row_sum(row: tl.tuple) -> tl.tensor:
    return pair_sums(add(add(row[0], row[1]), add(row[2], row[3])))


@kernel
def dconv_planar_bwd_kernel(
    normed: tl.tensor,  # [B, height, width, CHANNELS]
    pointwise: tl.tensor,
    depthwise: tl.tensor,
    operands: tl.tuple,  # a projection is [CHANNELS, its inputs], and its partial gradients [count, B, ...]
    d_hidden: tl.tensor,  # this step's part of [B, height, width, GROUPS * PADDED]; it and the next two may be None
    d_pointwise: tl.tensor,  # [count, B, GROUPS * GROUP, CHANNELS]
    d_depthwise: tl.tensor,  # [count, B, GROUPS * GROUP, TAPS]
    batch: int,
    count: int,
    height: int,
    width: int,
    steps: int,
    STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
    STAGES: tl.constexpr,
    HOIST: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = pointwise.dtype.element_ty
    OUTPUTS: tl.constexpr = GROUPS * PADDED
    INPUTS: tl.constexpr = CHANNELS if STEP == VALUES else GROUP  # of the projection
    SIDE: tl.constexpr = 2 * CHANNELS  # of the cosines' matrix
    program, number, channels = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS, channel_parts(BLOCK_C)
    image, left, top, end = program_strip(program, height, width, steps, CELL_W * LANES)
    output, exists, stored, real = block_outputs(number, STEP, GROUPS, GROUP, PADDED, ROWS)
    weights, taps = load_filters(pointwise, depthwise, stored, real, CHANNELS, TAPS, BLOCK_C, PACKED)
    paired: tl.tuple = ()
    for tap in tl.static_range(0, TAPS - 1, 2):
        paired += in_one_register(taps[tap], taps[tap + 1], steps >> 31)
    taps = paired + taps[TAPS - 1 :]
    factor = None
    if operands[3] is not None:
        factor = tl.load(operands[3] + image * SIDE + stored, mask=real, other=0.0)[:, None]
    if STEP == COSINES:
        rows = operands[1] + (image * SIDE + stored[:, None]) * SIDE
        matrix = tl.load(rows + stored[None, :], mask=real[:, None] & real[None, :], other=0.0)
    elif STEP == WIDE_COSINES:
        matrix = [load_tile(operands[1], image * SIDE + stored, real, c, SIDE) for c in channel_parts(2 * BLOCK_C)]
    else:
        entries = [((stored % INPUTS)[:, None] + c * INPUTS, real[:, None] & (c < CHANNELS)[None, :]) for c in channels]
        projection = operands[1] + (STEP == VALUES) * image * (CHANNELS * INPUTS)
        matrix = [tl.load(projection + entry[0], mask=entry[1], other=0.0) for entry in entries]
    column = left + tl.arange(0, LANES)[None, :] * CELL_W - 1

    zeros = tl.zeros((ROWS, LANES), taps[0].dtype)
    above = repeated(carried(repeated(zeros, CELL_W + 4)), 2)  # rows of the hidden map
    d_sums = repeated(carried(repeated(zeros, CELL_W)), 2)  # and unfinished rows of its gradient
    d_taps, d_biases = repeated(pair_sums(zeros), 9), repeated(pair_sums(zeros), 2)
    d_weights, d_matrix = zero_parts(ROWS, BLOCK_C), zero_parts(ROWS, BLOCK_C)
    TIGHT: tl.constexpr = not HOIST or (STEP == VALUES and operands[0].dtype != normed.dtype)  # hoisting would spill
    for y in tl.range(top - 2, end + 2, num_stages=STAGES, disable_licm=TIGHT):
        corner, own = (image, y, left, height, width), (y > top) & (y <= end)
        newest = pointwise_row(weights, taps, None, normed, corner, 0, 2, True, CHANNELS, RUN, LANES)
        if STEP == GELU:
            newest = [activate(x, DTYPE) for x in newest]
        hidden = (restored(above[0], zeros), restored(above[1], zeros), newest)
        above = (carried(hidden[1]), carried(newest))
        result = tapped(repeated(taps[BIAS], CELL_W + 2) if TAPS > BIAS else None, hidden[0], taps[:3])
        result = tapped(tapped(result, hidden[1], taps[3:6]), newest, taps[6:9])

        if STEP == COSINES:
            inside: tl.tuple = ()
            for k in tl.static_range(CELL_W + 2):
                wanted = (column + k >= 0) & (column + k < width) & (y > 0) & (y <= height) & (y >= top)
                inside += (multiply(result[k], ones_where(wanted, zeros)).to(DTYPE),)
            inside += repeated(tl.zeros((ROWS, LANES), DTYPE), 2 if RUN > CELL_W else 0)
            d_result: tl.tuple = ()
            for k in tl.static_range(0, CELL_W + 2, RUN):
                d_both = dot(matrix, abreast(inside[k : min(k + RUN, len(inside))]), None, "ieee")
                d_result += by_columns(narrow(d_both if operands[3] is None else d_both * factor, zeros), LANES)
            d_result = d_result[: CELL_W + 2]
        else:
            WIDTH: tl.constexpr = SIDE if STEP == WIDE_COSINES else CHANNELS
            d_result = pointwise_row(matrix, taps[:9], factor, operands[0], corner, -1, 1, y >= top, WIDTH, RUN, LANES)
            if STEP == GATE:
                result, d_result = through_gate(result, d_result, DTYPE)
            elif STEP == GELU:
                result, d_result = through_gelu(result, d_result, DTYPE)
            if operands[2] is not None:
                d_own = load_parts(operands[0], cell_row(corner, -1, 0, CELL_W, own, LANES), CHANNELS, BLOCK_C)
                d_matrix = dot_each(abreast(result[1 : CELL_W + 1]), [x.to(DTYPE) for x in d_own], d_matrix, "ieee")
                d_matrix = [awaited(total) for total in d_matrix]

        # Upside down and backwards, the taps are those of the transposed convolution.
        d_cells = tapped(restored(d_sums[0], zeros), d_result, (taps[2], taps[1], taps[0]))
        d_sums = (
            carried(tapped(restored(d_sums[1], zeros), d_result, (taps[5], taps[4], taps[3]))),
            carried(tapped(None, d_result, (taps[8], taps[7], taps[6]))),
        )
        if STEP == GELU:
            before = pointwise_row(weights, taps, None, normed, corner, -2, 0, True, CHANNELS, min(RUN, CELL_W), LANES)
            d_cells = through_gelu(before, d_cells, DTYPE)[1]
        at, d_row = cell_row(corner, -2, 0, CELL_W, y - 2 >= top, LANES), abreast(d_cells).to(DTYPE)
        if d_hidden is not None:
            pointers = (
                d_hidden
                + (at[0] * OUTPUTS - (STEP == VALUES) * (2 * OUTPUTS // 3))
                + (at[1].to(tl.int64)[:, None] * OUTPUTS + output)
            )
            tl.store(pointers, tl.trans(d_row), mask=at[2][:, None] & exists[None, :])
        if d_pointwise is not None:
            d_weights = dot_each(d_row, load_parts(normed, at, CHANNELS, BLOCK_C), d_weights, "ieee")
            d_weights = [awaited(total) for total in d_weights]
        if d_depthwise is not None:
            for tap in tl.static_range(9):
                share = products(None, d_result[1 : CELL_W + 1], hidden[tap // 3][1 + tap % 3 : CELL_W + 1 + tap % 3])
                d_taps = d_taps[1:] + (d_taps[0] + own.to(tl.float32) * pair_sums(share),)  # noqa: RUF005
            if TAPS > BIAS:
                d_inside: tl.tuple = ()
                for k in tl.static_range(CELL_W):
                    d_inside += (multiply(d_cells[k], ones_where((column + k + 1 < width) & (y - 2 >= top), zeros)),)
                d_biases = (d_biases[0] + own.to(tl.float32) * row_sum(d_result[1:]), d_biases[1] + row_sum(d_inside))

    partial = program % count * batch + image
    if d_pointwise is not None:
        for k in tl.static_range(len(channels)):
            store_tile(d_weights[k], d_pointwise, partial * (GROUPS * GROUP) + stored, real, channels[k], CHANNELS)
    if d_depthwise is not None:
        for tap in tl.static_range(TAPS):
            d_tap = tl.sum((d_taps + d_biases)[tap], 1)
            tl.store(d_depthwise + (partial * (GROUPS * GROUP) + stored) * TAPS + tap, d_tap, mask=real)
    if operands[2] is not None:
        once = stored[:, None] < (OUTPUTS if STEP == VALUES else GROUP)
        for k in tl.static_range(len(channels)):
            tl.store(operands[2] + partial * (CHANNELS * INPUTS) + entries[k][0], d_matrix[k], entries[k][1] & once)


class Sweeps:
    """The sweeps of one Dconv's backward pass, and what they fill. `needs` is as for `dconv_backward`."""

    def __init__(self, name: str, x: Tensor, frame: Frame, dconv: Dconv, blocks: int, needs: Sequence[bool]) -> None:
        self.x, self.frame, self.dconv, self.needs = x, frame, dconv, needs
        self.normed = normed = frame.normed(x, dconv.pointwise)
        self.config = settings(name, normed, x.shape[1])
        self.count, self.extent = strips(normed, self.config | {"CELL_W": CELL_W.value}, blocks)
        self.d_hidden = dconv.new_map(dconv.outputs) if any(needs[:3]) else None
        self.d_pointwise = self.new_partials(dconv.pointwise.numel()) if needs[3] else None
        self.d_depthwise = self.new_partials(dconv.depthwise.numel()) if needs[4] else None

    def new_partials(self, size: int) -> Tensor:
        return new_sums(self.normed, self.count * self.normed.shape[0], size)

    def run(self, step: Any, rows: int, blocks: int, *operands: Tensor | None) -> None:
        """Where all of a block's sums would spill, those of the projection and the taps have a launch `apart`."""
        config, batch, dconv = dict(self.config), self.normed.shape[0], self.dconv
        if (d_hidden := self.d_hidden) is not None and dconv.sizes["GROUPS"] > 2:
            d_hidden = d_hidden.tensor_split([2 * dconv.outputs // 3], dim=1)[step is VALUES]
        operands = (*operands, None)[:4]
        jobs = [(operands, (d_hidden, self.d_pointwise, self.d_depthwise))]
        if config.pop("apart") and step.value < COSINES.value and self.d_pointwise is not None:
            jobs = [((*operands[:2], None, None), (d_hidden, self.d_pointwise, None))]
            if self.d_depthwise is not None or operands[2] is not None:
                jobs.append((operands, (None, None, self.d_depthwise)))
        for operands, outputs in jobs:
            launch(
                dconv_planar_bwd_kernel, (batch * self.count * blocks,),
                self.normed, dconv.pointwise, dconv.depthwise, operands, *outputs, batch, self.count, *self.extent,
                STEP=step.value, BLOCK_C=in_parts(self.x.shape[1]), BLOCKS=blocks, ROWS=rows, **dconv.sizes,
                **config | {"num_warps": rows // 16, "RUN": config["RUN"] if rows == MOST_ROWS else 2},
            )  # fmt: skip

    def finish(self, grad: Tensor) -> Grads:
        """As `dconv_backward`."""
        before = pointwise_backward(self.d_hidden, grad, self.x, self.frame, self.dconv, self.needs)
        return *before, self.d_pointwise, self.d_depthwise
