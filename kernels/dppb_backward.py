"""A DPPB's backward pass, from its input, its modulation tokens and SCC's tokens alone.

Both steps of the block are `x + gate * F(modulate(x))`, so one kernel goes back through either, given the value of F
and the gradient of F's input. For a narrow FFN it computes those two itself. The field's gradient is summed at the
knots and is never stored.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from ..reference.functional import PATCH, DPPBWeights
from .common.activations import rms_normalise, rms_normalise_grad
from .common.launch import Grads, cdiv, kernel, launch
from .common.tiles import load_pixels, side_by_side, store_pixels, widen
from .dppb import EPS, add_gated, modulate, row_settings
from .ffn import ffn_and_grad, ffn_arguments, ffn_weight_grads
from .field import band_programs, field, open_row, open_strip, program_band, tabulate
from .field_backward import add_field_grad, knot_slot, knots_backward, new_knot_grads, store_sums
from .scc import Compaction

NO_FFN = (None, None, None, None, 0)


@triton.jit
def step_input(
    x: tl.tensor,
    update: tl.tensor,
    at: tl.tuple,
    row: tl.tuple,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`x`, after the attention step if SCC's result `update` is given."""
    channel = tl.arange(0, BLOCK_C)
    values = widen(load_pixels(x, at, channel, CHANNELS))
    if update is not None:
        values = add_gated(values, widen(load_pixels(update, at, channel, CHANNELS)), row, 0, CHANNELS, 6, PRECISION)
    return values


@kernel
def dppb_ffn_bwd_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    knots: tl.tensor,
    update: tl.tensor,
    fc1_weight: tl.tensor,
    fc1_bias: tl.tensor,
    fc2_weight: tl.tensor,
    fc2_bias: tl.tensor,
    hidden: int,
    result: tl.tensor,  # out: the FFN's value
    d_modulated: tl.tensor,  # out: the gradient of its input
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    HIDDEN: tl.constexpr,
    PATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The FFN's share of `dppb_step_bwd_kernel`, for widths at which the two together would spill."""
    SCALE: tl.constexpr = 0 if update is None else 1
    strips, channel = tl.cdiv(width, TOKENS), tl.arange(0, BLOCK_C)
    strip = open_strip(tl.program_id(0) % strips, height, width, knots.dtype.element_ty, TOKENS, TERMS, PATCH)
    line = tl.program_id(0) // strips
    at, row = open_row(knots, strip, line // (height * PATCH), line % (height * PATCH), PATCH)
    values = step_input(x, update, at, row, CHANNELS, BLOCK_C, PRECISION)
    u = modulate(values, row, SCALE, CHANNELS, CHUNKS, PRECISION)
    weights = (fc1_weight, fc1_bias, fc2_weight, fc2_bias, hidden)
    gate = field(row, SCALE + 2, channel, CHANNELS, CHUNKS, PRECISION)
    d_value = (widen(load_pixels(grad, at, channel, CHANNELS)) * gate).to(knots.dtype.element_ty)
    value, d_u = ffn_and_grad(u, d_value, weights, CHANNELS, HIDDEN, BLOCK_H, PRECISION)
    store_pixels(d_u, d_modulated, at, channel, CHANNELS)
    if BLOCK_C > 64:  # one sum at a time: the compiler drops the first call's
        value = ffn_and_grad(u, None, weights, CHANNELS, HIDDEN, BLOCK_H, PRECISION)[0]
    store_pixels(value, result, at, channel, CHANNELS)


@kernel
def dppb_step_bwd_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    knots: tl.tensor,
    update: tl.tensor,  # SCC's result, for an FFN step that follows an attention step; else None
    fc1_weight: tl.tensor,  # with the next three, None unless this kernel is to run the FFN
    fc1_bias: tl.tensor,
    fc2_weight: tl.tensor,
    fc2_bias: tl.tensor,
    hidden: int,
    result: tl.tensor,  # else F's value
    d_modulated: tl.tensor,  # and the gradient of its input
    d_x: tl.tensor,  # this and the rest are outputs, or None
    d_knots: tl.tensor,
    modulated: tl.tensor,  # F's input, and
    d_result: tl.tensor,  # the gradient of its value, for the gradients of its weights
    d_update: tl.tensor,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    HIDDEN: tl.constexpr,
    PATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    SCALE: tl.constexpr = 0 if update is None else 1
    image, index, first, last = program_band(height, width, TOKENS, PATCH)
    strip = open_strip(index, height, width, knots.dtype.element_ty, TOKENS, TERMS, PATCH)
    channel = tl.arange(0, BLOCK_C)
    # Narrow chunks are summed side by side, so that the product is large enough for every warp to have its own part.
    PARTS: tl.constexpr = 1 if BLOCK_C <= 32 else 3
    column = tl.arange(0, 4 * BLOCK_C if PARTS == 1 else BLOCK_C)
    used = (column < 3 * BLOCK_C) & (column % BLOCK_C < CHANNELS)
    zeros = tl.zeros((TERMS, column.shape[0]), tl.float32)
    sums: tl.tuple = ()
    slots: tl.tuple = ()
    for k in tl.static_range(0 if d_knots is None else PARTS):
        sums += ((zeros, zeros),)
        slots += (
            knot_slot(d_knots, (k + column // BLOCK_C) * CHANNELS + column % BLOCK_C, used, TERMS, CHUNKS * CHANNELS),
        )
    for y in range(first, last + 1):
        at, row = open_row(knots, strip, image, y, PATCH)
        values = step_input(x, update, at, row, CHANNELS, BLOCK_C, PRECISION)
        u = modulate(values, row, SCALE, CHANNELS, CHUNKS, PRECISION).to(knots.dtype.element_ty)
        d_out = widen(load_pixels(grad, at, channel, CHANNELS))
        d_value = (d_out * field(row, SCALE + 2, channel, CHANNELS, CHUNKS, PRECISION)).to(knots.dtype.element_ty)
        if modulated is not None:
            store_pixels(u, modulated, at, channel, CHANNELS)
        if d_result is not None:
            store_pixels(d_value, d_result, at, channel, CHANNELS)
        if fc1_weight is not None:
            weights = (fc1_weight, fc1_bias, fc2_weight, fc2_bias, hidden)
            value, d_u = ffn_and_grad(u, d_value, weights, CHANNELS, HIDDEN, BLOCK_H, PRECISION)
        else:
            value = widen(load_pixels(result, at, channel, CHANNELS))
            d_u = widen(load_pixels(d_modulated, at, channel, CHANNELS))

        normed, inverse_rms = rms_normalise(values, EPS, CHANNELS)
        if d_knots is not None:
            d_fields: tl.tuple = ((d_u * normed).to(u.dtype), d_u.to(u.dtype), (d_out * value).to(u.dtype))
            if PARTS == 1:
                d_fields = (
                    side_by_side(side_by_side(d_fields[0], d_fields[1]), side_by_side(d_fields[2], d_fields[2])),
                )
            for k in tl.static_range(PARTS):
                sums = sums[1:] + (add_field_grad(sums[0], d_fields[k], strip, y, slots[k], PATCH, PRECISION),)  # noqa: RUF005
        d_normed = d_u * field(row, SCALE, channel, CHANNELS, CHUNKS, PRECISION)
        d_values = d_out + rms_normalise_grad(d_normed, normed, inverse_rms, CHANNELS)
        if d_x is not None:
            store_pixels(d_values, d_x, at, channel, CHANNELS)
        if d_update is not None:
            d_gated = d_values * field(row, 0, channel, CHANNELS, CHUNKS, PRECISION)
            store_pixels(d_gated, d_update, at, channel, CHANNELS)
    for k in tl.static_range(len(slots)):
        store_sums(sums[k], slots[k])


def dppb_backward(
    grad: Tensor, x: Tensor, m: Tensor, weights: DPPBWeights, saved: Sequence[Tensor], needs: Sequence[bool]
) -> Grads:
    """The gradients of `x`, of `m` and of each weight."""
    need_x, need_field, need_ffn, need_scc = needs[0], needs[1:4], needs[4:8], needs[8:]
    grad, x, layers = channels_last(grad), channels_last(x), ffn_arguments(weights)
    knots = tabulate(m, *weights.smooth, PATCH)
    batch, _, height, width = m.shape
    chunks = m.shape[1] // x.shape[1]
    common, narrow = {"CHUNKS": chunks, "HIDDEN": layers[4]}, x.shape[1] <= 32
    sweep, settings = (row_settings(name, x, m) for name in ("dppb_ffn_bwd", "dppb_step_bwd"))
    if x.dtype != m.dtype:  # under autocast, fp32 maps leave no room to load ahead
        sweep["num_stages"] = settings["num_stages"] = 1
    strip = {name: settings[name] for name in ("PATCH", "TOKENS", "TERMS")}
    d_knots = new_knot_grads(m, strip) if any(need_field) else None

    def new(needed: bool, like: Tensor = m) -> Tensor | None:
        return new_map(like, *x.shape) if needed else None

    def chunks_of(table: Tensor | None, first: int, end: int) -> Tensor | None:
        return None if table is None else table[..., first * x.shape[1] : end * x.shape[1]]

    def step(grad: Tensor, *tensors: Any) -> None:
        launch(dppb_step_bwd_kernel, (band_programs(m, strip),), grad, x, *tensors, height, width, **settings, **common)

    late = chunks_of(knots, max(0, chunks - 4), chunks)
    scc = None if weights.attention is None else Compaction(x.shape, weights.attention, PATCH)
    update = None if scc is None else scc.expand(saved[1])
    branch: Sequence[Any] = (*layers, None, None)
    if not narrow:
        branch = (*NO_FFN, new(True), new(True))
        launch(
            dppb_ffn_bwd_kernel, (batch * height * PATCH * cdiv(width, sweep["TOKENS"]),),
            grad, x, late, update, *layers, *branch[5:], height, width, **sweep, **common,
        )  # fmt: skip
    through_attention = scc is not None and (need_x or any(need_field) or any(need_scc[:2]))
    d_x, d_update = new(need_x or through_attention, x), new(through_attention or any(need_scc))
    modulated, d_result = new(any(need_ffn)), new(any(need_ffn))
    step(grad, late, update, *branch, d_x, chunks_of(d_knots, chunks - 3, chunks), modulated, d_result, d_update)
    d_ffn: Grads = (None,) * 4
    if modulated is not None and d_result is not None:
        d_ffn = ffn_weight_grads(modulated, d_result, layers[:4], need_ffn)
    del branch, modulated, d_result

    d_scc: Grads = (None,) * len(need_scc)
    if scc is not None and d_update is not None:
        d_tokens, d_rest = scc.tokens_backward(d_update, saved, (through_attention, *need_scc))
        modulated = new(any(need_scc[:2]))
        if d_tokens is not None and d_x is not None:
            grad, d_x = d_x, new(need_x, x)
            branch = (*NO_FFN, update, scc.input_grad(d_tokens))
            step(grad, chunks_of(knots, 0, 3), None, *branch, d_x, chunks_of(d_knots, 0, 3), modulated, None, None)
        d_scc = (*scc.compress_grads(modulated, d_tokens, need_scc[:2]), *d_rest)
    d_field: Grads = (None,) * 3
    if d_knots is not None:
        d_field = knots_backward(d_knots, m, *weights.smooth, strip, need_field)
    return d_x, *d_field, *d_ffn, *d_scc
