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
from .common.launch import block, cdiv, kernel, launch, new_sums, precision, settings, splits
from .common.packed import add, multiply, multiply_add, narrow, working
from .common.tiles import by_columns, dot, load_pixels, load_tile, load_vector, store_pixels, widen
from .ffn import add_block, ffn_arguments, load_block
from .field import field, open_row, open_strip, strip_settings, tabulate
from .scc import Compaction

EPS = tl.constexpr(RMS_NORM_EPS)
SWEEPS = ("dppb_compress", "dppb_ffn")


@triton.jit
def modulate(
    x: tl.tensor,
    row: tl.tuple,
    SCALE: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`scale * RMSNorm(x) + shift` in the dtype of `x`, where `SCALE` is the number of the scale's chunk."""
    channel = tl.arange(0, x.shape[1])
    normed = multiply(x, rms_normalise(widen(x), EPS, CHANNELS)[1].to(x.dtype))
    scale = narrow(field(row, SCALE, channel, CHANNELS, CHUNKS, PRECISION), x)
    return multiply_add(scale, normed, narrow(field(row, SCALE + 1, channel, CHANNELS, CHUNKS, PRECISION), x))


@triton.jit
def add_gated(
    x: tl.tensor,
    update: tl.tensor,
    row: tl.tuple,
    GATE: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`x + gate * update`, where both have one dtype and `GATE` is the number of the gate's chunk."""
    return multiply_add(narrow(field(row, GATE, tl.arange(0, x.shape[1]), CHANNELS, CHUNKS, PRECISION), x), update, x)


@triton.jit
def program_rows(
    height: tl.tensor, width: tl.tensor, steps: tl.tensor, TOKENS: tl.constexpr, PATCH: tl.constexpr
) -> tl.tuple:
    """This program's image, its strip, its row within a patch, and its range of token rows."""
    strips, down = tl.cdiv(width, TOKENS), tl.cdiv(height, steps)
    strip, line, part = (
        tl.program_id(0) % strips,
        tl.program_id(0) // strips % PATCH,
        tl.program_id(0) // strips // PATCH,
    )
    return (
        (part // down).to(tl.int64),
        strip,
        line,
        part % down * steps,
        tl.minimum(part % down * steps + steps, height),
    )


@triton.jit
def folded_index(
    line: tl.tensor,
    index: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PATCH: tl.constexpr,
    first: tl.tensor = 0,
) -> tl.tuple:
    """Where the padded values `index` of row `line` of a patch lie in the folded patch, and which are not padding.

    They are those of a block of channels from `first`.
    """
    if CHANNELS == BLOCK_C:
        return line * (PATCH * CHANNELS) + index, index >= 0
    else:
        channel = first + index % BLOCK_C
        return (line * PATCH + index // BLOCK_C) * CHANNELS + channel, channel < CHANNELS


@triton.jit
def sum_batch(x: tl.tensor) -> tl.tensor:
    """`x.sum(0).T`. Halving gathers each sum in one thread, where `tl.sum` meets bank conflicts between warps."""
    flat = tl.reshape(tl.permute(x, (2, 1, 0)), (x.shape[2] * x.shape[1], x.shape[0]))
    parts = by_columns(flat, 1)
    total = parts[0]
    for k in tl.static_range(1, len(parts)):
        total += parts[k]
    return tl.reshape(total, (x.shape[2], x.shape[1]))


@kernel
def dppb_compress_kernel(
    x: tl.tensor,  # [B, height * PATCH, width * PATCH, CHANNELS]
    knots: tl.tensor,
    compress: tl.tensor,  # [DIM, PATCH * PATCH * CHANNELS], or None to store the modulated map instead
    out: tl.tensor,  # partial sums [PATCH, tokens, DIM], or like x
    batch: int,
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
    WARPS: tl.constexpr,
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The product has few rows and columns and a long sum, so it is a batch of `PARTS` short ones: one a warp.

    A warp's 16 pixels are a few places in every patch of the strip. So its part of the sum is in its own registers.
    """
    PARTS: tl.constexpr = min(WARPS, TOKENS)
    RUN: tl.constexpr = PATCH // TOKENS * BLOCK_C
    ROUNDS: tl.constexpr = TOKENS // PARTS
    image, index, line, first, end = program_rows(height, width, steps, TOKENS, PATCH)
    strip = open_strip(index, height, width, knots.dtype.element_ty, TOKENS, TERMS, PATCH, compress is not None)
    channel, lane, token = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D), index * TOKENS + tl.arange(0, TOKENS)
    if compress is not None:
        term = tl.arange(0, ROUNDS * RUN)[None, None, :]
        within = (term // RUN * PARTS + tl.arange(0, PARTS)[:, None, None]) * RUN + term % RUN
        folded, used = folded_index(line, within, CHANNELS, BLOCK_C, PATCH)
        pointers = compress + folded + lane[None, :, None] * (PATCH * PATCH * CHANNELS)
        weights = tl.load(pointers, mask=used & (lane < DIM)[None, :, None], other=0.0)
    for token_row in range(first, end):
        at, row = open_row(knots, strip, image, token_row * PATCH + line, PATCH)
        values = working(load_pixels(x, at, channel, CHANNELS), x.dtype.element_ty, PACKED)
        u = modulate(values, row, 0, CHANNELS, 6, PRECISION).to(knots.dtype.element_ty)
        if compress is None:
            store_pixels(u, out, at, channel, CHANNELS)
        else:
            u = tl.permute(tl.reshape(u, (ROUNDS, PARTS, PATCH // TOKENS, TOKENS, BLOCK_C)), (1, 0, 2, 4, 3))
            part = sum_batch(dot(weights, tl.reshape(u, (PARTS, ROUNDS * RUN, TOKENS)), None, PRECISION))
            tokens = (((line.to(tl.int64) * batch + image) * height + token_row) * width, token, token < width)
            store_pixels(part, out, tokens, lane, DIM)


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
    between: tl.tensor,  # out: the attention step's result, for backward; or None
    batch: int,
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
    RESIDENT: tl.constexpr,  # whether the FFN's weights stay on the chip, or are read again for each row
    PARK: tl.constexpr,  # whether the row waits in the cache, not in registers, while the FFN runs
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = 3 if update is None else 6
    SCALE: tl.constexpr = 0 if update is None else 1
    image, index, line, first, end = program_rows(height, width, steps, TOKENS, PATCH)
    strip = open_strip(index, height, width, knots.dtype.element_ty, TOKENS, TERMS, PATCH)
    channel, lane, token = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D), index * TOKENS + tl.arange(0, TOKENS)
    layers = (fc1_weight, fc1_bias, fc2_weight, fc2_bias, hidden)
    if expand is not None:
        folded, used = folded_index(line, tl.arange(0, PATCH * BLOCK_C), CHANNELS, BLOCK_C, PATCH)
        weights = load_tile(expand, folded, used, lane, DIM)
    blocks: tl.tuple = ()
    for unit in tl.static_range(0, HIDDEN if RESIDENT else 0, BLOCK_H):
        blocks += (load_block(layers, unit, CHANNELS, HIDDEN, BLOCK_C, BLOCK_H),)
    TIGHT: tl.constexpr = BLOCK_C <= 32 and (between is not None or x.dtype != knots.dtype)  # hoisting would spill
    # With no weight to keep, a program takes one row, and holds nothing in registers for the next.
    for step in tl.range(end - first if RESIDENT or expand is not None else 1, disable_licm=TIGHT):
        token_row = first + step
        at, row = open_row(knots, strip, image, token_row * PATCH + line, PATCH)
        if expand is not None:
            mixed = load_pixels(update, ((image * height + token_row) * width, token, token < width), lane, DIM)
            bias = tl.load(expand_bias + folded, mask=used, other=0.0).to(tl.float32)[:, None]
            attended = (dot(weights, tl.trans(mixed), None, PRECISION) + bias).to(mixed.dtype)
            attended = tl.reshape(tl.trans(attended), (TOKENS * PATCH, BLOCK_C))
        elif update is not None:
            attended = load_pixels(update, at, channel, CHANNELS)
        values = working(load_pixels(x, at, channel, CHANNELS), x.dtype.element_ty, PACKED)
        if update is not None:
            values = add_gated(values, attended.to(values.dtype), row, 0, CHANNELS, CHUNKS, PRECISION)
        if between is not None:
            store_pixels(values, between, at, channel, CHANNELS)
        if PARK:
            store_pixels(values, out, at, channel, CHANNELS)
        u = modulate(values, row, SCALE, CHANNELS, CHUNKS, PRECISION).to(knots.dtype.element_ty)
        total = tl.zeros(u.shape, tl.float32)
        for k in tl.static_range(len(blocks)):
            total = add_block(total, u, blocks[k], HIDDEN, PACKED, PRECISION)
        if not RESIDENT:
            for unit in range(0, hidden, BLOCK_H):
                block = load_block(layers, unit, CHANNELS, HIDDEN, BLOCK_C, BLOCK_H)
                total = add_block(total, u, block, HIDDEN, PACKED, PRECISION)
        result = add(narrow(total, values), load_vector(fc2_bias, channel, CHANNELS).to(values.dtype))
        if PARK:
            tl.debug_barrier()
            values = load_pixels(out, at, channel, CHANNELS).to(values.dtype)
        values = add_gated(values, result, row, SCALE + 2, CHANNELS, CHUNKS, PRECISION)
        store_pixels(values, out, at, channel, CHANNELS)


def row_settings(name: str, x: Tensor, m: Tensor) -> dict[str, Any]:
    """The settings of a kernel that works on rows of strips."""
    config = settings(name, m, x.shape[1])
    sizes = {"CHANNELS": x.shape[1], "BLOCK_C": block(x.shape[1]), "PRECISION": precision(m)}
    return config | sizes | strip_settings(config["TOKENS"], PATCH)


def launch_rows(kernel: Any, m: Tensor, config: dict[str, Any], *args: Any, keeps_weights: bool = True) -> None:
    """A program's rows share the weights that it keeps."""
    batch, _, height, width = m.shape
    across = batch * cdiv(width, config["TOKENS"]) * PATCH
    steps = cdiv(height, splits(height, across, config)) if keeps_weights else 1
    launch(kernel, (across * cdiv(height, steps),), *args, batch, height, width, steps, **config)


def dppb_forward(x: Tensor, m: Tensor, weights: DPPBWeights, keep: bool) -> tuple[Tensor, ...]:
    """The result and, if `keep`, what backward needs: the knots, then SCC's three and the map between the steps.

    The dots run in the dtype of `m`.
    """
    x, out = channels_last(x), new_map(x)
    table = knots = tabulate(m, *weights.smooth, PATCH)
    dim = 1 if weights.attention is None else weights.attention.compress_bias.shape[0]
    first, second = (row_settings(name, x, m) | {"DIM": dim, "BLOCK_D": block(dim)} for name in SWEEPS)
    slice_bytes = PATCH * block(x.shape[1]) * block(dim) * m.element_size()
    compresses, expands = (slice_bytes <= config.pop("slice_bytes") for config in (first, second))

    update: Sequence[Tensor | None] = (None, None, None)
    saved: Sequence[Tensor] = ()
    if weights.attention is not None:
        scc = Compaction(x.shape, weights.attention, PATCH)
        early, knots = knots.tensor_split([2 * x.shape[1]], dim=-1)
        found = new_sums(x, PATCH, scc.tokens, dim) if compresses else new_map(m, *x.shape)
        compress = scc.weights.compress_weight if compresses else None
        launch_rows(dppb_compress_kernel, m, first | {"WARPS": first["num_warps"]}, x, early, compress, found)
        saved = scc.mix(found if compresses else scc.compress(found))
        del found
        update = (saved[1], *scc.weights[6:]) if expands else (scc.expand(saved[1]), None, None)
    second["HIDDEN"] = weights.fc1_bias.shape[0]
    second["RESIDENT"] = second["RESIDENT"] and second["HIDDEN"] <= 4 * second["BLOCK_C"]
    between = new_map(x) if keep and weights.attention is not None else None
    launch_rows(
        dppb_ffn_kernel, m, second, x, knots, *update, *ffn_arguments(weights), out, between,
        keeps_weights=bool(second["RESIDENT"]) or update[1] is not None,
    )  # fmt: skip
    if not keep:
        return (out,)
    return (out, table) if between is None else (out, table, *saved, between)
