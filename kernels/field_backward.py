"""The modulation field's backward pass, with no atomics.

A kernel that has the field's gradient along one row of a strip stores that of the row's terms, in `d_terms`, which is
`[halves of patches, rows, strips, 3 * (TOKENS + 2), channels]`. Each token then collects from the rows that it reaches.

Inside half a patch, all rows but the outer two weigh on a token linearly. So a kernel that has them all keeps only
`FEW` rows of each half: the outer ones, and the two next to them, between which it shares out the rest.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from .common.launch import Grads, cdiv, kernel, launch, new_sums, settings
from .common.tiles import dot, load_pixels, load_tile, load_vector, store_pixels, store_tile, widen
from .field import hat, launch_bands, open_row, open_strip, program_band, widest_strip

FEW = tl.constexpr(4)


@triton.jit
def terms_of_row(strip: tl.tuple, y: tl.tensor, TOKENS: tl.constexpr, PATCH: tl.constexpr) -> tl.tuple:
    """A strip's basis, and its place in row `y` of `d_terms`."""
    basis, left, _, used, _, width, _ = strip
    first = (tl.cast(y, tl.int64) * tl.cdiv(width, TOKENS) + left // (TOKENS * PATCH)) * (3 * (TOKENS + 2))
    return basis, (first, tl.arange(0, used.shape[0]), used)


@triton.jit
def term_grads(d_field: tl.tensor, basis: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.trans(dot(tl.trans(d_field), basis, None, PRECISION))


@triton.jit
def store_field_grad(
    d_field: tl.tensor,
    d_terms: tl.tensor,
    terms: tl.tuple,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    store_pixels(term_grads(d_field, terms[0], PRECISION), d_terms, terms[1], channel, CHANNELS, PITCH)


@kernel
def field_terms_bwd_kernel(
    grad: tl.tensor,  # [B, height * PATCH, width * PATCH, CHANNELS]
    d_terms: tl.tensor,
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
    HALF: tl.constexpr = PATCH // 2
    upper, lower = tl.zeros((TERMS, BLOCK_C), tl.float32), tl.zeros((TERMS, BLOCK_C), tl.float32)
    for y in range(first, last + 1):
        d_field = load_pixels(grad, open_row(d_terms, strip, image, y, PATCH)[0], channel, CHANNELS)
        product, within = term_grads(d_field, strip[0], PRECISION), y % HALF
        share = (within - 1).to(tl.float32) * (1.0 / (HALF - 3))
        if (within == 0) | (within == HALF - 1):
            kept = (image * height * 2 + y // HALF) * FEW
            place = terms_of_row(strip, kept + tl.minimum(within, FEW - 1), TOKENS, PATCH)[1]
            store_pixels(product, d_terms, place, channel, CHANNELS)
            if within > 0:
                store_pixels(upper, d_terms, terms_of_row(strip, kept + 1, TOKENS, PATCH)[1], channel, CHANNELS)
                store_pixels(lower, d_terms, terms_of_row(strip, kept + 2, TOKENS, PATCH)[1], channel, CHANNELS)
        upper = tl.where(within == 0, 0.0, upper + (1.0 - share) * product)
        lower = tl.where(within == 0, 0.0, lower + share * product)


@kernel
def field_tokens_bwd_kernel(
    d_terms: tl.tensor,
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
    KEPT: tl.constexpr,  # rows in each half of a patch
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A token reaches two patches' rows and one more each way, in its own strip and, at a strip's end, in the next."""
    USED: tl.constexpr = 3 * (TOKENS + 2)
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    row, column, strips = token // width % height, token % width, tl.cdiv(width, TOKENS)
    side = tl.where(column % TOKENS == 0, -1, 1)
    shared = ((column + side) // TOKENS != column // TOKENS) & (column + side >= 0) & (column + side < width)
    own = ((token // width).to(tl.int64) * (2 * KEPT) * strips + column // TOKENS) * USED + column % TOKENS + 1
    starts = (own * CHANNELS, (own + side * (USED - TOKENS)) * CHANNELS)

    zeros = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    d_products = (zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros)  # of each tap's weight times m
    for step in tl.range(KEPT - 1, 5 * KEPT + 1, num_stages=STAGES):  # counted from the patch above
        y = (row - 1) * PATCH + step + (step + KEPT // 2) // KEPT * (PATCH // 2 - KEPT)
        terms = d_terms + tl.cast(step - 2 * KEPT, tl.int64) * strips * (USED * CHANNELS) + channel[None, :]
        inside = ((token < tokens) & (y >= 0) & (y < height * PATCH))[:, None] & (channel < CHANNELS)[None, :]
        across: tl.tuple = ()
        for j in tl.static_range(3):
            d_own = tl.load(terms + starts[0][:, None] + j * (TOKENS + 2) * CHANNELS, mask=inside, other=0.0)
            beside = terms + starts[1][:, None] + j * (TOKENS + 2) * CHANNELS
            across += (widen(d_own) + widen(tl.load(beside, mask=inside & shared[:, None], other=0.0)),)
        for tap in tl.static_range(9):
            share = across[tap % 3] * hat(y + tap // 3 - 1, row, height, PATCH)[:, None]
            d_products = d_products[1:] + (d_products[0] + share,)  # noqa: RUF005

    partial = tl.program_id(0).to(tl.int64) * CHANNELS + channel
    values, d_values = widen(load_tile(m, token, token < tokens, channel, CHANNELS)), zeros
    for tap in tl.static_range(9):
        d_values += d_products[tap] * load_vector(weight, channel * 9 + tap, CHANNELS * 9)
        if d_weight is not None:
            tl.store(d_weight + partial * 9 + tap, tl.sum(d_products[tap] * values, 0), mask=channel < CHANNELS)
    if d_bias is not None:
        tl.store(d_bias + partial, tl.sum(d_products[4], 0), mask=channel < CHANNELS)
    if d_m is not None:
        store_tile(d_values, d_m, token, token < tokens, channel, CHANNELS)


def new_term_grads(m: Tensor, strip: dict[str, int], kept: int) -> Tensor:
    (batch, channels, height, width), tokens = m.shape, strip["TOKENS"]
    return m.new_empty(batch * height * 2, kept, cdiv(width, tokens), 3 * (tokens + 2), channels)


def terms_backward(d_terms: Tensor, m: Tensor, weight: Tensor, strip: dict[str, int], needs: Sequence[bool]) -> Grads:
    """The gradients of `m`, `weight` and the bias."""
    batch, channels, height, width = m.shape
    tokens, config = batch * height * width, settings("field_tokens_bwd", m, channels)
    programs = cdiv(tokens, config["BLOCK_T"])
    d_m = new_map(m) if needs[0] else None
    d_weight = new_sums(m, programs, channels * 9) if needs[1] else None
    d_bias = new_sums(m, programs, channels) if needs[2] else None
    launch(
        field_tokens_bwd_kernel, (programs, cdiv(channels, config["BLOCK_C"])),
        d_terms, channels_last(m), weight.contiguous(), d_m, d_weight, d_bias, tokens, height, width,
        CHANNELS=channels, PATCH=strip["PATCH"], TOKENS=strip["TOKENS"], KEPT=d_terms.shape[1], **config,
    )  # fmt: skip
    return d_m, d_weight, d_bias


def field_backward(grad: Tensor, m: Tensor, weight: Tensor, patch: int, needs: Sequence[bool]) -> Grads:
    """The gradients of `m`, `weight` and the bias."""
    strip = widest_strip(patch)
    d_terms = new_term_grads(m, strip, FEW.value)
    launch_bands(field_terms_bwd_kernel, "field_terms_bwd", m, strip, channels_last(grad), d_terms)
    return terms_backward(d_terms, m, weight, strip, needs)
