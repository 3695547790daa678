"""The modulation field's backward pass, as two gathers with no atomics.

A program that covers one band of one strip sums the gradients of that strip's terms at the band's four knots, and
writes them to its own slot of `d_knots`. Each token then collects from the slots that it reaches.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from .common.launch import Grads, cdiv, kernel, launch, new_sums, settings
from .common.tiles import dot, load_pixels, load_tile, load_vector, store_tile
from .field import (
    band_programs,
    between_knots,
    knot_weight,
    launch_bands,
    open_row,
    open_strip,
    program_band,
    widest_strip,
)


@triton.jit
def knot_slot(
    d_knots: tl.tensor, column: tl.tensor, used: tl.tensor, TERMS: tl.constexpr, PITCH: tl.constexpr
) -> tl.tuple:
    """Where this program writes `column` of `d_knots`, which is `[B, bands, strips, 4, TERMS, PITCH]`."""
    offsets = tl.arange(0, TERMS)[:, None] * PITCH + column[None, :]
    return d_knots + tl.program_id(0).to(tl.int64) * (4 * TERMS * PITCH), offsets, used[None, :], TERMS * PITCH


@triton.jit
def store_knot(d_terms: tl.tensor, slot: tl.tuple, knot: tl.tensor) -> None:
    tl.store(slot[0] + knot * slot[3] + slot[1], d_terms, mask=slot[2])


@triton.jit
def add_field_grad(
    sums: tl.tuple,
    d_field: tl.tensor,
    strip: tl.tuple,
    y: tl.tensor,
    slot: tl.tuple,
    PATCH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Adds row `y` of a field's gradient to the sums at knots 1 and 2, or stores it if it is knot 0 or 3."""
    if d_field.shape[0] >= d_field.shape[1]:  # warps share out a product's rows, so make those its longer side
        d_terms = tl.trans(dot(tl.trans(d_field), strip[0], None, PRECISION))
    else:
        d_terms = dot(tl.trans(strip[0]), d_field, None, PRECISION)
    _, knot, offset = between_knots(y, strip[4], PATCH)
    if knot != 1:
        store_knot(d_terms, slot, knot)
    return sums[0] + d_terms * tl.where(knot == 1, 1.0, 0.0), sums[1] + d_terms * offset


@triton.jit
def store_sums(sums: tl.tuple, slot: tl.tuple) -> None:
    store_knot(sums[0], slot, 1)
    store_knot(sums[1], slot, 2)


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
    image, index, first, last = program_band(height, width, TOKENS, PATCH)
    strip = open_strip(index, height, width, grad.dtype.element_ty, TOKENS, TERMS, PATCH)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    slot = knot_slot(d_knots, channel, channel < CHANNELS, TERMS, CHANNELS)
    sums = (tl.zeros((TERMS, BLOCK_C), tl.float32), tl.zeros((TERMS, BLOCK_C), tl.float32))
    for y in range(first, last + 1):
        d_field = load_pixels(grad, open_row(d_knots, strip, image, y, PATCH)[0], channel, CHANNELS)
        sums = add_field_grad(sums, d_field, strip, y, slot, PATCH, PRECISION)
    store_sums(sums, slot)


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
            inside = (token < tokens) & (band >= 0) & (band <= height)
            strip = (image.to(tl.int64) * (height + 1) + band) * strips + column // TOKENS
            term = (strip * 4 + knot) * TERMS + j * (TOKENS + 2) + column % TOKENS + 1
            d_term = load_tile(d_knots, term, inside, channel, CHANNELS)
            d_term += load_tile(d_knots, term + side * (4 * TERMS - TOKENS), inside & shared, channel, CHANNELS)
            d_top += d_term * knot_weight(band, knot, -1, row, height, PATCH)[:, None]
            d_middle += d_term * knot_weight(band, knot, 0, row, height, PATCH)[:, None]
            d_bottom += d_term * knot_weight(band, knot, 1, row, height, PATCH)[:, None]
        d_products = (d_top, d_middle, d_bottom)
        for i in tl.static_range(3):
            d_values += d_products[i] * load_vector(weight, channel * 9 + i * 3 + j, CHANNELS * 9)
            if d_weight is not None:
                tl.store(d_weight + partial * 9 + i * 3 + j, tl.sum(d_products[i] * values, 0), mask=channel < CHANNELS)
        if d_bias is not None:
            tl.store(d_bias + partial, tl.sum(d_middle, 0), mask=(channel < CHANNELS) & (j == 1))
    if d_m is not None:
        store_tile(d_values, d_m, token, token < tokens, channel, CHANNELS)


def new_knot_grads(m: Tensor, strip: dict[str, int]) -> Tensor:
    return new_sums(m, band_programs(m, strip), 4, strip["TERMS"], m.shape[1])


def knots_backward(
    d_knots: Tensor, m: Tensor, weight: Tensor, bias: Tensor, strip: dict[str, int], needs: Sequence[bool]
) -> Grads:
    """The gradients of `m`, `weight` and `bias`, from those of the terms at every knot."""
    batch, channels, height, width = m.shape
    tokens, config = batch * height * width, settings("field_tokens_bwd", m, channels)
    programs = cdiv(tokens, config["BLOCK_T"])
    d_m = new_map(m) if needs[0] else None
    d_weight = new_sums(m, programs, channels * 9) if needs[1] else None
    d_bias = new_sums(m, programs, channels) if needs[2] else None
    launch(
        field_tokens_bwd_kernel, (programs, cdiv(channels, config["BLOCK_C"])),
        d_knots, channels_last(m), weight.contiguous(), d_m, d_weight, d_bias, tokens, height, width,
        CHANNELS=channels, **strip, **config,
    )  # fmt: skip
    return d_m, d_weight, d_bias


def field_backward(grad: Tensor, m: Tensor, weight: Tensor, bias: Tensor, patch: int, needs: Sequence[bool]) -> Grads:
    """The gradients of `m`, `weight` and `bias`."""
    strip = widest_strip(patch)
    d_knots = new_knot_grads(m, strip)
    launch_bands(field_knots_bwd_kernel, "field_knots_bwd", m, strip, channels_last(grad), d_knots)
    return knots_backward(d_knots, m, weight, bias, strip, needs)
