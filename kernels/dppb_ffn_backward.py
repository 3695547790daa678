"""The backward sweep through a DPPB's FFN step."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import new_map
from ..reference.functional import PATCH, DPPBWeights
from .common.launch import Grads, block, kernel
from .common.packed import add, multiply, multiply_add, narrow, working
from .common.tiles import dot, load_pixels, load_vector, store_pixels
from .dppb import modulate, program_rows
from .dppb_step_backward import Sweep, modulate_backward, open_batch_row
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
from .field import field, open_strip
from .field_backward import store_field_grad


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


def ffn_backward(
    sweep: Sweep, inputs: Sequence[Any], outputs: Sequence[Tensor | None], weights: DPPBWeights, needs: Sequence[bool]
) -> Grads:
    """Runs the kernel on its first three `inputs` and first two `outputs`, and returns the FFN's weight gradients."""
    layers, config = ffn_arguments(weights), sweep.config
    resident = bool(config["RESIDENT"]) and layers[4] <= 4 * config["BLOCK_C"]
    config |= {
        "CHUNKS": 3 if weights.attention is None else 6,
        "HIDDEN": layers[4],
        "BLOCK_H": block(layers[4], config["BLOCK_H"]),
    }
    config |= {"RESIDENT": resident, "TWICE": config["TWICE"] and not resident}
    partials: Any = None
    maps: Any = None, None
    if config.pop("sums") and resident and any(needs):
        partials = new_weight_grads(layers[:4], PATCH * sweep.parts, needs)
    elif any(needs):
        maps = [new_map(layers[0], *inputs[0].shape) for _ in range(2)]
    sweep.run(dppb_ffn_bwd_kernel, *inputs, *layers, *outputs, *maps, partials, loops=resident)
    return partials or (ffn_weight_grads(maps[0], maps[1], layers[:4], needs) if any(needs) else (None,) * 4)
