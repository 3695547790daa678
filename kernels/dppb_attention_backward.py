"""The two backward sweeps through a DPPB's attention step: one for SCC's `expand`, and after MDTA one for `compress`.

A program keeps its slice of the weight on the chip, and that slice's gradient. Where those are too large, SCC's own
kernels work through memory.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import new_map
from ..reference.functional import PATCH
from .common.launch import Grads, block, kernel, new_sums
from .common.packed import add, multiply, multiply_add, narrow, working
from .common.tiles import dot, load_pixels, store_pixels, widen
from .dppb import folded_index, modulate, program_rows
from .dppb_step_backward import Sweep, modulate_backward, open_batch_row
from .ffn import (
    new_weight_grads,
)
from .field import field, open_strip
from .field_backward import store_field_grad
from .scc import Compaction

RUNS = tl.constexpr(16)  # that a strip's row is cut into: the shortest sum that a dot takes


@triton.jit
def slice_entries(
    line: tl.tensor,
    first: tl.tensor,
    EXPAND: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    PATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """Offsets and mask of a slice of SCC's weights, as `[a run's values, (run of the patch, a token's channels)]`."""
    RUN: tl.constexpr = TOKENS * PATCH * BLOCK_C // RUNS
    column = tl.arange(0, RUNS // TOKENS * BLOCK_D)[None, :]
    folded, used = folded_index(
        line, column // BLOCK_D * RUN + tl.arange(0, RUN)[:, None], CHANNELS, BLOCK_C, PATCH, first
    )
    lane = column % BLOCK_D
    return folded * DIM + lane if EXPAND else folded + lane * (PATCH * PATCH * CHANNELS), used & (lane < DIM)


@triton.jit
def spread_entries(
    index: tl.tensor, width: tl.tensor, DIM: tl.constexpr, TOKENS: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of a strip's tokens, one for each run, in the columns that pick that run's part of a slice."""
    EACH: tl.constexpr = RUNS // TOKENS
    run, column = tl.arange(0, RUNS)[:, None], tl.arange(0, EACH * BLOCK_D)[None, :]
    token, lane = index * TOKENS + run // EACH, column % BLOCK_D
    return token * DIM + lane, (run % EACH == column // BLOCK_D) & (token < width) & (lane < DIM)


@triton.jit
def gathered(spread: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """The sum of each token's runs."""
    EACH: tl.constexpr = RUNS // TOKENS
    return tl.sum(tl.reshape(spread, (TOKENS, EACH * EACH, spread.shape[1] // EACH)), 1)


@triton.jit
def to_row(weights: tl.tensor, spread: tl.tensor, like: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Spread tokens through a slice, in the shape and dtype of `like`."""
    return tl.reshape(tl.trans(dot(weights, tl.trans(spread), None, PRECISION).to(like.dtype)), like.shape)


@triton.jit
def program_part(width: tl.tensor, TOKENS: tl.constexpr, PATCH: tl.constexpr) -> tl.tensor:
    """A number that the programs of a patch's rows share: together they write one partial sum of a weight."""
    strips = tl.cdiv(width, TOKENS)
    return (tl.program_id(0) // strips // PATCH * strips + tl.program_id(0) % strips).to(tl.int64)


@kernel
def dppb_expand_bwd_kernel(
    grad: tl.tensor,  # of the attention step's result
    knots: tl.tensor,
    update: tl.tensor,  # the mixed tokens if `expand` is given; else SCC's result
    expand: tl.tensor,
    expand_bias: tl.tensor,
    d_terms: tl.tensor,  # this and the rest are outputs, or None
    d_update: tl.tensor,  # for tokens, partial sums [channel blocks, PATCH, rows * width, DIM]
    d_expand: tl.tensor,  # this and the next are partial sums
    d_expand_bias: tl.tensor,
    rows: int,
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
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Through the gate and `expand`. No norm joins the channels here, so a program takes one block of them."""
    DTYPE: tl.constexpr = knots.dtype.element_ty
    FOLDED: tl.constexpr = PATCH * PATCH * CHANNELS
    _, index, line, first, end = program_rows(rows, width, steps, TOKENS, PATCH)
    strip, start = open_strip(index, height, width, DTYPE, TOKENS, TERMS, PATCH), tl.program_id(1) * BLOCK_C
    channel = start + tl.arange(0, BLOCK_C)
    if expand is not None:
        entries, used = slice_entries(line, start, True, CHANNELS, DIM, PATCH, TOKENS, BLOCK_C, BLOCK_D)
        weights, tokens = (
            tl.load(expand + entries, mask=used, other=0.0),
            spread_entries(index, width, DIM, TOKENS, BLOCK_D),
        )
        place = tl.arange(0, TOKENS * PATCH) % PATCH
        bias = load_pixels(expand_bias, (line * PATCH, place, place >= 0), channel, CHANNELS)
        d_weights, d_bias = tl.zeros(weights.shape, tl.float32), tl.zeros((weights.shape[0], RUNS), tl.float32)
        run = tl.arange(0, RUNS)[:, None] % (RUNS // TOKENS)
        part, token = (tl.program_id(1) * PATCH + line).to(tl.int64) * rows, index * TOKENS + tl.arange(0, TOKENS)
    for token_row in range(first, end):
        at, row, terms = open_batch_row(knots, strip, token_row, line, TOKENS, PATCH)
        d_out = working(load_pixels(grad, at, channel, CHANNELS), grad.dtype.element_ty, PACKED)
        d_attended = multiply(narrow(field(row, 0, channel, CHANNELS, 6, PRECISION), d_out), d_out).to(DTYPE)
        if expand is None:
            attended = load_pixels(update, at, channel, CHANNELS).to(d_out.dtype)
            if d_update is not None:
                store_pixels(d_attended, d_update, at, channel, CHANNELS)
        else:
            origin = tl.cast(token_row, tl.int64) * width * DIM
            mixed = tl.load(update + origin + tokens[0], mask=tokens[1], other=0.0)
            attended = add(to_row(weights, mixed, d_out, PRECISION), bias.to(d_out.dtype))
            runs = tl.reshape(d_attended, (RUNS, weights.shape[0]))
            if d_update is not None:
                d_mixed = gathered(tl.where(tokens[1], dot(runs, weights, None, PRECISION), 0.0), TOKENS)
                store_pixels(
                    d_mixed, d_update, ((part + token_row) * width, token, token < width), tl.arange(0, BLOCK_D), DIM
                )
            if d_expand is not None:
                d_weights = dot(tl.trans(runs), mixed, d_weights, PRECISION)
            if d_expand_bias is not None:
                d_bias = dot(tl.trans(runs), (run == tl.arange(0, RUNS)[None, :]).to(DTYPE), d_bias, PRECISION)
        if d_terms is not None:
            store_field_grad(multiply(attended, d_out), d_terms, terms, channel, CHANNELS, 6 * CHANNELS, PRECISION)
    if d_expand is not None:
        tl.store(d_expand + program_part(width, TOKENS, PATCH) * (FOLDED * DIM) + entries, d_weights, mask=used)
    if d_expand_bias is not None:
        number = tl.arange(0, RUNS)[None, :]
        within = number * weights.shape[0] + tl.arange(0, weights.shape[0])[:, None]
        folded, real = folded_index(line, within, CHANNELS, BLOCK_C, PATCH, start)
        pointers = d_expand_bias + program_part(width, TOKENS, PATCH) * FOLDED + folded
        tl.store(pointers, d_bias, mask=real & (number < RUNS // TOKENS))


@kernel
def dppb_compress_bwd_kernel(
    grad: tl.tensor,  # of the attention step's result
    x: tl.tensor,
    knots: tl.tensor,
    d_input: tl.tensor,  # the gradient of the tokens if `compress` is given; else that of SCC's input
    compress: tl.tensor,
    d_x: tl.tensor,  # this and the rest are outputs, or None
    d_terms: tl.tensor,
    modulated: tl.tensor,  # SCC's input, for its own kernel; or else
    d_compress: tl.tensor,  # partial sums
    d_compress_bias: tl.tensor,
    rows: int,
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
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = knots.dtype.element_ty
    _, index, line, first, end = program_rows(rows, width, steps, TOKENS, PATCH)
    strip, channel = open_strip(index, height, width, DTYPE, TOKENS, TERMS, PATCH), tl.arange(0, BLOCK_C)
    if compress is not None:
        entries, used = slice_entries(line, 0, False, CHANNELS, DIM, PATCH, TOKENS, BLOCK_C, BLOCK_D)
        weights, tokens = (
            tl.load(compress + entries, mask=used, other=0.0),
            spread_entries(index, width, DIM, TOKENS, BLOCK_D),
        )
        d_weights, d_bias = tl.zeros(weights.shape, tl.float32), tl.zeros(tokens[0].shape, tl.float32)
    for step in tl.range(1 if compress is None else end - first, disable_licm=True):
        opened = open_batch_row(knots, strip, first + step, line, TOKENS, PATCH)
        values = working(load_pixels(x, opened[0], channel, CHANNELS), x.dtype.element_ty, PACKED)
        u = modulate(values, opened[1], 0, CHANNELS, 6, PRECISION).to(DTYPE)
        if modulated is not None:
            store_pixels(u, modulated, opened[0], channel, CHANNELS)
        if compress is None:
            d_u = load_pixels(d_input, opened[0], channel, CHANNELS).to(values.dtype)
        else:
            pointers = d_input + tl.cast(first + step, tl.int64) * width * DIM + tokens[0]
            d_tokens = tl.load(pointers, mask=tokens[1], other=0.0)
            if d_compress is not None:
                d_weights = dot(tl.trans(tl.reshape(u, (RUNS, weights.shape[0]))), d_tokens, d_weights, PRECISION)
            d_u, d_bias = to_row(weights, d_tokens, values, PRECISION), d_bias + widen(d_tokens)
        d_values = modulate_backward(d_u, values, d_terms, opened, CHANNELS, 6, PRECISION)
        if d_x is not None:
            d_out = load_pixels(grad, opened[0], channel, CHANNELS).to(values.dtype)
            store_pixels(multiply_add(d_values[0], d_values[1], d_out), d_x, opened[0], channel, CHANNELS)
    part = program_part(width, TOKENS, PATCH)
    if d_compress is not None:
        tl.store(d_compress + part * (PATCH * PATCH * CHANNELS * DIM) + entries, d_weights, mask=used)
    if d_compress_bias is not None:
        lane = tl.arange(0, d_bias.shape[1])
        tl.store(d_compress_bias + part * DIM + lane, tl.sum(d_bias, 0), mask=(lane < DIM) & (line == 0))


def keeps_slice(sweep: Sweep, scc: Compaction) -> bool:
    config, size = sweep.config, scc.weights.compress_weight.element_size()
    config |= {"DIM": scc.dim, "BLOCK_D": block(scc.dim)}
    return PATCH * config["BLOCK_C"] * config["BLOCK_D"] * size <= config.pop("slice_bytes")


def expand_backward(
    sweep: Sweep, scc: Compaction, grad: Tensor, mixed: Tensor, gate: Sequence[Tensor | None], needs: Sequence[bool]
) -> tuple[Tensor | None, Grads]:
    """As `Compaction.expand_backward`, through the `gate`: its knots, and its terms' gradient to fill."""
    if not keeps_slice(sweep, scc):
        d_update = new_map(mixed, *grad.shape)
        arguments = grad, gate[0], scc.expand(mixed), None, None, gate[1], d_update, None, None
        sweep.run(dppb_expand_bwd_kernel, *arguments, loops=False)
        return scc.expand_backward(d_update, mixed, needs)
    d_mixed = new_sums(grad, sweep.blocks * PATCH, scc.tokens, scc.dim) if any(needs[:7]) else None
    layer = scc.weights[6:]
    d_layer = new_weight_grads(layer, sweep.parts, needs[7:])
    sweep.run(dppb_expand_bwd_kernel, grad, gate[0], mixed, *layer, gate[1], d_mixed, *d_layer, loops=True)
    return d_mixed, d_layer


def compress_backward(
    sweep: Sweep,
    scc: Compaction,
    d_tokens: Tensor,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> Grads:
    """Runs the kernel on its first three `inputs` and first two `outputs`, and returns `compress`'s gradients."""
    if not keeps_slice(sweep, scc):
        modulated = new_map(d_tokens, *scc.shape) if any(needs) else None
        arguments = *inputs, scc.input_grad(d_tokens), None, *outputs, modulated, None, None
        sweep.run(dppb_compress_bwd_kernel, *arguments, loops=False)
        return scc.compress_grads(modulated, d_tokens, needs)
    d_layer = new_weight_grads(scc.weights[:2], sweep.parts, needs)
    sweep.run(dppb_compress_bwd_kernel, *inputs, d_tokens, scc.weights[0], *outputs, None, *d_layer, loops=True)
    return d_layer
