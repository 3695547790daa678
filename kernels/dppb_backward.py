"""A DPPB's backward pass in three sweeps: through the FFN step, then SCC's `expand`, and after MDTA its `compress`.

As in forward, a program takes the same row of every patch down one strip, here through the whole batch. It keeps its
slice of a weight on the chip, and that slice's gradient. Of the field's gradient, it stores only that of the terms.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from ..reference.functional import PATCH, DPPBWeights
from .common.activations import rms_normalise
from .common.launch import Grads, block, cdiv, kernel, launch, new_sums, precision, settings, splits
from .common.packed import add, multiply, multiply_add, narrow, working
from .common.tiles import dot, load_pixels, load_vector, side_by_side, store_pixels, widen
from .dppb import EPS, folded_index, modulate, program_rows
from .ffn import (
    add_block,
    add_weight_grads,
    ffn_arguments,
    ffn_weight_grads,
    hidden_and_grad,
    load_block,
    new_weight_grads,
    no_weight_grads,
    store_weight_grads,
)
from .field import field, open_row, open_strip, strip_settings
from .field_backward import new_term_grads, store_field_grad, terms_backward, terms_of_row
from .scc import Compaction

RUNS = tl.constexpr(16)  # that a strip's row is cut into: the shortest sum that a dot takes


@triton.jit
def open_batch_row(
    knots: tl.tensor, strip: tl.tuple, token_row: tl.tensor, line: tl.tensor, TOKENS: tl.constexpr, PATCH: tl.constexpr
) -> tl.tuple:
    """`open_row` and `terms_of_row`, where `token_row` counts through the whole batch."""
    at, row = open_row(knots, strip, token_row // strip[4], token_row % strip[4] * PATCH + line, PATCH)
    return at, row, terms_of_row(strip, token_row * PATCH + line, TOKENS, PATCH)


@triton.jit
def modulate_backward(
    d_u: tl.tensor,
    values: tl.tensor,
    d_terms: tl.tensor,
    opened: tl.tuple,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """From the gradient of `modulate(values)`: stores those of its field, and returns that of `values` as two factors."""
    _, row, terms = opened
    BLOCK_C: tl.constexpr = d_u.shape[1]
    channel = tl.arange(0, BLOCK_C)
    inverse_rms = rms_normalise(widen(values), EPS, CHANNELS)[1].to(d_u.dtype)
    normed = multiply(values, inverse_rms)
    d_scale = multiply(d_u, normed)
    if d_terms is not None:
        if CHANNELS == BLOCK_C and BLOCK_C <= 32:  # together, they have rows enough for every warp
            both = side_by_side(d_scale, d_u)
            store_field_grad(both, d_terms, terms, tl.arange(0, 2 * BLOCK_C), 2 * BLOCK_C, CHUNKS * BLOCK_C, PRECISION)
        else:
            store_field_grad(d_scale, d_terms, terms, channel, CHANNELS, CHUNKS * CHANNELS, PRECISION)
            store_field_grad(d_u, d_terms + CHANNELS, terms, channel, CHANNELS, CHUNKS * CHANNELS, PRECISION)
    d_normed = multiply(d_u, narrow(field(row, 0, channel, CHANNELS, CHUNKS, PRECISION), d_u))
    along = tl.sum(widen(multiply(d_normed, normed)), 1)[:, None] * (-1.0 / CHANNELS)
    return multiply_add(normed, along.to(d_u.dtype), d_normed), inverse_rms


@triton.jit
def gate_backward(
    total: tl.tensor,
    bias: tl.tensor,
    d_out: tl.tensor,
    d_terms: tl.tensor,
    terms: tl.tuple,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The gradient of the gate on the FFN's value, `total + bias`."""
    channel = tl.arange(0, total.shape[1])
    d_gate = multiply(add(narrow(total, d_out), load_vector(bias, channel, CHANNELS).to(d_out.dtype)), d_out)
    store_field_grad(d_gate, d_terms + 2 * CHANNELS, terms, channel, CHANNELS, CHUNKS * CHANNELS, PRECISION)


@kernel
def dppb_ffn_bwd_kernel(
    grad: tl.tensor,
    x: tl.tensor,  # the FFN step's input
    knots: tl.tensor,
    fc1_weight: tl.tensor,
    fc1_bias: tl.tensor,
    fc2_weight: tl.tensor,
    fc2_bias: tl.tensor,
    hidden: int,
    d_x: tl.tensor,  # this and the rest are outputs, or None
    d_terms: tl.tensor,
    modulated: tl.tensor,  # the FFN's input, and
    d_result: tl.tensor,  # the gradient of its value, for `ffn_weight_bwd_kernel`
    d_weights: tl.tuple,  # or that kernel's partial sums, which takes `RESIDENT`
    rows: int,
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    HIDDEN: tl.constexpr,
    PATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    RESIDENT: tl.constexpr,
    PARK: tl.constexpr,
    TWICE: tl.constexpr,  # whether the FFN's value has a loop of its own, so that registers hold one sum at a time
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = knots.dtype.element_ty
    _, index, line, first, end = program_rows(rows, width, steps, TOKENS, PATCH)
    strip, channel = open_strip(index, height, width, DTYPE, TOKENS, TERMS, PATCH), tl.arange(0, BLOCK_C)
    layers = (fc1_weight, fc1_bias, fc2_weight, fc2_bias, hidden)
    blocks: tl.tuple = ()
    sums: tl.tuple = ()
    for unit in tl.static_range(0, HIDDEN if RESIDENT else 0, BLOCK_H):
        blocks += (load_block(layers, unit, CHANNELS, HIDDEN, BLOCK_C, BLOCK_H),)
        sums += (no_weight_grads(BLOCK_C, BLOCK_H),)
    for step in tl.range(end - first if RESIDENT else 1, disable_licm=True):
        at, row, terms = open_batch_row(knots, strip, first + step, line, TOKENS, PATCH)
        values = working(load_pixels(x, at, channel, CHANNELS), x.dtype.element_ty, PACKED)
        u = modulate(values, row, 0, CHANNELS, CHUNKS, PRECISION).to(DTYPE)
        if modulated is not None:
            store_pixels(u, modulated, at, channel, CHANNELS)
        value, d_u = tl.zeros(u.shape, tl.float32), tl.zeros(u.shape, tl.float32)
        if TWICE and d_terms is not None:
            for unit in range(0, hidden, BLOCK_H):
                block = load_block(layers, unit, CHANNELS, HIDDEN, BLOCK_C, BLOCK_H)
                value = add_block(value, u, block, HIDDEN, PACKED, PRECISION)
        d_out = load_pixels(grad, at, channel, CHANNELS).to(values.dtype)
        if TWICE and d_terms is not None:
            gate_backward(value, fc2_bias, d_out, d_terms, terms, CHANNELS, CHUNKS, PRECISION)
        d_value = multiply(narrow(field(row, 2, channel, CHANNELS, CHUNKS, PRECISION), values), d_out).to(DTYPE)
        if d_result is not None:
            store_pixels(d_value, d_result, at, channel, CHANNELS)

        for k in tl.static_range(len(blocks)):
            active, d_hidden = hidden_and_grad(u, d_value, blocks[k], HIDDEN, PACKED, PRECISION)
            value = dot(active, blocks[k][1], value, PRECISION)
            d_u = dot(d_hidden, tl.trans(blocks[k][0]), d_u, PRECISION)
            if d_weights is not None:
                added = add_weight_grads(sums[0], u, d_value, tl.trans(active), tl.trans(d_hidden), PRECISION)
                sums = sums[1:] + (added,)  # noqa: RUF005
        if not RESIDENT:
            for unit in range(0, hidden, BLOCK_H):
                block = load_block(layers, unit, CHANNELS, HIDDEN, BLOCK_C, BLOCK_H)
                active, d_hidden = hidden_and_grad(u, d_value, block, HIDDEN, PACKED, PRECISION)
                if not TWICE:
                    value = dot(active, block[1], value, PRECISION)
                d_u = dot(d_hidden, tl.trans(block[0]), d_u, PRECISION)
        d_u = narrow(d_u, values)
        if PARK:
            tl.debug_barrier()
            values = load_pixels(x, at, channel, CHANNELS).to(values.dtype)
        if not TWICE and d_terms is not None:
            d_out = load_pixels(grad, at, channel, CHANNELS).to(values.dtype) if PARK else d_out
            gate_backward(value, fc2_bias, d_out, d_terms, terms, CHANNELS, CHUNKS, PRECISION)
        d_values = modulate_backward(d_u, values, d_terms, (at, row, terms), CHANNELS, CHUNKS, PRECISION)
        if d_x is not None:
            d_out = load_pixels(grad, at, channel, CHANNELS).to(values.dtype) if PARK else d_out
            store_pixels(multiply_add(d_values[0], d_values[1], d_out), d_x, at, channel, CHANNELS)
    if d_weights is not None:
        for k in tl.static_range(len(sums)):
            store_weight_grads(sums[k], d_weights, tl.program_id(0), k * BLOCK_H, CHANNELS, HIDDEN)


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
    d_update: tl.tensor,  # for tokens, partial sums [channel blocks, PATCH, RUNS // TOKENS, rows * width, DIM]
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
        part = ((tl.program_id(1) * PATCH + line) * (RUNS // TOKENS) + run).to(tl.int64) * rows * width * DIM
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
                tl.store(d_update + origin + part + tokens[0], dot(runs, weights, None, PRECISION), mask=tokens[1])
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


class Sweep:
    """One of the three launches. With no weight to keep, a program takes one row."""

    def __init__(self, name: str, x: Tensor, m: Tensor, strip: dict[str, int], dim: int | None = None) -> None:
        self.config = config = settings(name, m, x.shape[1]) | strip
        channels, (batch, _, self.height, self.width) = x.shape[1], m.shape
        config |= {"CHANNELS": channels, "PRECISION": precision(m)}
        config["BLOCK_C"] = block(channels, config.get("BLOCK_C", 1 << 20))
        if x.dtype != m.dtype:  # under autocast, fp32 maps leave no room to load ahead
            config["num_stages"] = 1
        if dim is not None:
            config |= {"DIM": dim, "BLOCK_D": block(dim)}
            self.keeps = PATCH * config["BLOCK_C"] * block(dim) * m.element_size() <= config.pop("slice_bytes")
        self.rows, self.strips = batch * self.height, cdiv(self.width, strip["TOKENS"])
        self.blocks = cdiv(channels, config["BLOCK_C"])
        self.steps = cdiv(self.rows, splits(self.rows, self.strips * PATCH * self.blocks, config)) or 1
        self.parts = self.strips * cdiv(self.rows, self.steps)

    def run(self, kernel: Any, loops: bool, *args: Any) -> None:
        grid = PATCH * (self.parts if loops else self.strips * self.rows), self.blocks
        launch(kernel, grid, *args, self.rows, self.height, self.width, self.steps if loops else 1, **self.config)


def ffn_backward(sweep: Sweep, grad: Tensor, x: Tensor, knots: Tensor, weights: DPPBWeights, *outputs: Any) -> Grads:
    """Fills the gradients of `x` and of the terms, and returns those of the FFN's weights that are needed."""
    *outputs, needs = outputs  # type: ignore[assignment]
    layers, config = ffn_arguments(weights), sweep.config
    config |= {"HIDDEN": layers[4], "BLOCK_H": block(layers[4], config["BLOCK_H"])}
    config["RESIDENT"] = config["RESIDENT"] and layers[4] <= 4 * config["BLOCK_C"]
    config["TWICE"] = config["TWICE"] and not config["RESIDENT"]
    sums = config.pop("sums")
    arguments = dppb_ffn_bwd_kernel, config["RESIDENT"], grad, x, knots, *layers, *outputs
    if not any(needs):
        sweep.run(*arguments, None, None, None)
        return (None,) * 4
    if sums and config["RESIDENT"]:
        sweep.run(*arguments, None, None, partials := new_weight_grads(layers[:4], PATCH * sweep.parts, needs))
        return partials
    maps = new_map(knots, *x.shape), new_map(knots, *x.shape)
    sweep.run(*arguments, *maps, None)
    return ffn_weight_grads(*maps, layers[:4], needs)


def dppb_backward(
    grad: Tensor, x: Tensor, m: Tensor, weights: DPPBWeights, saved: Sequence[Tensor], needs: Sequence[bool]
) -> Grads:
    """The gradients of `x`, of `m` and of each weight."""
    need_x, need_field, need_ffn, need_scc = needs[0], needs[1:4], needs[4:8], needs[8:]
    grad, x, channels = channels_last(grad), channels_last(x), x.shape[1]
    (knots, *saved), chunks = saved, m.shape[1] // channels
    strip = strip_settings(settings("dppb_bwd", m, channels)["TOKENS"], PATCH)
    d_terms = new_term_grads(m, strip) if any(need_field) else None

    def part(table: Tensor | None, first: int, end: int) -> Any:
        return None if table is None else table[..., first * channels : end * channels]

    through_scc = weights.attention is not None and (need_x or any(need_field) or any(need_scc))
    d_x, d_scc = new_map(x) if need_x or through_scc else None, (None,) * len(need_scc)
    sweep, between = Sweep("dppb_ffn_bwd", x, m, strip), x if weights.attention is None else saved[3]
    sweep.config["CHUNKS"] = chunks
    late = part(knots, chunks - 3, chunks), part(d_terms, chunks - 3, chunks)
    d_ffn = ffn_backward(sweep, grad, between, late[0], weights, d_x, late[1], need_ffn)

    if weights.attention is not None and through_scc:
        scc, grad, d_x = Compaction(x.shape, weights.attention, PATCH), d_x, new_map(x) if need_x else None
        needs = (need_x or any(need_field), *need_scc)
        sweep = Sweep("dppb_expand_bwd", x, m, strip, scc.dim)
        gate, d_gate = part(knots, 2, 3), part(d_terms, 2, 3)
        if sweep.keeps:
            parts = sweep.blocks * PATCH * RUNS.value // strip["TOKENS"]
            d_mixed = new_sums(x, parts, scc.tokens, scc.dim) if any(needs[:7]) else None
            d_expand = new_weight_grads(scc.weights[6:], sweep.parts, needs[7:])
            sweep.run(dppb_expand_bwd_kernel, True, grad, gate, saved[1], *scc.weights[6:], d_gate, d_mixed, *d_expand)
        else:
            update, d_update = scc.expand(saved[1]), new_map(m, *x.shape)
            sweep.run(dppb_expand_bwd_kernel, False, grad, gate, update, None, None, d_gate, d_update, None, None)
            d_mixed, d_expand = scc.expand_backward(d_update, saved[1], needs)
            del update, d_update
        d_tokens, d_mdta = scc.mix_backward(d_mixed, saved, needs)

        d_compress: Grads = None, None
        if d_tokens is not None:
            sweep = Sweep("dppb_compress_bwd", x, m, strip, scc.dim)
            before, after = (grad, x, part(knots, 0, 2)), (d_x, part(d_terms, 0, 2))
            if sweep.keeps:
                d_compress = new_weight_grads(scc.weights[:2], sweep.parts, needs[1:3])
                sweep.run(dppb_compress_bwd_kernel, True, *before, d_tokens, scc.weights[0], *after, None, *d_compress)
            else:
                modulated = new_map(m, *x.shape) if any(needs[1:3]) else None
                sweep.run(
                    dppb_compress_bwd_kernel,
                    False,
                    *before,
                    scc.input_grad(d_tokens),
                    None,
                    *after,
                    modulated,
                    None,
                    None,
                )
                d_compress = scc.compress_grads(modulated, d_tokens, needs[1:3])
        d_scc = (*d_compress, *d_mdta, *d_expand)
    d_field = (None,) * 3 if d_terms is None else terms_backward(d_terms, m, weights.smooth[0], strip, need_field)
    return d_x, *d_field, *d_ffn, *d_scc
