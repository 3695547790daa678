"""The modulation field, `dwconv(upsample(m)) + bias`, without the upsampled map. docs/kernels.md derives it.

One pixel row of a *strip* of `TOKENS` patches is `basis[pixels, TERMS] @ terms[TERMS, channels]`, with a term for each
horizontal tap and each token in reach. A *band* is the rows between two token centres. Within it the terms are linear
in the row, but for the first and last, so four *knots* fix them: the first row, a line's value at the band's centre,
its slope, and the last row. One small kernel tabulates the knots, `[B, h + 1, 4, 3, w, K]`; any kernel can then
evaluate the field in registers.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_field
from .common.launch import block, cdiv, dense, kernel, launch, precision, settings
from .common.packed import multiply_add
from .common.tiles import dot, load_pixels, load_tile, load_vector, store_pixels, store_tile


@triton.jit
def hat(pixel: tl.tensor, token: tl.tensor, tokens: tl.tensor, PATCH: tl.constexpr) -> tl.tensor:
    """A token's weight in the zero-padded bilinear upsampling of one axis. Integers keep it exact at any size."""
    position = tl.minimum(tl.maximum(2 * pixel + 1 - PATCH, 0), 2 * PATCH * (tokens - 1))
    weight = tl.maximum(2 * PATCH - tl.abs(position - 2 * PATCH * token), 0)
    return tl.where((pixel >= 0) & (pixel < tokens * PATCH), weight, 0).to(tl.float32) * (0.5 / PATCH)


@triton.jit
def band_rows(band: tl.tensor, height: tl.tensor, PATCH: tl.constexpr) -> tl.tuple:
    """The first and last pixel rows of a band."""
    return tl.maximum(band * PATCH - PATCH // 2, 0), tl.minimum(band * PATCH + PATCH // 2, height * PATCH) - 1


@triton.jit
def knot_weight(
    band: tl.tensor, knot: tl.tensor, tap: tl.tensor, token: tl.tensor, height: tl.tensor, PATCH: tl.constexpr
) -> tl.tensor:
    """The weight of a row of tokens in a knot, through the vertical `tap`, -1 to 1."""
    first, last = band_rows(band, height, PATCH)
    y = tl.where(knot == 0, first, tl.where(knot == 3, last, first + 1))
    value = hat(y + tap, token, height, PATCH)
    slope = hat(y + tap + 1, token, height, PATCH) - value
    return tl.where(knot == 2, slope, value + slope * tl.where(knot == 1, band * PATCH - y, 0).to(tl.float32))


@triton.jit
def between_knots(y: tl.tensor, height: tl.tensor, PATCH: tl.constexpr) -> tl.tuple:
    """For pixel row `y`: its band, its knot, and the factor of the slope. Knots 0 and 3 stand alone."""
    band = (y + PATCH // 2) // PATCH
    first, last = band_rows(band, height, PATCH)
    knot = tl.where(y == first, 0, tl.where(y == last, 3, 1))
    return band, knot, tl.where(knot == 1, y - band * PATCH, 0).to(tl.float32)


@triton.jit
def strip_terms(left: tl.tensor, TOKENS: tl.constexpr, TERMS: tl.constexpr) -> tl.tuple:
    """The horizontal tap (3 and above is padding) and the token column of each term."""
    term = tl.arange(0, TERMS)
    return term // (TOKENS + 2), left - 1 + term % (TOKENS + 2)


@triton.jit
def open_strip(
    index: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DTYPE: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    PATCH: tl.constexpr,
    BY_PLACE: tl.constexpr = False,
) -> tl.tuple:
    """What all rows of a strip share. The basis holds multiples of 1 / (2 PATCH), so it is exact in bf16.

    A row's pixels go from left to right, or `BY_PLACE` in their patch and then by patch.
    """
    tap, token = strip_terms(index * TOKENS, TOKENS, TERMS)
    left, column = index * (TOKENS * PATCH), tl.arange(0, TOKENS * PATCH)
    if BY_PLACE:
        column = column % TOKENS * PATCH + column // TOKENS
    basis = hat(left + column[:, None] + tap[None, :] - 1, token[None, :], width, PATCH)
    basis, used = tl.where(tap[None, :] < 3, basis, 0.0).to(DTYPE), (tap < 3) & (token >= 0) & (token < width)
    return basis, left, tap * width + token, used, height, width, column


@triton.jit
def open_row(knots: tl.tensor, strip: tl.tuple, image: tl.tensor, y: tl.tensor, PATCH: tl.constexpr) -> tl.tuple:
    """One pixel row of a strip: its pixels in a map, and what `field` needs."""
    basis, left, term, used, height, width, column = strip
    band, knot, offset = between_knots(y, height, PATCH)
    image = tl.cast(image, tl.int64)
    value = ((image * (height + 1) + band) * 4 + knot) * (3 * width)
    slope = value + tl.where(knot == 1, 3 * width, 0)
    at = ((image * height * PATCH + y) * width * PATCH + left, column, column < width * PATCH - left)
    return at, (knots, basis, (value, term, used), (slope, term, used), offset)


@triton.jit
def field(
    row: tl.tuple,
    chunk: tl.constexpr,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A chunk of `CHANNELS` channels of the field, along a row, in fp32. The table has `CHUNKS`."""
    knots, basis, value, slope, offset = row
    value = load_pixels(knots + chunk * CHANNELS, value, channel, CHANNELS, CHUNKS * CHANNELS)
    slope = load_pixels(knots + chunk * CHANNELS, slope, channel, CHANNELS, CHUNKS * CHANNELS)
    return dot(basis, multiply_add(slope, offset.to(slope.dtype), value), None, PRECISION)


@triton.jit
def program_band(height: tl.tensor, width: tl.tensor, TOKENS: tl.constexpr, PATCH: tl.constexpr) -> tl.tuple:
    """This program's image, its strip's index, and its band's first and last pixel rows."""
    strips = tl.cdiv(width, TOKENS)
    first, last = band_rows(tl.program_id(0) // strips % (height + 1), height, PATCH)
    return tl.program_id(0) // strips // (height + 1), tl.program_id(0) % strips, first, last


@kernel
def field_knots_kernel(
    m: tl.tensor,  # [B, height, width, CHANNELS]
    weight: tl.tensor,  # [CHANNELS, 3, 3]
    bias: tl.tensor,
    knots: tl.tensor,  # [B, height + 1, 4, 3, width, CHANNELS]
    count: int,  # B * (height + 1) * width
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    PATCH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    image, band, column = index // width // (height + 1), index // width % (height + 1), index % width
    for knot in range(4):
        zeros = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        above, level, below = zeros, zeros, zeros  # the upsampled map under each vertical tap
        for step in tl.static_range(-1, 2):
            row = band + step - tl.where(knot == 0, 1, 0)
            inside = (index < count) & (row >= 0) & (row < height)
            values = load_tile(m, (image * height + row) * width + column, inside, channel, CHANNELS).to(tl.float32)
            above += values * knot_weight(band, knot, -1, row, height, PATCH)[:, None]
            level += values * knot_weight(band, knot, 0, row, height, PATCH)[:, None]
            below += values * knot_weight(band, knot, 1, row, height, PATCH)[:, None]
        for j in tl.static_range(3):
            terms = above * load_vector(weight + j, channel * 9, CHANNELS * 9)
            terms += level * load_vector(weight + 3 + j, channel * 9, CHANNELS * 9)
            terms += below * load_vector(weight + 6 + j, channel * 9, CHANNELS * 9)
            if j == 1:  # the centre tap's basis sums to one at every pixel, so it carries the bias
                terms += tl.where(knot == 2, 0.0, load_vector(bias, channel, CHANNELS))
            rows = (((index // width).to(tl.int64) * 4 + knot) * 3 + j) * width + column
            store_tile(terms, knots, rows, index < count, channel, CHANNELS)


@kernel
def field_fwd_kernel(
    knots: tl.tensor,
    out: tl.tensor,  # [B, height * PATCH, width * PATCH, CHANNELS]
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    PATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    image, index, first, last = program_band(height, width, TOKENS, PATCH)
    strip = open_strip(index, height, width, knots.dtype.element_ty, TOKENS, TERMS, PATCH)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    for y in range(first, last + 1):
        at, row = open_row(knots, strip, image, y, PATCH)
        store_pixels(field(row, 0, channel, CHANNELS, 1, PRECISION), out, at, channel, CHANNELS)


def strip_settings(tokens: int, patch: int) -> dict[str, int]:
    """The constexprs of strips of `tokens` patches; at least two."""
    return {"PATCH": patch, "TOKENS": tokens, "TERMS": block(3 * (tokens + 2))}


def widest_strip(patch: int) -> dict[str, int]:
    return strip_settings(min(8, 128 // patch), patch)


def band_programs(m: Tensor, strip: dict[str, int]) -> int:
    batch, _, height, width = m.shape
    return batch * (height + 1) * cdiv(width, strip["TOKENS"])


def launch_bands(kernel: Any, name: str, m: Tensor, strip: dict[str, int], *tensors: Tensor) -> None:
    _, channels, height, width = m.shape
    config = settings(name, m, channels)
    launch(
        kernel, (band_programs(m, strip), cdiv(channels, config["BLOCK_C"])), *tensors, height, width,
        CHANNELS=channels, PRECISION=precision(m), **strip, **config,
    )  # fmt: skip


def new_knots(m: Tensor) -> Tensor:
    batch, channels, height, width = m.shape
    return m.new_empty(batch, height + 1, 4, 3, width, channels)


def tabulate(m: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    """The knots, in the dtype of `m`."""
    batch, channels, height, width = m.shape
    knots = new_knots(m)
    count, config = batch * (height + 1) * width, settings("field_knots", m, channels)
    launch(
        field_knots_kernel, (cdiv(count, config["BLOCK_T"]), cdiv(channels, config["BLOCK_C"])),
        channels_last(m), *dense(weight, bias), knots, count, height, width,
        CHANNELS=channels, PATCH=patch, **config,
    )  # fmt: skip
    return knots


def field_forward(m: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    out = new_field(m, patch)
    launch_bands(field_fwd_kernel, "field_fwd", m, widest_strip(patch), tabulate(m, weight, bias, patch), out)
    return out
