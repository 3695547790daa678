"""Both sweeps of MDTA on the planar route.

A program rolls down a strip of `LANES` cells, one row of `CELL_W` pixels each. A row of the input finishes the row of
q, k or v above it, and starts the one below, so two rows of sums stay in registers and no row is read twice.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import new_map
from ..reference.functional import MDTAWeights
from . import planar
from .common.launch import block, cdiv, dense, in_parts, kernel, launch, new_sums, precision, settings
from .common.packed import as_words, from_words, multiply, ones_where
from .common.places import pixels
from .common.thirds import channel_parts, dot_each, zero_parts
from .common.tiles import dot, load_tile, repeated, store_pixels, store_tile, widen
from .dconv import Frame, count_taps
from .mdta import head_columns, store_gram, summarise, summary_of
from .planar import abreast, convolve, load_filters, load_normed, positions, program_strip, store_sum, strips

NARROW = 32  # the widest head whose q and k can be stacked: their product must fit in registers


@triton.jit
def no_sums(filters: tl.tuple, CELL_W: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    return repeated(as_words(tl.zeros((filters[1][0].shape[0], LANES), filters[1][0].dtype)), 2 * CELL_W)


@triton.jit
def row_below(
    source: tl.tuple,
    corner: tl.tuple,
    DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    CELL_W: tl.constexpr,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """As the last row of a cell with its halo: its first `CELL_W` positions, and the other two."""
    first = positions(corner, 2 * (CELL_W + 2), CELL_W, 1, 1, CELL_W, LANES, LANES)
    rest = positions(corner, 3 * CELL_W + 4, 2, 1, 1, CELL_W, LANES, LANES)
    return [load_normed(source, place, DTYPE, CHANNELS, BLOCK_C, PACKED) for place in (first, rest)]


@triton.jit
def roll(
    rows: tl.tuple,
    below: tl.tuple,
    filters: tl.tuple,
    CELL_W: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The Dconv of the row above `below`, by position, and the next two `rows` of sums."""
    sums: tl.tuple = ()
    for k in tl.static_range(2 * CELL_W):
        sums += (from_words(rows[k], filters[1][0]),)
    sums += repeated(filters[1][0], CELL_W)
    for k in tl.static_range(2):
        sums = convolve(sums, below[k], filters, 2 * (CELL_W + 2) + k * CELL_W, CELL_W, LANES, PRECISION)
    rows = ()
    for k in tl.static_range(CELL_W, 3 * CELL_W):
        rows += (as_words(sums[k]),)
    return sums[:CELL_W], rows


@triton.jit
def counted(sums: tl.tuple, room: tl.tensor, wanted: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """`room` is how many columns of each cell are inside the image."""
    inside: tl.tuple = ()
    for k in tl.static_range(len(sums)):
        inside += (multiply(sums[k], ones_where((k < room) & wanted, sums[k])).to(DTYPE),)
    return inside


@triton.jit
def add_squares(total: tl.tensor, sums: tl.tuple) -> tl.tensor:
    for k in tl.static_range(len(sums)):
        total += widen(sums[k]) * widen(sums[k])
    return total


@kernel
def mdta_planar_gram_kernel(
    x: tl.tensor,  # [B, height, width, CHANNELS]; with the next two, the source
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    pointwise: tl.tensor,
    depthwise: tl.tensor,
    partials: tl.tensor,  # as for `mdta_gram_kernel`
    count: int,
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    STACKED: tl.constexpr,
    CELL_W: tl.constexpr,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    HOIST: tl.constexpr,
) -> None:
    """With a head's q `STACKED` on its k, one product of that with itself holds `q k^T` and both norms."""
    DTYPE: tl.constexpr = pointwise.dtype.element_ty
    HEAD: tl.constexpr = CHANNELS // HEADS
    ROWS: tl.constexpr = 2 * BLOCK_H if STACKED else BLOCK_H
    program, head, row = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, ROWS)
    image, left, top, end = program_strip(program, height, width, steps, CELL_W * LANES)
    hidden, real = row // BLOCK_H * CHANNELS + head * HEAD + row % BLOCK_H, row % BLOCK_H < HEAD
    filters = load_filters(pointwise, depthwise, hidden, real, CHANNELS, TAPS, BLOCK_C, PACKED)
    room = width - left - tl.arange(0, LANES)[None, :] * CELL_W
    rows, gram = no_sums(filters, CELL_W, LANES), tl.zeros((ROWS, ROWS), tl.float32)
    if not STACKED:
        k_filters = load_filters(pointwise, depthwise, CHANNELS + hidden, real, CHANNELS, TAPS, BLOCK_C, PACKED)
        k_rows, squares = rows, repeated(tl.zeros((ROWS, LANES), tl.float32), 2)
    TIGHT: tl.constexpr = not HOIST or depthwise.dtype != pointwise.dtype  # under autocast, hoisting would spill
    for y in tl.range(top - 2, end, num_stages=STAGES, disable_licm=TIGHT):
        corner = (image, y, left, height, width)
        below = row_below((x, norm_weight, norm_bias), corner, DTYPE, CHANNELS, BLOCK_C, CELL_W, LANES, PACKED)
        q, rows = roll(rows, below, filters, CELL_W, LANES, PRECISION)
        q = counted(q, room, y >= top, DTYPE)
        if STACKED:
            gram = dot(abreast(q), tl.trans(abreast(q)), gram, PRECISION)
        else:
            k, k_rows = roll(k_rows, below, k_filters, CELL_W, LANES, PRECISION)
            k = counted(k, room, y >= top, DTYPE)
            squares = (add_squares(squares[0], q), add_squares(squares[1], k))
            gram = dot(abreast(q), tl.trans(abreast(k)), gram, PRECISION)
    partials += ((image * HEADS + head) * count + program % count) * ((BLOCK_H + 2) * BLOCK_H)
    if STACKED:
        cross = (row < BLOCK_H)[:, None] & (row >= BLOCK_H)[None, :]
        tl.store(partials + row[:, None] * BLOCK_H + (row - BLOCK_H)[None, :], gram, mask=cross)
        tl.store(partials + BLOCK_H * BLOCK_H + row, tl.sum(tl.where(row[:, None] == row[None, :], gram, 0.0), 1))
    else:
        store_gram(partials, gram, tl.sum(squares[0], 1), tl.sum(squares[1], 1), row, row, BLOCK_H)


@kernel
def mdta_mix_kernel(
    summary: tl.tensor,
    project: tl.tensor,  # [CHANNELS, CHANNELS]
    mix: tl.tensor,  # [B, CHANNELS, CHANNELS]: from v to the result
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    HEAD: tl.constexpr = CHANNELS // HEADS
    image_head, lane = tl.program_id(0), tl.arange(0, BLOCK_H)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    attention = load_tile(summary_of(summary, image_head, BLOCK_H)[0], lane, lane >= 0, lane, BLOCK_H)
    offsets, mask = head_columns(channel, image_head % HEADS, lane, CHANNELS, HEAD)
    product = dot(tl.trans(attention), tl.trans(tl.load(project + offsets, mask=mask, other=0.0)), None, PRECISION)
    if TRANSPOSED:
        tl.store(mix + (image_head // HEADS).to(tl.int64) * (CHANNELS * CHANNELS) + offsets, tl.trans(product), mask)
    else:
        store_tile(product, mix, image_head.to(tl.int64) * HEAD + lane, lane < HEAD, channel, CHANNELS)


@kernel
def mdta_planar_apply_kernel(
    x: tl.tensor,  # with the next two, the source
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    pointwise: tl.tensor,  # of v; or of q or k
    depthwise: tl.tensor,
    mix: tl.tensor,  # or None, to store the Dconv's result in one half of a map of twice the channels
    bias: tl.tensor,  # with the next two, the ending
    residual: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    ROWS: tl.constexpr,
    CELL_W: tl.constexpr,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    HOIST: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = pointwise.dtype.element_ty
    image, left, top, end = program_strip(tl.program_id(0), height, width, steps, CELL_W * LANES)
    row = tl.arange(0, ROWS)
    filters = load_filters(pointwise, depthwise, row, row < CHANNELS, CHANNELS, TAPS, BLOCK_C, PACKED)
    if mix is not None:
        mix += image * (CHANNELS * CHANNELS)
        matrix = [load_tile(mix, row, row < CHANNELS, channel, CHANNELS) for channel in channel_parts(BLOCK_C)]
    rows = no_sums(filters, CELL_W, LANES)
    for y in tl.range(top - 2, end, num_stages=STAGES, disable_licm=not HOIST):
        corner = (image, y, left, height, width)
        below = row_below((x, norm_weight, norm_bias), corner, DTYPE, CHANNELS, BLOCK_C, CELL_W, LANES, PACKED)
        v, rows = roll(rows, below, filters, CELL_W, LANES, PRECISION)
        origin, offsets, inside = pixels(positions(corner, 0, CELL_W, 0, 1, CELL_W, LANES, LANES))
        at, result = (origin, offsets, inside & (y >= top)), tl.trans(abreast(v).to(DTYPE))
        if mix is None:
            store_pixels(result, out, at, row, CHANNELS, 2 * CHANNELS)
        else:
            totals = dot_each(result, matrix, zero_parts(CELL_W * LANES, BLOCK_C), PRECISION)
            store_sum(totals, (bias, residual, out), at, CHANNELS, PACKED)


def mixing(summary: Tensor, project: Tensor, transposed: bool = False) -> Tensor:
    """The attention, then the projection, as one matrix for each image: `[v, result]`, or `transposed`."""
    (batch, heads, _, block_h), channels = summary.shape, project.shape[0]
    mix, config = project.new_empty(batch, channels, channels), settings("mdta_mix", project, block_h)
    block_c = config["BLOCK_C"] = block(channels, config["BLOCK_C"])
    launch(
        mdta_mix_kernel, (batch * heads, cdiv(channels, block_c)), summary, project, mix, CHANNELS=channels,
        HEADS=heads, BLOCK_H=block_h, TRANSPOSED=transposed, PRECISION=precision(mix), **config,
    )  # fmt: skip
    return mix


def apply(source: Sequence[Any], pointwise: Tensor, depthwise: Tensor, part: int, *operands: Tensor | None) -> None:
    """The second sweep, on q, k or v. The `operands` are the mixing matrices and the ending."""
    batch, channels = source[0].shape[:2]
    config = settings("mdta_planar_apply", pointwise, channels)
    count, extent = strips(source[0], config)
    launch(
        mdta_planar_apply_kernel, (batch * count,), *source, pointwise[part * channels :], depthwise[part * channels :],
        *operands, *extent, CHANNELS=channels, TAPS=count_taps(depthwise), BLOCK_C=in_parts(channels),
        ROWS=block(channels), PRECISION=precision(pointwise), **config,
    )  # fmt: skip


def stored_q_and_k(normed: Tensor, pointwise: Tensor, depthwise: Tensor) -> Tensor:
    both = new_map(normed, normed.shape[0], 2 * normed.shape[1], *normed.shape[2:])
    for part, out in enumerate(both.chunk(2, dim=1)):
        apply((normed, None, None), pointwise, depthwise, part, None, None, None, out)
    return both


def forward(x: Tensor, frame: Frame, weights: MDTAWeights) -> tuple[Tensor, Tensor]:
    """The result for a channels-last map, and the summary."""
    (batch, channels, _, _), heads = x.shape, weights.temperature.shape[0]
    pointwise, depthwise, _, project = dense(*weights)
    stacked = (block_h := block(channels // heads)) <= NARROW
    config = settings("mdta_planar_gram" if stacked else "mdta_planar_wide_gram", pointwise, channels)
    source = planar.source(x, frame, pointwise, config.pop("stores_norm"))
    if not stacked:
        config["num_warps"] = block_h // 16

    count, extent = strips(x, config, heads)
    partials = new_sums(x, batch, heads, count, block_h + 2, block_h)
    launch(
        mdta_planar_gram_kernel, (batch * count * heads,), *source, pointwise, depthwise, partials, count, *extent,
        CHANNELS=channels, HEADS=heads, TAPS=count_taps(depthwise), BLOCK_C=in_parts(channels), BLOCK_H=block_h,
        STACKED=stacked, PRECISION=precision(pointwise), **config,
    )  # fmt: skip
    summary, ending = summarise(partials, weights), frame.ending(x, pointwise)
    apply(source, pointwise, depthwise, 2, mixing(summary, project), *ending)
    return ending[2], summary
