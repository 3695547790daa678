"""The DPPB's per-pixel FFN, `fc2(GELU(fc1(u)))`, one block of hidden channels at a time. They are never stored.

`weights` is (fc1_weight `[HIDDEN, CHANNELS]`, fc1_bias, fc2_weight `[CHANNELS, HIDDEN]`, fc2_bias, HIDDEN). That
last is a run-time copy of the constexpr: a loop with a known end gets unrolled, and then spills.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..reference.functional import DPPBWeights
from .common.activations import activate, gelu
from .common.launch import Grads, block, cdiv, dense, kernel, launch, new_sums, precision, settings, splits
from .common.packed import add, narrow, working
from .common.tiles import dot, load_pixels, load_tile, load_vector, store_tile


@triton.jit
def hidden_block(
    weights: tl.tuple, hidden: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, HIDDEN: tl.constexpr
) -> tl.tuple:
    fc1 = load_tile(weights[0], hidden, hidden < HIDDEN, channel, CHANNELS)
    fc2 = load_tile(weights[2], channel, channel < CHANNELS, hidden, HIDDEN)
    return fc1, load_vector(weights[1], hidden, HIDDEN), fc2


@triton.jit
def load_block(
    weights: tl.tuple,
    first: tl.tensor,
    CHANNELS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> tl.tuple:
    """What `add_block` takes. The bias is left for it to load, as it would wait in too many registers."""
    hidden = first + tl.arange(0, BLOCK_H)
    fc1, _, fc2 = hidden_block(weights, hidden, tl.arange(0, BLOCK_C), CHANNELS, HIDDEN)
    return tl.trans(fc1), tl.trans(fc2), weights[1], hidden


@triton.jit
def add_block(
    total: tl.tensor, u: tl.tensor, block: tl.tuple, HIDDEN: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """`total` plus what one block of hidden channels adds to the FFN of `u`."""
    fc1, fc2, biases, hidden = block
    bias = working(load_vector(biases, hidden, HIDDEN), fc1.dtype, PACKED)
    return dot(activate(add(narrow(dot(u, fc1, None, PRECISION), bias), bias), fc1.dtype), fc2, total, PRECISION)


@triton.jit
def ffn_and_grad(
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
    out, d_u = tl.zeros(u.shape, tl.float32), tl.zeros(u.shape, tl.float32)
    for first in range(0, weights[4], BLOCK_H):
        fc1, bias, fc2 = hidden_block(weights, first + tl.arange(0, BLOCK_H), channel, CHANNELS, HIDDEN)
        active, slope = gelu(dot(u, tl.trans(fc1), tl.broadcast_to(bias, (u.shape[0], BLOCK_H)), PRECISION), u.dtype)
        out = dot(active, tl.trans(fc2), out, PRECISION)
        if d_out is not None:
            d_u = dot(dot(d_out, fc2, None, PRECISION) * slope, fc1, d_u, PRECISION)
    return out + load_vector(weights[3], channel, CHANNELS), d_u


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
    """A program keeps one block of hidden channels, and recomputes it for its share of the pixels.

    The hidden tile is transposed, `[hidden, pixels]`, so that it feeds the sums straight from registers.
    """
    hidden, channel, split = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_C), tl.program_id(1)
    fc1, bias, fc2 = hidden_block((fc1_weight, fc1_bias, fc2_weight), hidden, channel, CHANNELS, HIDDEN)
    d_fc1 = tl.zeros((BLOCK_H, BLOCK_C), tl.float32)
    d_fc2 = tl.zeros((BLOCK_H, BLOCK_C), tl.float32)
    d_bias = tl.zeros((BLOCK_H,), tl.float32)
    d_out_total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for tile in range(split, tl.cdiv(count, BLOCK_P), tl.num_programs(1)):
        first, pixel = tl.cast(tile, tl.int64) * BLOCK_P, tl.arange(0, BLOCK_P)
        at = (first, pixel, pixel < count - tile * BLOCK_P)
        values, d_out = load_pixels(u, at, channel, CHANNELS), load_pixels(grad, at, channel, CHANNELS)
        active, slope = gelu(dot(fc1, tl.trans(values), None, PRECISION) + tl.trans(bias), values.dtype)
        d_fc2 = dot(active, d_out, d_fc2, PRECISION)
        d_hidden = dot(tl.trans(fc2), tl.trans(d_out), None, PRECISION) * slope
        d_fc1 = dot(d_hidden, values, d_fc1, PRECISION)
        d_bias += tl.sum(d_hidden, 1)
        d_out_total += d_out.to(tl.float32)
    if d_fc1_weight is not None:
        store_tile(d_fc1, d_fc1_weight, split * HIDDEN + hidden, hidden < HIDDEN, channel, CHANNELS)
    if d_fc1_bias is not None:
        tl.store(d_fc1_bias + split * HIDDEN + hidden, d_bias, mask=hidden < HIDDEN)
    if d_fc2_weight is not None:
        store_tile(tl.trans(d_fc2), d_fc2_weight, split * CHANNELS + channel, channel < CHANNELS, hidden, HIDDEN)
    if d_fc2_bias is not None:
        mask = (channel < CHANNELS) & (tl.program_id(0) == 0)
        tl.store(d_fc2_bias + split * CHANNELS + channel, tl.sum(d_out_total, 0), mask=mask)


def ffn_arguments(weights: DPPBWeights) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    fc1_weight, fc1_bias, fc2_weight, fc2_bias = dense(*weights.ffn)
    return fc1_weight, fc1_bias, fc2_weight, fc2_bias, fc1_weight.shape[0]


def ffn_weight_grads(u: Tensor, grad: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]) -> Grads:
    """The gradients of the four weights, from the FFN's input and the gradient of its output."""
    (hidden, channels), config = weights[0].shape[:2], settings("ffn_weight_bwd", u, u.shape[1])
    count, blocks = u.numel() // channels, cdiv(hidden, config["BLOCK_H"])
    programs = splits(cdiv(count, 8 * config["BLOCK_P"]), blocks, config)
    partials = [new_sums(u, programs, w.numel()) if need else None for w, need in zip(weights, needs, strict=True)]
    launch(
        ffn_weight_bwd_kernel, (blocks, programs), u, grad, *weights[:3], *partials, count,
        CHANNELS=channels, HIDDEN=hidden, BLOCK_C=block(channels), PRECISION=precision(u), **config,
    )  # fmt: skip
    return tuple(partials)
