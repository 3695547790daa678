"""The DPPB's per-pixel FFN, `fc2(GELU(fc1(u)))`, one block of hidden channels at a time. They are never stored.

`weights` is (fc1_weight `[HIDDEN, CHANNELS]`, fc1_bias, fc2_weight `[CHANNELS, HIDDEN]`, fc2_bias).
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .activations import gelu
from .launch import Grads, block, cdiv, kernel, launch, new_sums, precision, splits
from .partial_sums import weight_grad
from .tiles import dot, load_tile, load_vector, store_tile


@triton.jit
def hidden_block(
    weights: tl.tuple, hidden: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, HIDDEN: tl.constexpr
) -> tl.tuple:
    fc1 = load_tile(weights[0], hidden, hidden < HIDDEN, channel, CHANNELS)
    fc2 = load_tile(weights[2], channel, channel < CHANNELS, hidden, HIDDEN)
    return fc1, load_vector(weights[1], hidden, HIDDEN), fc2


@triton.jit
def activate(u: tl.tensor, layers: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """One block of the hidden map, and GELU's derivative there."""
    fc1, bias, _ = layers
    return gelu(dot(u, tl.trans(fc1), tl.broadcast_to(bias, (u.shape[0], bias.shape[1])), PRECISION), fc1.dtype)


@triton.jit
def ffn(
    u: tl.tensor,
    d_out: tl.tensor,
    weights: tl.tuple,
    CHANNELS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The FFN of a tile and, unless `d_out` is None, the gradient of `u`."""
    channel = tl.arange(0, u.shape[1])
    u = u.to(weights[0].dtype.element_ty)
    out = tl.broadcast_to(load_vector(weights[3], channel, CHANNELS), u.shape)
    d_u = tl.zeros(u.shape, tl.float32)
    for first in range(0, HIDDEN, BLOCK_H):
        layers = hidden_block(weights, first + tl.arange(0, BLOCK_H), channel, CHANNELS, HIDDEN)
        active, slope = activate(u, layers, PRECISION)
        out = dot(active, tl.trans(layers[2]), out, PRECISION)
        if d_out is not None:
            d_u = dot(dot(d_out, layers[2], None, PRECISION) * slope, layers[0], d_u, PRECISION)
    return out, d_u


@kernel
def ffn_weight_bwd_kernel(
    u: tl.tensor,  # [count, CHANNELS]
    grad: tl.tensor,  # [count, CHANNELS]
    fc1_weight: tl.tensor,
    fc1_bias: tl.tensor,
    fc2_weight: tl.tensor,
    d_fc1_weight: tl.tensor,  # this and the next three are [splits, ...], or None
    d_fc1_bias: tl.tensor,
    d_fc2_weight: tl.tensor,
    d_fc2_bias: tl.tensor,
    count: int,
    CHANNELS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program keeps one block of hidden channels, and recomputes it for its share of the pixels."""
    hidden, channel, split = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_C), tl.program_id(1)
    layers = hidden_block((fc1_weight, fc1_bias, fc2_weight), hidden, channel, CHANNELS, HIDDEN)
    d_fc1 = tl.zeros((BLOCK_H, BLOCK_C), tl.float32)
    d_fc2 = tl.zeros((BLOCK_H, BLOCK_C), tl.float32)
    d_hidden_total = tl.zeros((BLOCK_P, BLOCK_H), tl.float32)
    d_out_total = tl.zeros((16, BLOCK_C), tl.float32)
    for tile in range(split, tl.cdiv(count, BLOCK_P), tl.num_programs(1)):
        pixel = tl.cast(tile, tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
        values = load_tile(u, pixel, pixel < count, channel, CHANNELS)
        d_out = load_tile(grad, pixel, pixel < count, channel, CHANNELS)
        active, slope = activate(values, layers, PRECISION)
        d_hidden = dot(d_out, layers[2], None, PRECISION) * slope
        d_fc1 = dot(tl.trans(d_hidden.to(values.dtype)), values, d_fc1, PRECISION)
        d_fc2 = dot(tl.trans(active.to(values.dtype)), d_out, d_fc2, PRECISION)
        d_hidden_total += d_hidden
        d_out_total = dot(tl.full((16, BLOCK_P), 0.0625, tl.float32), d_out, d_out_total, PRECISION)
    if d_fc1_weight is not None:
        store_tile(d_fc1, d_fc1_weight, split * HIDDEN + hidden, hidden < HIDDEN, channel, CHANNELS)
    if d_fc1_bias is not None:
        tl.store(d_fc1_bias + split * HIDDEN + hidden, tl.sum(d_hidden_total, 0), mask=hidden < HIDDEN)
    if d_fc2_weight is not None:
        store_tile(tl.trans(d_fc2), d_fc2_weight, split * CHANNELS + channel, channel < CHANNELS, hidden, HIDDEN)
    if d_fc2_bias is not None:
        mask = (channel < CHANNELS) & (tl.program_id(0) == 0)
        tl.store(d_fc2_bias + split * CHANNELS + channel, tl.sum(d_out_total, 0), mask=mask)


def ffn_settings(fc1_weight: Tensor) -> dict[str, int]:
    hidden, channels = fc1_weight.shape[:2]
    block_h = block(min(hidden, 8192 // fc1_weight.element_size() // block(channels)), 32)
    return {"HIDDEN": hidden, "BLOCK_H": block_h}


def ffn_weight_grads(u: Tensor, grad: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]) -> Grads:
    """The gradients of the four weights, from the FFN's input and the gradient of its output."""
    channels, settings = u.shape[1], ffn_settings(weights[0])
    count, blocks = u.numel() // channels, cdiv(settings["HIDDEN"], settings["BLOCK_H"])
    block_p = block(16384 // u.element_size() // block(channels), 64)
    programs = splits(cdiv(count, 8 * block_p), blocks)
    partials = [new_sums(u, programs, w.numel()) if need else None for w, need in zip(weights, needs, strict=True)]
    launch(
        ffn_weight_bwd_kernel, (blocks, programs), u, grad, *weights[:3], *partials, count,
        CHANNELS=channels, BLOCK_P=block_p, BLOCK_C=block(channels), PRECISION=precision(u), num_stages=2, **settings,
    )  # fmt: skip
    return tuple(map(weight_grad, partials, weights))
