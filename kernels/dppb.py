"""A whole DPPB in two sweeps over x, with MDTA on the token grid between them. docs/kernels.md draws it.

The first sweep normalises, modulates and compresses. The second expands, gates, adds, normalises, modulates, runs the
FFN, gates and adds. Both evaluate the field in registers. A program takes the same row of every patch down one strip,
so it needs a sixteenth of `compress` or `expand`, and keeps that on the chip. Where even this slice is too large,
SCC's own kernels compress and expand through memory.

The field's chunks are (scale, shift, gate) for the attention step, if there is one, then for the FFN step. A kernel
gets the knots from the first chunk that it reads: for the FFN step, that is the attention's gate.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from ..reference.functional import PATCH, RMS_NORM_EPS, DPPBWeights
from .common.activations import rms_normalise
from .common.launch import block, cdiv, has_large_tiles, is_amd, kernel, launch, new_sums, precision, splits
from .common.tiles import dot, load_pixels, load_tile, store_pixels, widen
from .ffn import ffn, ffn_arguments
from .field import field, open_row, open_strip, strip_settings, tabulate
from .scc import Compaction

EPS = tl.constexpr(RMS_NORM_EPS)


@triton.jit
def modulate(
    x: tl.tensor,
    row: tl.tuple,
    SCALE: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`scale * RMSNorm(x) + shift`, where `SCALE` is the number of the scale's chunk."""
    channel = tl.arange(0, x.shape[1])
    scaled = field(row, SCALE, channel, None, CHANNELS, CHUNKS, PRECISION) * rms_normalise(x, EPS, CHANNELS)[0]
    return field(row, SCALE + 1, channel, scaled, CHANNELS, CHUNKS, PRECISION)


@triton.jit
def add_attention(
    x: tl.tensor, update: tl.tensor, row: tl.tuple, CHANNELS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    return x + field(row, 0, tl.arange(0, x.shape[1]), None, CHANNELS, 6, PRECISION) * widen(update)


@triton.jit
def program_rows(
    token_rows: tl.tensor, width: tl.tensor, steps: tl.tensor, TOKENS: tl.constexpr, PATCH: tl.constexpr
) -> tl.tuple:
    """This program's strip, its row within a patch, and its range of token rows, counted through the batch."""
    strips = tl.cdiv(width, TOKENS)
    first = tl.program_id(0) // strips // PATCH * steps
    return tl.program_id(0) % strips, tl.program_id(0) // strips % PATCH, first, tl.minimum(first + steps, token_rows)


@triton.jit
def folded_index(line: tl.tensor, CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr, PATCH: tl.constexpr) -> tl.tuple:
    """Where the padded pixels of row `line` of a patch lie in the folded patch, and which are not padding."""
    index = tl.arange(0, PATCH * BLOCK_C)
    if CHANNELS == BLOCK_C:
        return line * (PATCH * CHANNELS) + index, index >= 0
    else:
        return (line * PATCH + index // BLOCK_C) * CHANNELS + index % BLOCK_C, index % BLOCK_C < CHANNELS


@kernel
def dppb_compress_kernel(
    x: tl.tensor,  # [B, height * PATCH, width * PATCH, CHANNELS]
    knots: tl.tensor,
    compress: tl.tensor,  # [DIM, PATCH * PATCH * CHANNELS], or None to store the modulated map instead
    out: tl.tensor,  # partial sums [PATCH, tokens, DIM], or like x
    token_rows: int,  # B * height
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    PATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    index, line, first, end = program_rows(token_rows, width, steps, TOKENS, PATCH)
    strip = open_strip(index, height, width, knots.dtype.element_ty, TOKENS, TERMS, PATCH)
    channel, lane, token = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D), index * TOKENS + tl.arange(0, TOKENS)
    if compress is not None:
        folded, used = folded_index(line, CHANNELS, BLOCK_C, PATCH)
        pointers = compress + folded[:, None] + lane[None, :] * (PATCH * PATCH * CHANNELS)
        weights = tl.load(pointers, mask=used[:, None] & (lane < DIM)[None, :], other=0.0)
    for token_row in tl.range(first, end, num_stages=2):
        at, row = open_row(knots, strip, token_row // height, token_row % height * PATCH + line, PATCH)
        u = modulate(widen(load_pixels(x, at, channel, CHANNELS)), row, 0, CHANNELS, 6, PRECISION)
        if compress is None:
            store_pixels(u, out, at, channel, CHANNELS)
        else:
            part = dot(tl.reshape(u.to(weights.dtype), (TOKENS, PATCH * BLOCK_C)), weights, None, PRECISION)
            store_pixels(
                part, out, ((line.to(tl.int64) * token_rows + token_row) * width, token, token < width), lane, DIM
            )


@kernel
def dppb_ffn_kernel(
    x: tl.tensor,
    knots: tl.tensor,
    update: tl.tensor,  # the mixed tokens if `expand` is given; else SCC's result, or None for no attention step
    expand: tl.tensor,  # [PATCH * PATCH * CHANNELS, DIM]
    expand_bias: tl.tensor,
    fc1_weight: tl.tensor,
    fc1_bias: tl.tensor,
    fc2_weight: tl.tensor,
    fc2_bias: tl.tensor,
    hidden: int,
    out: tl.tensor,
    token_rows: int,
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    PATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = 3 if update is None else 6
    SCALE: tl.constexpr = 0 if update is None else 1
    index, line, first, end = program_rows(token_rows, width, steps, TOKENS, PATCH)
    strip = open_strip(index, height, width, knots.dtype.element_ty, TOKENS, TERMS, PATCH)
    channel, lane, token = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D), index * TOKENS + tl.arange(0, TOKENS)
    layers = (fc1_weight, fc1_bias, fc2_weight, fc2_bias, hidden)
    if expand is not None:
        folded, used = folded_index(line, CHANNELS, BLOCK_C, PATCH)
        weights = load_tile(expand, folded, used, lane, DIM)
    # With no weight to keep, a program takes one row, and holds nothing in registers for the next.
    for step in range(1 if expand is None else end - first):
        token_row = first + step
        at, row = open_row(knots, strip, token_row // height, token_row % height * PATCH + line, PATCH)
        values = widen(load_pixels(x, at, channel, CHANNELS))
        if expand is not None:
            mixed = load_pixels(update, (tl.cast(token_row, tl.int64) * width, token, token < width), lane, DIM)
            bias = tl.load(expand_bias + folded, mask=used, other=0.0).to(tl.float32)[:, None]
            expanded = (dot(weights, tl.trans(mixed), None, PRECISION) + bias).to(mixed.dtype)
            expanded = tl.reshape(tl.trans(expanded), (TOKENS * PATCH, BLOCK_C))
            values = add_attention(values, expanded, row, CHANNELS, PRECISION)
        elif update is not None:
            values = add_attention(values, load_pixels(update, at, channel, CHANNELS), row, CHANNELS, PRECISION)
        if BLOCK_C > 32:  # wait in the cache, not in registers, while the FFN runs
            store_pixels(values, out, at, channel, CHANNELS)
        u = modulate(values, row, SCALE, CHANNELS, CHUNKS, PRECISION)
        result = ffn(u, None, layers, CHANNELS, HIDDEN, BLOCK_H, PRECISION)[0]
        result *= field(row, SCALE + 2, channel, None, CHANNELS, CHUNKS, PRECISION)
        if BLOCK_C > 32:
            tl.debug_barrier()
            values = widen(load_pixels(out, at, channel, CHANNELS))
        store_pixels(values + result, out, at, channel, CHANNELS)


def tile_settings(x: Tensor, m: Tensor, tokens: int, warps: int) -> dict[str, Any]:
    sizes = {"CHANNELS": x.shape[1], "BLOCK_C": block(x.shape[1]), "PRECISION": precision(m), "num_warps": warps}
    return sizes | strip_settings(tokens, PATCH)


def sweep_settings(x: Tensor, m: Tensor) -> tuple[dict[str, Any], int]:
    """The constexprs of the kernels that hold a row through the FFN, and the hidden channels in one of its blocks."""
    row_bytes = block(x.shape[1]) * m.element_size()
    if row_bytes <= 128 or (x.shape[1] == 128 and has_large_tiles(m)):
        return tile_settings(x, m, 8, 8), 32 if row_bytes <= 128 else 16
    return tile_settings(x, m, 2, 4), 128 // m.element_size() // (1 if row_bytes <= 256 else 2)


def slice_fits(m: Tensor, block_c: int, dim: int) -> bool:
    """Whether a program can keep its slice of SCC's weights on the chip. On AMD, Triton 3.6 spills a wider row's."""
    return PATCH * block_c * block(dim) * m.element_size() <= 32768 and (block_c <= 32 or not is_amd(m))


def dppb_forward(x: Tensor, m: Tensor, weights: DPPBWeights) -> tuple[Tensor, ...]:
    """The result, then what SCC's backward needs. The dots run in the dtype of `m`."""
    x, out, (batch, _, height, width) = channels_last(x), new_map(x), m.shape
    knots = tabulate(m, *weights.smooth, PATCH)
    dim = 1 if weights.attention is None else weights.attention.compress_bias.shape[0]
    settings, block_h = sweep_settings(x, m)
    settings |= {"DIM": dim, "BLOCK_D": block(dim)}
    programs_a_row = cdiv(width, settings["TOKENS"]) * PATCH
    # At least four rows share a weight's slice. No sum limits the programs here, so there are four times as many.
    steps = max(1, cdiv(batch * height, splits(cdiv(batch * height, 4), programs_a_row // 4)))
    grid, sizes = (programs_a_row * cdiv(batch * height, steps),), (batch * height, height, width, steps)

    update: Sequence[Tensor | None] = (None, None, None)
    saved: Sequence[Tensor] = ()
    if weights.attention is not None:
        scc = Compaction(x.shape, weights.attention, PATCH)
        early, knots = knots.tensor_split([2 * x.shape[1]], dim=-1)
        if slice_fits(m, settings["BLOCK_C"], dim):
            partials = new_sums(x, PATCH, scc.tokens, dim)
            launch(dppb_compress_kernel, grid, x, early, scc.weights.compress_weight, partials, *sizes, **settings)
            saved = scc.mix(partials)
            update = (saved[1], *scc.weights[6:])
        else:
            launch(dppb_compress_kernel, grid, x, early, None, modulated := new_map(m, *x.shape), *sizes, **settings)
            saved = scc.mix(scc.compress(modulated))
            del modulated
            update = (scc.expand(saved[1]), None, None)
    if update[1] is None:
        grid, sizes = (programs_a_row * batch * height,), (batch * height, height, width, 1)
    launch(
        dppb_ffn_kernel, grid, x, knots, *update, *ffn_arguments(weights), out, *sizes,
        HIDDEN=weights.fc1_bias.shape[0], BLOCK_H=block_h, num_stages=2, **settings,
    )  # fmt: skip
    return out, *saved
