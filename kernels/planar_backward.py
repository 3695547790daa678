"""The Dconv's backward pass on the planar route. Of its wide maps, only the gradient of the hidden one is stored.

A program keeps one block of hidden channels, and rolls down a strip. Each row of the input finishes the Dconv's result
one row above it, and the gradient of the hidden map two rows above. So a cell of `CELL_W` pixels has a halo of two.

What follows the Dconv is one of three `STEP`s, each with its `operands`:

- `GATE`, of GDFN: a gate and a projection. (the result's gradient, the projection, its partial gradients or None)
- `VALUES`, of MDTA: the same without the gate, and with a projection for each image.
- `COSINES`, of MDTA: the cosines between a head's q and k. (their gradient, the summary, None)
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .common.activations import activate_with_slope
from .common.launch import Grads, kernel, launch, new_sums, settings
from .common.packed import (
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
from .common.tiles import by_columns, dot, load_pixels, store_tile
from .dconv import Dconv, Norm, unpadded
from .dconv_backward import pointwise_backward
from .mdta import EPS, summary_of
from .planar import abreast, join_pairs, load_filters, program_strip, repeated, source, split_pairs, strips

GATE, VALUES, COSINES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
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
    elif STEP == VALUES:
        within = number * ROWS + row
        output, exists = 2 * GROUPS // 3 * PADDED + within, within < GROUPS // 3 * PADDED
    else:
        within = row % (ROWS // 2)
        output, exists = (row // (ROWS // 2) * (GROUPS // 3) + number) * PADDED + within, within < PADDED
    stored, real = unpadded(output, GROUPS, GROUP, PADDED)
    return output, exists, stored, real & exists


@triton.jit
def cosines_matrix(
    operands: tl.tuple, image_head: tl.tensor, real: tl.tensor, DTYPE: tl.constexpr, HEAD: tl.constexpr
) -> tl.tuple:
    """The matrix that takes q stacked on k to their gradient, and a factor for each row that fp16 has no range for."""
    _, cosines, inverse_norms, _ = summary_of(operands[1], image_head, HEAD)
    row = tl.arange(0, 2 * HEAD)
    own, other = row[:, None], row[None, :]
    entry, crossed = tl.minimum(own, other) * HEAD + tl.maximum(own, other) - HEAD, own // HEAD != other // HEAD
    d_cosine = tl.load(operands[0] + image_head * (HEAD * HEAD) + entry, mask=crossed, other=0.0)
    inverse = tl.load(inverse_norms + row, mask=real, other=0.0)
    along = tl.sum(d_cosine * tl.load(cosines + entry, mask=crossed, other=0.0), 1)
    along = tl.where(inverse < 1.0 / EPS, along, 0.0)  # a clamped norm passes no gradient
    matrix = tl.where(own == other, -along[:, None], d_cosine) * inverse[None, :]
    if DTYPE == tl.float16:
        matrix = tl.where(inverse[None, :] < 1.0 / EPS, matrix, 0.0)  # in fp16, such a channel is all zeros
        peak = tl.maximum(tl.max(tl.abs(matrix), 1), 1e-30)
        return (matrix / peak[:, None]).to(DTYPE), (inverse * peak)[:, None]
    else:
        return (matrix * inverse[:, None]).to(DTYPE), 1.0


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
def pointwise_row(
    matrix: tl.tensor,
    x: tl.tensor,
    corner: tl.tuple,
    down: tl.constexpr,
    HALO: tl.constexpr,
    wanted: tl.tensor,
    like: tl.tensor,
    CHANNELS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tuple:
    """A 1 x 1 convolution of a row of cells with their halos, by position. One dot takes `RUN` positions."""
    LANES: tl.constexpr = like.shape[1]
    row: tl.tuple = ()
    for first in tl.static_range(-HALO, CELL_W + HALO, RUN):
        at = cell_row(corner, down, first, 2 if CELL_W + HALO - first == 2 else RUN, wanted, LANES)
        values = load_pixels(x, at, tl.arange(0, matrix.shape[1]), CHANNELS).to(matrix.dtype)
        row += by_columns(narrow(dot(matrix, tl.trans(values), None, "ieee"), like), LANES)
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


@kernel
def dconv_planar_bwd_kernel(
    normed: tl.tensor,  # [B, height, width, CHANNELS]
    pointwise: tl.tensor,
    depthwise: tl.tensor,
    operands: tl.tuple,  # a projection is [CHANNELS, its inputs], and its partial gradients [count, B, ...]
    d_hidden: tl.tensor,  # this step's part of [B, height, width, GROUPS * PADDED]; it and the next two may be None
    d_pointwise: tl.tensor,  # [count, B, GROUPS * GROUP, CHANNELS]
    d_depthwise: tl.tensor,  # [count, B, GROUPS * GROUP, 9]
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
    BLOCK_C: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = pointwise.dtype.element_ty
    OUTPUTS: tl.constexpr = GROUPS * PADDED
    INPUTS: tl.constexpr = GROUP if STEP == GATE else CHANNELS  # of the projection
    program, number, channel = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS, tl.arange(0, BLOCK_C)
    image, left, top, end = program_strip(program, height, width, steps, CELL_W * LANES)
    output, exists, stored, real = block_outputs(number, STEP, GROUPS, GROUP, PADDED, ROWS)
    weights, taps = load_filters(pointwise, depthwise, stored, real, CHANNELS, BLOCK_C, PACKED)
    paired: tl.tuple = ()
    for tap in tl.static_range(0, 8, 2):
        paired += in_one_register(taps[tap], taps[tap + 1], steps >> 31)
    taps = paired + taps[8:]
    if STEP == COSINES:
        matrix, factor = cosines_matrix(operands, image * BLOCKS + number, real, DTYPE, ROWS // 2)
        column = left + tl.arange(0, LANES)[None, :] * CELL_W - 1
    else:
        entries, used = (stored % INPUTS)[:, None] + channel * INPUTS, real[:, None] & (channel < CHANNELS)[None, :]
        matrix = tl.load(operands[1] + (STEP == VALUES) * image * (CHANNELS * INPUTS) + entries, mask=used, other=0.0)

    zeros = tl.zeros((ROWS, LANES), taps[0].dtype)
    above = repeated(carried(repeated(zeros, CELL_W + 4)), 2)  # rows of the hidden map
    d_sums = repeated(carried(repeated(zeros, CELL_W)), 2)  # and unfinished rows of its gradient
    d_taps = repeated(pair_sums(zeros), 9)
    d_weights, d_matrix = repeated(tl.zeros((ROWS, BLOCK_C), tl.float32), 2)
    TIGHT: tl.constexpr = STEP == VALUES and operands[0].dtype != normed.dtype  # hoisting would spill
    for y in tl.range(top - 2, end + 2, num_stages=STAGES, disable_licm=TIGHT):
        corner, own = (image, y, left, height, width), (y > top) & (y <= end)
        newest = pointwise_row(weights, normed, corner, 0, 2, True, zeros, CHANNELS, RUN)
        hidden = (restored(above[0], zeros), restored(above[1], zeros), newest)
        above = (carried(hidden[1]), carried(newest))
        result = tapped(tapped(tapped(None, hidden[0], taps[:3]), hidden[1], taps[3:6]), newest, taps[6:])

        if STEP == COSINES:
            inside: tl.tuple = ()
            for k in tl.static_range(CELL_W + 2):
                wanted = (column + k >= 0) & (column + k < width) & (y > 0) & (y <= height) & (y >= top)
                inside += (multiply(result[k], ones_where(wanted, zeros)).to(DTYPE),)
            inside += repeated(tl.zeros((ROWS, LANES), DTYPE), 2 if RUN > CELL_W else 0)
            d_result: tl.tuple = ()
            for k in tl.static_range(0, CELL_W + 2, RUN):
                both = abreast(inside[k : min(k + RUN, len(inside))])
                d_result += by_columns(narrow(dot(matrix, both, None, "ieee") * factor, zeros), LANES)
            d_result = d_result[: CELL_W + 2]
        else:
            d_result = pointwise_row(matrix, operands[0], corner, -1, 1, y >= top, zeros, CHANNELS, RUN)
            if STEP == GATE:
                result, d_result = through_gate(result, d_result, DTYPE)
            if operands[2] is not None:
                d_own = load_pixels(operands[0], cell_row(corner, -1, 0, CELL_W, own, LANES), channel, CHANNELS)
                d_matrix = awaited(dot(abreast(result[1 : CELL_W + 1]), d_own.to(DTYPE), d_matrix, "ieee"))

        # Upside down and backwards, the taps are those of the transposed convolution.
        d_row = abreast(tapped(restored(d_sums[0], zeros), d_result, (taps[2], taps[1], taps[0]))).to(DTYPE)
        d_sums = (
            carried(tapped(restored(d_sums[1], zeros), d_result, (taps[5], taps[4], taps[3]))),
            carried(tapped(None, d_result, (taps[8], taps[7], taps[6]))),
        )
        at = cell_row(corner, -2, 0, CELL_W, y - 2 >= top, LANES)
        if d_hidden is not None:
            pointers = (
                d_hidden
                + (at[0] * OUTPUTS - (STEP == VALUES) * (2 * OUTPUTS // 3))
                + (at[1].to(tl.int64)[:, None] * OUTPUTS + output)
            )
            tl.store(pointers, tl.trans(d_row), mask=at[2][:, None] & exists[None, :])
        if d_pointwise is not None:
            d_weights = awaited(dot(d_row, load_pixels(normed, at, channel, CHANNELS), d_weights, "ieee"))
        if d_depthwise is not None:
            for tap in tl.static_range(9):
                share = products(None, d_result[1 : CELL_W + 1], hidden[tap // 3][1 + tap % 3 : CELL_W + 1 + tap % 3])
                d_taps = d_taps[1:] + (d_taps[0] + own.to(tl.float32) * pair_sums(share),)  # noqa: RUF005

    partial = program % count * batch + image
    if d_pointwise is not None:
        store_tile(d_weights, d_pointwise, partial * (GROUPS * GROUP) + stored, real, channel, CHANNELS)
    if d_depthwise is not None:
        for tap in tl.static_range(9):
            tl.store(d_depthwise + (partial * (GROUPS * GROUP) + stored) * 9 + tap, tl.sum(d_taps[tap], 1), mask=real)
    if operands[2] is not None:
        once = (STEP == VALUES) | (stored < GROUP)
        tl.store(operands[2] + partial * (CHANNELS * INPUTS) + entries, d_matrix, mask=used & once[:, None])


class Sweeps:
    """The sweeps of one Dconv's backward pass, and what they fill. `needs` is as for `dconv_backward`."""

    def __init__(self, name: str, x: Tensor, norm: Norm, dconv: Dconv, blocks: int, needs: Sequence[bool]) -> None:
        self.x, self.norm, self.dconv, self.needs = x, norm, dconv, needs
        self.normed = normed = source(x, norm, dconv.pointwise, stores_norm=True)[0]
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
        if (d_hidden := self.d_hidden) is not None and step is not GATE:
            d_hidden = d_hidden.tensor_split([2 * dconv.outputs // 3], dim=1)[step is VALUES]
        jobs = [(operands, (d_hidden, self.d_pointwise, self.d_depthwise))]
        if config.pop("apart") and step is not COSINES and self.d_pointwise is not None:
            jobs = [((*operands[:2], None), (d_hidden, self.d_pointwise, None))]
            if self.d_depthwise is not None or operands[2] is not None:
                jobs.append((operands, (None, None, self.d_depthwise)))
        for operands, outputs in jobs:
            launch(
                dconv_planar_bwd_kernel, (batch * self.count * blocks,),
                self.normed, dconv.pointwise, dconv.depthwise, operands, *outputs, batch, self.count, *self.extent,
                STEP=step.value, BLOCK_C=dconv.block_c, BLOCKS=blocks, ROWS=rows, **dconv.sizes,
                **config | {"num_warps": rows // 16, "RUN": config["RUN"] if rows == MOST_ROWS else 2},
            )  # fmt: skip

    def finish(self, grad: Tensor) -> Grads:
        """As `dconv_backward`."""
        before = pointwise_backward(self.d_hidden, grad, self.x, self.norm, self.dconv, self.needs)
        return *before, self.d_pointwise, self.d_depthwise
