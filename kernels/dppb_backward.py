"""A DPPB's backward pass, from its input, its modulation tokens and SCC's tokens alone.

Both steps of the block are `x + gate * F(modulate(x))`, so one kernel goes back through either, given the value of F
and the gradient of F's input. For a narrow FFN it computes those two itself. The field's gradient is summed at the
knots and is never stored.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..reference.functional import PATCH, DPPBWeights
from .activations import rms_normalise, rms_normalise_grad
from .dppb import EPS, add_attention, modulate, tile_settings
from .ffn import ffn, ffn_settings, ffn_weight_grads
from .field import band_programs, field, open_row, open_strip, program_band, tabulate
from .field_backward import add_field_grad, knots_backward, new_knot_grads, store_field_grad
from .launch import Grads, channels_last, dense, kernel, launch, new_map
from .scc import Compaction
from .tiles import load_tile, store_tile


@triton.jit
def step_input(
    x: tl.tensor,
    update: tl.tensor,
    pixel: tl.tensor,
    real: tl.tensor,
    row: tl.tuple,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`x`, after the attention step if SCC's result `update` is given."""
    channel = tl.arange(0, BLOCK_C)
    values = load_tile(x, pixel, real, channel, CHANNELS).to(tl.float32)
    if update is not None:
        values = add_attention(values, load_tile(update, pixel, real, channel, CHANNELS), row, CHANNELS, PRECISION)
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
    strips, channel = tl.cdiv(width, TOKENS), tl.arange(0, BLOCK_C)
    strip = open_strip(tl.program_id(0) % strips, height, width, knots.dtype.element_ty, TOKENS, TERMS, PATCH)
    line = tl.program_id(0) // strips
    pixel, real, row = open_row(knots, strip, line // (height * PATCH), line % (height * PATCH), PATCH)
    values = step_input(x, update, pixel, real, row, CHANNELS, BLOCK_C, PRECISION)
    u = modulate(values, row, CHUNKS - 3, CHANNELS, CHUNKS, PRECISION)
    gate = field(row, CHUNKS - 1, channel, None, CHANNELS, CHUNKS, PRECISION)
    d_value = (load_tile(grad, pixel, real, channel, CHANNELS).to(tl.float32) * gate).to(knots.dtype.element_ty)
    value, d_u = ffn(u, d_value, (fc1_weight, fc1_bias, fc2_weight, fc2_bias), CHANNELS, HIDDEN, BLOCK_H, PRECISION)
    store_tile(value, result, pixel, real, channel, CHANNELS)
    store_tile(d_u, d_modulated, pixel, real, channel, CHANNELS)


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
    result: tl.tensor,  # else F's value
    d_modulated: tl.tensor,  # and the gradient of its input
    d_x: tl.tensor,  # this and the rest are outputs, or None
    d_knots: tl.tensor,
    modulated: tl.tensor,  # F's input, and
    d_result: tl.tensor,  # the gradient of its value, for the gradients of its weights
    d_update: tl.tensor,
    height: int,
    width: int,
    SCALE: tl.constexpr,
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
    PITCH: tl.constexpr = CHUNKS * CHANNELS
    image, index, first, last = program_band(height, width, TOKENS, PATCH)
    strip = open_strip(index, height, width, knots.dtype.element_ty, TOKENS, TERMS, PATCH)
    channel, zeros = tl.arange(0, BLOCK_C), tl.zeros((TERMS, BLOCK_C), tl.float32)
    sums = ((zeros, zeros), (zeros, zeros), (zeros, zeros))
    for y in range(first, last + 1):
        pixel, real, row = open_row(knots, strip, image, y, PATCH)
        values = step_input(x, update, pixel, real, row, CHANNELS, BLOCK_C, PRECISION)
        u = modulate(values, row, SCALE, CHANNELS, CHUNKS, PRECISION)
        d_out = load_tile(grad, pixel, real, channel, CHANNELS).to(tl.float32)
        d_value = (d_out * field(row, SCALE + 2, channel, None, CHANNELS, CHUNKS, PRECISION)).to(knots.dtype.element_ty)
        if modulated is not None:
            store_tile(u, modulated, pixel, real, channel, CHANNELS)
        if d_result is not None:
            store_tile(d_value, d_result, pixel, real, channel, CHANNELS)
        if fc1_weight is not None:
            weights = (fc1_weight, fc1_bias, fc2_weight, fc2_bias)
            value, d_u = ffn(u, d_value, weights, CHANNELS, HIDDEN, BLOCK_H, PRECISION)
        else:
            value = load_tile(result, pixel, real, channel, CHANNELS).to(tl.float32)
            d_u = load_tile(d_modulated, pixel, real, channel, CHANNELS).to(tl.float32)

        normed, inverse_rms = rms_normalise(values, EPS, CHANNELS)
        if d_knots is not None:
            d_fields, updated = (d_u * normed, d_u, d_out * value), ()
            for k in tl.static_range(3):
                chunk = d_knots + (SCALE + k) * CHANNELS
                total = add_field_grad(sums[k], d_fields[k], strip, y, chunk, channel, CHANNELS, PITCH, PATCH, PRECISION)
                updated = updated + (total,)  # noqa: RUF005
            sums = updated
        d_normed = d_u * field(row, SCALE, channel, None, CHANNELS, CHUNKS, PRECISION)
        d_values = d_out + rms_normalise_grad(d_normed, normed, inverse_rms, CHANNELS)
        if d_x is not None:
            store_tile(d_values, d_x, pixel, real, channel, CHANNELS)
        if d_update is not None:
            d_gated = d_values * field(row, 2, channel, None, CHANNELS, CHUNKS, PRECISION)
            store_tile(d_gated, d_update, pixel, real, channel, CHANNELS)
    if d_knots is not None:
        for k in tl.static_range(3):
            store_field_grad(sums[k], d_knots + (SCALE + k) * CHANNELS, channel, CHANNELS, PITCH)


def dppb_backward(
    grad: Tensor, x: Tensor, m: Tensor, weights: DPPBWeights, saved: Sequence[Tensor], needs: Sequence[bool]
) -> Grads:
    """The gradients of `x`, of `m` and of each weight."""
    need_x, need_field, need_ffn, need_scc = needs[0], needs[1:4], needs[4:8], needs[8:]
    grad, x, layers = channels_last(grad), channels_last(x), dense(*weights.ffn)
    knots = tabulate(m, weights.smooth_weight, weights.smooth_bias, PATCH)
    batch, _, height, width = m.shape
    chunks = m.shape[1] // x.shape[1]
    common = {"CHUNKS": chunks, "num_stages": 2, **ffn_settings(weights.fc1_weight)}
    settings = tile_settings(x, m, 4096)
    strip = {name: settings[name] for name in ("PATCH", "TOKENS", "TERMS")}
    d_knots = new_knot_grads(m, strip) if any(need_field) else None

    def new(needed: bool, like: Tensor = m) -> Tensor | None:
        return new_map(like, *x.shape) if needed else None

    def step(scale: int, grad: Tensor, *tensors: Tensor | None) -> None:
        grid = (band_programs(m, strip),)
        launch(dppb_step_bwd_kernel, grid, grad, x, knots, *tensors, height, width, SCALE=scale, **settings, **common)

    scc = None if weights.attention is None else Compaction(x.shape, weights.attention, PATCH)
    update = None if scc is None else scc.expand(saved[1])
    branch: Sequence[Tensor | None] = (*layers, None, None)
    if settings["BLOCK_C"] > 32:
        branch = (None, None, None, None, new(True), new(True))
        wide = tile_settings(x, m, 16384 // m.element_size())
        launch(
            dppb_ffn_bwd_kernel, (batch * height * PATCH * -(-width // wide["TOKENS"]),),
            grad, x, knots, update, *layers, *branch[4:], height, width, **wide, **common,
        )  # fmt: skip
    through_attention = scc is not None and (need_x or any(need_field) or any(need_scc[:2]))
    d_x, d_update = new(need_x or through_attention, x), new(through_attention or any(need_scc))
    modulated, d_result = new(any(need_ffn)), new(any(need_ffn))
    step(chunks - 3, grad, update, *branch, d_x, d_knots, modulated, d_result, d_update)
    d_ffn: Grads = (None,) * 4
    if modulated is not None and d_result is not None:
        d_ffn = ffn_weight_grads(modulated, d_result, layers, need_ffn)
    del branch, modulated, d_result

    d_scc: Grads = (None,) * len(need_scc)
    if scc is not None and d_update is not None:
        d_tokens, d_rest = scc.tokens_backward(d_update, saved, (through_attention, *need_scc))
        modulated = new(any(need_scc[:2]))
        if d_tokens is not None and d_x is not None:
            grad, d_x = d_x, new(need_x, x)
            branch = (None, None, None, None, update, scc.input_grad(d_tokens))
            step(0, grad, None, *branch, d_x, d_knots, modulated, None, None)
        d_scc = (*scc.compress_grads(modulated, d_tokens, need_scc[:2]), *d_rest)
    d_field: Grads = (None,) * 3
    if d_knots is not None:
        d_field = knots_backward(d_knots, m, weights.smooth_weight, weights.smooth_bias, strip, need_field)
    return d_x, *d_field, *d_ffn, *d_scc
