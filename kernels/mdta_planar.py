"""Both sweeps of MDTA on the planar route.

A program rolls down a strip of `LANES` cells, one row of `CELL_W` pixels each. A row of the input finishes the row of
q, k or v above it, and starts the one below, so two rows of sums stay in registers and no row is read twice.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import new_map
from ..reference.functional import MDTAWeights
from . import planar
from .common.launch import block, dense, kernel, launch, new_sums, settings
from .common.packed import as_words, from_words, multiply, ones_where
from .common.places import pixels
from .common.tiles import dot, load_tile, store_tile
from .dconv import Norm
from .mdta import head_columns, summarise, summary_of
from .planar import abreast, convolve, load_filters, load_normed, positions, program_strip, repeated, store_sum, strips

MOST_IN_A_HEAD = 32  # the product of a wider head's q and k does not fit in registers


@triton.jit
def no_sums(filters: tl.tuple, CELL_W: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    return repeated(as_words(tl.zeros((filters[0].shape[0], LANES), filters[1][0].dtype)), 2 * CELL_W)


@triton.jit
def roll(
    rows: tl.tuple,
    source: tl.tuple,
    filters: tl.tuple,
    corner: tl.tuple,
    CHANNELS: tl.constexpr,
    CELL_W: tl.constexpr,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """Reads the row below `corner`. Gives the Dconv at `corner`, by position, and the next two `rows` of sums."""
    weights, taps = filters
    sums: tl.tuple = ()
    for k in tl.static_range(2 * CELL_W):
        sums += (from_words(rows[k], taps[0]),)
    sums += repeated(taps[0], CELL_W)
    START: tl.constexpr = 2 * (CELL_W + 2)  # as the last row of a cell with its halo
    for first in tl.static_range(START, START + CELL_W + 1, CELL_W):
        place = positions(corner, first, CELL_W if first == START else 2, 1, 1, CELL_W, LANES, LANES)
        normed = load_normed(source, place, weights.dtype, CHANNELS, weights.shape[1], PACKED)
        sums = convolve(sums, normed, filters, first, CELL_W, LANES)
    rows = ()
    for k in tl.static_range(CELL_W, 3 * CELL_W):
        rows += (as_words(sums[k]),)
    return sums[:CELL_W], rows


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
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    CELL_W: tl.constexpr,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """With a head's q stacked on its k, one product of that with itself holds `q k^T` and both norms."""
    HEAD: tl.constexpr = CHANNELS // HEADS
    program, head, row = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, 2 * BLOCK_H)
    image, left, top, end = program_strip(program, height, width, steps, CELL_W * LANES)
    hidden = row // BLOCK_H * CHANNELS + head * HEAD + row % BLOCK_H
    filters = load_filters(pointwise, depthwise, hidden, row % BLOCK_H < HEAD, CHANNELS, BLOCK_C, PACKED)
    room = width - left - tl.arange(0, LANES)[None, :] * CELL_W  # how many columns of each cell are inside the image
    rows, gram = no_sums(filters, CELL_W, LANES), tl.zeros((2 * BLOCK_H, 2 * BLOCK_H), tl.float32)
    TIGHT: tl.constexpr = depthwise.dtype != pointwise.dtype  # under autocast, hoisting would spill
    for y in tl.range(top - 2, end, num_stages=STAGES, disable_licm=TIGHT):
        corner = (image, y, left, height, width)
        sums, rows = roll(rows, (x, norm_weight, norm_bias), filters, corner, CHANNELS, CELL_W, LANES, PACKED)
        counted: tl.tuple = ()
        for k in tl.static_range(CELL_W):
            counted += (multiply(sums[k], ones_where((k < room) & (y >= top), sums[k])).to(filters[0].dtype),)
        both = abreast(counted)
        gram = dot(both, tl.trans(both), gram, "ieee")
    partials += ((image * HEADS + head) * count + program % count) * ((BLOCK_H + 2) * BLOCK_H)
    cross = (row < BLOCK_H)[:, None] & (row >= BLOCK_H)[None, :]
    tl.store(partials + row[:, None] * BLOCK_H + (row - BLOCK_H)[None, :], gram, mask=cross)
    tl.store(partials + BLOCK_H * BLOCK_H + row, tl.sum(tl.where(row[:, None] == row[None, :], gram, 0.0), 1))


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
) -> None:
    HEAD: tl.constexpr = CHANNELS // HEADS
    image_head, channel, lane = tl.program_id(0), tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_H)
    attention = load_tile(summary_of(summary, image_head, BLOCK_H)[0], lane, lane >= 0, lane, BLOCK_H)
    offsets, mask = head_columns(channel, image_head % HEADS, CHANNELS, HEAD, BLOCK_H)
    product = dot(tl.trans(attention), tl.trans(tl.load(project + offsets, mask=mask, other=0.0)), None, "ieee")
    if TRANSPOSED:
        tl.store(mix + (image_head // HEADS).to(tl.int64) * (CHANNELS * CHANNELS) + offsets, tl.trans(product), mask)
    else:
        store_tile(product, mix, image_head.to(tl.int64) * HEAD + lane, lane < HEAD, channel, CHANNELS)


@kernel
def mdta_planar_apply_kernel(
    x: tl.tensor,  # with the next two, the source
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    pointwise: tl.tensor,  # of v
    depthwise: tl.tensor,
    mix: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    CELL_W: tl.constexpr,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    image, left, top, end = program_strip(tl.program_id(0), height, width, steps, CELL_W * LANES)
    channel = tl.arange(0, BLOCK_C)
    filters = load_filters(pointwise, depthwise, channel, channel < CHANNELS, CHANNELS, BLOCK_C, PACKED)
    matrix = load_tile(mix + image * (CHANNELS * CHANNELS), channel, channel < CHANNELS, channel, CHANNELS)
    rows = no_sums(filters, CELL_W, LANES)
    for y in tl.range(top - 2, end, num_stages=STAGES):
        corner = (image, y, left, height, width)
        v, rows = roll(rows, (x, norm_weight, norm_bias), filters, corner, CHANNELS, CELL_W, LANES, PACKED)
        origin, offsets, inside = pixels(positions(corner, 0, CELL_W, 0, 1, CELL_W, LANES, LANES))
        total = dot(tl.trans(abreast(v).to(matrix.dtype)), matrix, None, "ieee")
        store_sum(total, residual, out, (origin, offsets, inside & (y >= top)), CHANNELS, PACKED)


def covers(x: Tensor, weights: MDTAWeights, backward: bool = False) -> bool:
    head = x.shape[1] // weights.temperature.shape[0]
    return head <= MOST_IN_A_HEAD and planar.covers(x, weights.qkv_weight, backward)


def mixing(summary: Tensor, project: Tensor, transposed: bool = False) -> Tensor:
    """The attention, then the projection, as one matrix for each image: `[v, result]`, or `transposed`."""
    (batch, heads, _, block_h), channels = summary.shape, project.shape[0]
    mix = project.new_empty(batch, channels, channels)
    launch(
        mdta_mix_kernel, (batch * heads,), summary, project, mix, CHANNELS=channels, HEADS=heads,
        BLOCK_C=block(channels), BLOCK_H=block_h, TRANSPOSED=transposed, **settings("mdta_mix", mix),
    )  # fmt: skip
    return mix


def forward(x: Tensor, norm: Norm, weights: MDTAWeights) -> tuple[Tensor, Tensor]:
    """`x + MDTA(LayerNorm(x))` of a channels-last map, and the summary."""
    (batch, channels, _, _), heads = x.shape, weights.temperature.shape[0]
    pointwise, depthwise, _, project = dense(*weights)
    sizes, block_h = {"CHANNELS": channels, "BLOCK_C": block(channels)}, block(channels // heads)
    first, second = (settings(name, pointwise, channels) for name in ("mdta_planar_gram", "mdta_planar_apply"))
    source = planar.source(x, norm, pointwise, first.pop("stores_norm"))

    count, extent = strips(x, first, heads)
    partials = new_sums(x, batch, heads, count, block_h + 2, block_h)
    launch(
        mdta_planar_gram_kernel, (batch * count * heads,), *source, pointwise, depthwise, partials, count, *extent,
        HEADS=heads, BLOCK_H=block_h, **sizes, **first,
    )  # fmt: skip
    summary = summarise(partials, weights)

    (count, extent), out = strips(x, second), new_map(x)
    launch(
        mdta_planar_apply_kernel, (batch * count,), *source, pointwise[2 * channels :], depthwise[2 * channels :],
        mixing(summary, project), x, out, *extent, **sizes, **second,
    )  # fmt: skip
    return out, summary
