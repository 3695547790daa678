"""The modulation field, `dwconv(upsample(m)) + bias`, without the upsampled map. docs/kernels.md derives it.

One row of a *strip* of `TOKENS` patches is `basis[pixels, TERMS] @ terms[TERMS, channels]`, with a term for each
horizontal tap and each token in reach. A *band* is the rows between two token centres. Within it the terms are linear
in the row, but for the first and last, so four rows fix them: the band's *knots*.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .launch import Grads, block, cdiv, channels_last, kernel, launch, new_map, new_sums, precision
from .partial_sums import weight_grad
from .tiles import dot, load_tile, load_vector, store_tile


@triton.jit
def hat(pixel: tl.tensor, token: tl.tensor, tokens: tl.tensor, PATCH: tl.constexpr) -> tl.tensor:
    """A token's weight in the zero-padded bilinear upsampling of one axis. Integers keep it exact at any size."""
    position = tl.minimum(tl.maximum(2 * pixel + 1 - PATCH, 0), 2 * PATCH * (tokens - 1))
    weight = tl.maximum(2 * PATCH - tl.abs(position - 2 * PATCH * token), 0)
    return tl.where((pixel >= 0) & (pixel < tokens * PATCH), weight, 0).to(tl.float32) * (0.5 / PATCH)


@triton.jit
def program_strip(height: tl.tensor, width: tl.tensor, TOKENS: tl.constexpr, PATCH: tl.constexpr) -> tl.tuple:
    """This program's image, its strip's first token column, and its band's first and last pixel rows."""
    strips = tl.cdiv(width, TOKENS)
    band = tl.program_id(0) // strips % (height + 1)
    image = (tl.program_id(0) // strips // (height + 1)).to(tl.int64)
    first, last = band_rows(band, height, PATCH)
    return image, tl.program_id(0) % strips * TOKENS, first, last


@triton.jit
def band_rows(band: tl.tensor, height: tl.tensor, PATCH: tl.constexpr) -> tl.tuple:
    return tl.maximum(band * PATCH - PATCH // 2, 0), tl.minimum(band * PATCH + PATCH // 2, height * PATCH) - 1


@triton.jit
def band_fraction(y: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Where row `y` lies between the band's two inner knots."""
    return (y - first - 1).to(tl.float32) / (last - first - 2).to(tl.float32)


@triton.jit
def strip_terms(left: tl.tensor, TOKENS: tl.constexpr, TERMS: tl.constexpr) -> tl.tuple:
    """The horizontal tap (3 and above is padding) and the token column of each term."""
    term = tl.arange(0, TERMS)
    return term // (TOKENS + 2), left - 1 + term % (TOKENS + 2)


@triton.jit
def strip_basis(
    left: tl.tensor, width: tl.tensor, TOKENS: tl.constexpr, TERMS: tl.constexpr, PATCH: tl.constexpr
) -> tl.tensor:
    """`[TOKENS * PATCH, TERMS]`. Its entries are multiples of 1 / (2 PATCH), so they are exact in bf16."""
    tap, column = strip_terms(left, TOKENS, TERMS)
    pixel = left * PATCH + tl.arange(0, TOKENS * PATCH)
    return tl.where(tap[None, :] < 3, hat(pixel[:, None] + tap[None, :] - 1, column[None, :], width, PATCH), 0.0)


@triton.jit
def row_terms(
    source: tl.tuple,
    y: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    PATCH: tl.constexpr,
) -> tl.tensor:
    """The terms `[TERMS, channels]` of pixel row `y`. `source` is (m, weight, bias, image, left, height, width)."""
    m, weight, bias, image, left, height, width = source
    tap, column = strip_terms(left, TOKENS, TERMS)
    used = (tap < 3) & (column >= 0) & (column < width)
    row = y // PATCH
    tokens = (image * height + row) * width + column
    above = load_tile(m, tokens - width, used & (row > 0), channel, CHANNELS).to(tl.float32)
    centre = load_tile(m, tokens, used, channel, CHANNELS).to(tl.float32)
    below = load_tile(m, tokens + width, used & (row + 1 < height), channel, CHANNELS).to(tl.float32)

    # The centre tap's basis sums to one at every pixel, so it carries the bias.
    terms = tl.where(tap[:, None] == 1, load_vector(bias, channel, CHANNELS)[None, :], 0.0)
    for i in tl.static_range(3):
        upsampled = above * hat(y + i - 1, row - 1, height, PATCH) + centre * hat(y + i - 1, row, height, PATCH)
        upsampled += below * hat(y + i - 1, row + 1, height, PATCH)
        left_tap = load_vector(weight, channel * 9 + i * 3, CHANNELS * 9)[None, :]
        centre_tap = load_vector(weight, channel * 9 + i * 3 + 1, CHANNELS * 9)[None, :]
        right_tap = load_vector(weight, channel * 9 + i * 3 + 2, CHANNELS * 9)[None, :]
        terms += upsampled * tl.where(tap[:, None] == 0, left_tap, tl.where(tap[:, None] == 1, centre_tap, right_tap))
    return terms


@triton.jit
def store_knot(
    d_knots: tl.tensor, knot: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, d_terms: tl.tensor
) -> None:
    """Writes the gradient of the terms at one of this program's four knots."""
    term = tl.arange(0, d_terms.shape[0])
    rows = (tl.program_id(0).to(tl.int64) * 4 + knot) * d_terms.shape[0] + term
    store_tile(d_knots, rows, term >= 0, channel, CHANNELS, d_terms)


@kernel
def field_fwd_kernel(
    m: tl.tensor,  # [B, height, width, CHANNELS]
    weight: tl.tensor,  # [CHANNELS, 3, 3]
    bias: tl.tensor,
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
    image, left, first, last = program_strip(height, width, TOKENS, PATCH)
    source = (m, weight, bias, image, left, height, width)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    column = left * PATCH + tl.arange(0, TOKENS * PATCH)
    basis = strip_basis(left, width, TOKENS, TERMS, PATCH).to(out.dtype.element_ty)
    low = row_terms(source, first + 1, channel, CHANNELS, TOKENS, TERMS, PATCH)
    rise = row_terms(source, last - 1, channel, CHANNELS, TOKENS, TERMS, PATCH) - low
    for y in range(first, last + 1):
        if (y == first) | (y == last):
            terms = row_terms(source, y, channel, CHANNELS, TOKENS, TERMS, PATCH)
        else:
            terms = low + rise * band_fraction(y, first, last)
        pixel = (image * height * PATCH + y) * width * PATCH + column
        field = dot(basis, terms.to(basis.dtype), None, PRECISION)
        store_tile(out, pixel, column < width * PATCH, channel, CHANNELS, field)


@kernel
def field_knots_bwd_kernel(
    grad: tl.tensor,  # [B, height * PATCH, width * PATCH, CHANNELS]
    d_knots: tl.tensor,  # [B, bands, strips, 4, TERMS, CHANNELS]
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    PATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    image, left, first, last = program_strip(height, width, TOKENS, PATCH)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    column = left * PATCH + tl.arange(0, TOKENS * PATCH)
    basis = tl.trans(strip_basis(left, width, TOKENS, TERMS, PATCH).to(grad.dtype.element_ty))
    d_low = tl.zeros((TERMS, BLOCK_C), tl.float32)
    d_high = tl.zeros((TERMS, BLOCK_C), tl.float32)
    for y in range(first, last + 1):
        pixel = (image * height * PATCH + y) * width * PATCH + column
        d_terms = dot(basis, load_tile(grad, pixel, column < width * PATCH, channel, CHANNELS), None, PRECISION)
        if (y == first) | (y == last):
            store_knot(d_knots, tl.where(y == first, 0, 3), channel, CHANNELS, d_terms)
        else:
            d_low += d_terms * (1.0 - band_fraction(y, first, last))
            d_high += d_terms * band_fraction(y, first, last)
    store_knot(d_knots, 1, channel, CHANNELS, d_low)
    store_knot(d_knots, 2, channel, CHANNELS, d_high)


@kernel
def field_tokens_bwd_kernel(
    d_knots: tl.tensor,  # [B, bands, strips, 4, TERMS, CHANNELS]
    m: tl.tensor,
    weight: tl.tensor,
    d_m: tl.tensor,  # like m, or None
    d_weight: tl.tensor,  # [programs, CHANNELS, 9], or None
    d_bias: tl.tensor,  # [programs, CHANNELS], or None
    tokens: int,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    PATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Each token gathers from the ten knots that it reaches, in its own strip and, at a strip's end, in the next."""
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    partial = tl.program_id(0).to(tl.int64) * CHANNELS + channel
    image, row, column = token // width // height, token // width % height, token % width
    strips = tl.cdiv(width, TOKENS)
    side = tl.where(column % TOKENS == 0, -1, 1)
    shared = ((column + side) // TOKENS != column // TOKENS) & (column + side >= 0) & (column + side < width)

    values = load_tile(m, token, token < tokens, channel, CHANNELS).to(tl.float32)
    d_values = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for j in range(3):
        # The gradients of the products weight[i, j] * m, for i = 0, 1, 2.
        d_top = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        d_middle = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        d_bottom = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for step in range(3, 13):
            band, knot = row - 1 + step // 4, step % 4
            first, last = band_rows(band, height, PATCH)
            y = tl.where(knot < 2, first + knot, last + knot - 3)
            inside = (token < tokens) & (band >= 0) & (band <= height)
            strip = (image.to(tl.int64) * (height + 1) + band) * strips + column // TOKENS
            term = (strip * 4 + knot) * TERMS + j * (TOKENS + 2) + column % TOKENS + 1
            d_term = load_tile(d_knots, term, inside, channel, CHANNELS)
            d_term += load_tile(d_knots, term + side * (4 * TERMS - TOKENS), inside & shared, channel, CHANNELS)
            d_top += d_term * hat(y - 1, row, height, PATCH)[:, None]
            d_middle += d_term * hat(y, row, height, PATCH)[:, None]
            d_bottom += d_term * hat(y + 1, row, height, PATCH)[:, None]
        d_products = (d_top, d_middle, d_bottom)
        for i in tl.static_range(3):
            d_values += d_products[i] * load_vector(weight, channel * 9 + i * 3 + j, CHANNELS * 9)[None, :]
            if d_weight is not None:
                tl.store(d_weight + partial * 9 + i * 3 + j, tl.sum(d_products[i] * values, 0), mask=channel < CHANNELS)
        if d_bias is not None:
            tl.store(d_bias + partial, tl.sum(d_middle, 0), mask=(channel < CHANNELS) & (j == 1))
    if d_m is not None:
        store_tile(d_m, token, token < tokens, channel, CHANNELS, d_values)


def strip_settings(tokens: int, patch: int) -> dict[str, int]:
    """The constexprs of strips of `tokens` patches."""
    return {"PATCH": patch, "TOKENS": tokens, "TERMS": block(3 * (tokens + 2))}


def strip_programs(m: Tensor, strip: dict[str, int]) -> int:
    batch, _, height, width = m.shape
    return batch * (height + 1) * cdiv(width, strip["TOKENS"])


def new_knots(m: Tensor, strip: dict[str, int]) -> Tensor:
    return new_sums(m, strip_programs(m, strip), 4, strip["TERMS"], m.shape[1])


def launch_strips(kernel: Any, m: Tensor, strip: dict[str, int], *tensors: Tensor) -> None:
    _, channels, height, width = m.shape
    block_c = block(channels, 128 // m.element_size())
    launch(
        kernel, (strip_programs(m, strip), cdiv(channels, block_c)), *tensors, height, width,
        CHANNELS=channels, BLOCK_C=block_c, PRECISION=precision(m), num_warps=8, **strip,
    )  # fmt: skip


def field_forward(m: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    batch, channels, height, width = m.shape
    out = new_map(m, batch, channels, height * patch, width * patch)
    strip = strip_settings(min(8, 128 // patch), patch)
    launch_strips(field_fwd_kernel, m, strip, channels_last(m), weight.contiguous(), bias.contiguous(), out)
    return out


def field_backward(grad: Tensor, m: Tensor, weight: Tensor, bias: Tensor, patch: int, needs: Sequence[bool]) -> Grads:
    """The gradients of `m`, `weight` and `bias`."""
    strip = strip_settings(min(8, 128 // patch), patch)
    d_knots = new_knots(m, strip)
    launch_strips(field_knots_bwd_kernel, m, strip, channels_last(grad), d_knots)
    return knots_backward(d_knots, m, weight, bias, strip, needs)


def knots_backward(
    d_knots: Tensor, m: Tensor, weight: Tensor, bias: Tensor, strip: dict[str, int], needs: Sequence[bool]
) -> Grads:
    """The gradients of `m`, `weight` and `bias`, from those of the terms at every knot."""
    batch, channels, height, width = m.shape
    tokens, block_t, block_c = batch * height * width, 32, block(channels, 32)
    programs = cdiv(tokens, block_t)
    d_m = new_map(m) if needs[0] else None
    d_weight = new_sums(m, programs, channels * 9) if needs[1] else None
    d_bias = new_sums(m, programs, channels) if needs[2] else None
    launch(
        field_tokens_bwd_kernel, (programs, cdiv(channels, block_c)),
        d_knots, channels_last(m), weight.contiguous(), d_m, d_weight, d_bias, tokens, height, width,
        CHANNELS=channels, BLOCK_T=block_t, BLOCK_C=block_c, **strip,
    )  # fmt: skip
    return d_m, weight_grad(d_weight, weight), weight_grad(d_bias, bias)
