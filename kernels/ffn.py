"""The DPPB's per-pixel FFN, `fc2(GELU(fc1(u)))`, one block of hidden channels at a time. They are never stored.

`weights` is (fc1_weight `[HIDDEN, CHANNELS]`, fc1_bias, fc2_weight `[CHANNELS, HIDDEN]`, fc2_bias, HIDDEN). That
last is a run-time copy of the constexpr: a loop with a known end gets unrolled, and then spills.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..reference.functional import DPPBWeights
from .common.activations import activate, activate_with_slope
from .common.launch import Grads, block, cdiv, dense, kernel, launch, new_sums, precision, settings, splits
from .common.packed import add, multiply, narrow, working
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
def hidden_and_grad(
    u: tl.tensor,
    d_out: tl.tensor,
    block: tl.tuple,
    HIDDEN: tl.constexpr,
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """One block of hidden channels after GELU, and their gradient before it."""
    fc1, fc2, biases, hidden = block
    bias = working(load_vector(biases, hidden, HIDDEN), fc1.dtype, PACKED)
    active, slope = activate_with_slope(add(narrow(dot(u, fc1, None, PRECISION), bias), bias), fc1.dtype)
    return active.to(u.dtype), multiply(narrow(dot(d_out, tl.trans(fc2), None, PRECISION), slope), slope).to(u.dtype)


@triton.jit
def no_weight_grads(BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr) -> tl.tuple:
    """Sums for one block's share of the four weights. A bias's is a product with ones, so it has a dot's 16 columns."""
    matrix = tl.zeros((BLOCK_H, BLOCK_C), tl.float32)
    return matrix, tl.zeros((BLOCK_H, 16), tl.float32), matrix, tl.zeros((BLOCK_C, 16), tl.float32)


@triton.jit
def add_weight_grads(
    sums: tl.tuple, u: tl.tensor, d_out: tl.tensor, active: tl.tensor, d_hidden: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    """`active` and `d_hidden` are `[hidden, pixels]`."""
    ones = tl.full((u.shape[0], 16), 1.0, u.dtype)
    first = dot(d_hidden, u, sums[0], PRECISION), dot(d_hidden, ones, sums[1], PRECISION)
    return first + (dot(active, d_out, sums[2], PRECISION), dot(tl.trans(d_out), ones, sums[3], PRECISION))  # noqa: RUF005


@triton.jit
def store_weight_grads(
    sums: tl.tuple, partials: tl.tuple, part: tl.tensor, first: tl.tensor, CHANNELS: tl.constexpr, HIDDEN: tl.constexpr
) -> None:
    """Each of `partials` is `[parts, ...]`, or None. The block starts at hidden channel `first`."""
    hidden, channel, column = first + tl.arange(0, sums[0].shape[0]), tl.arange(0, sums[0].shape[1]), tl.arange(0, 16)
    if partials[0] is not None:
        store_tile(sums[0], partials[0], part * HIDDEN + hidden, hidden < HIDDEN, channel, CHANNELS)
    if partials[1] is not None:
        store_tile(sums[1], partials[1], part * HIDDEN + hidden, hidden < HIDDEN, column, 1)
    if partials[2] is not None:
        store_tile(tl.trans(sums[2]), partials[2], part * CHANNELS + channel, channel < CHANNELS, hidden, HIDDEN)
    if partials[3] is not None:
        if first == 0:
            store_tile(sums[3], partials[3], part * CHANNELS + channel, channel < CHANNELS, column, 1)


@kernel
def ffn_weight_bwd_kernel(
    u: tl.tensor,  # [count, CHANNELS]
    grad: tl.tensor,  # [count, CHANNELS]
    fc1_weight: tl.tensor,
    fc1_bias: tl.tensor,
    fc2_weight: tl.tensor,
    partials: tl.tuple,
    count: int,
    CHANNELS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program keeps one block of hidden channels, and recomputes it for its share of the pixels.

    The hidden tile is transposed, `[hidden, pixels]`, so that it feeds the sums straight from registers.
    """
    hidden, channel, split = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_C), tl.program_id(1)
    fc1, bias, fc2 = hidden_block((fc1_weight, fc1_bias, fc2_weight), hidden, channel, CHANNELS, HIDDEN)
    bias, sums = working(tl.trans(bias), fc1.dtype, PACKED), no_weight_grads(BLOCK_C, BLOCK_H)
    for tile in tl.range(split, tl.cdiv(count, BLOCK_P), tl.num_programs(1), disable_licm=BLOCK_C > 64):
        first, pixel = tl.cast(tile, tl.int64) * BLOCK_P, tl.arange(0, BLOCK_P)
        at = (first, pixel, pixel < count - tile * BLOCK_P)
        values, d_out = load_pixels(u, at, channel, CHANNELS), load_pixels(grad, at, channel, CHANNELS)
        before = add(narrow(dot(fc1, tl.trans(values), None, PRECISION), bias), bias)
        active, slope = activate_with_slope(before, fc1.dtype)
        d_hidden = multiply(narrow(dot(tl.trans(fc2), tl.trans(d_out), None, PRECISION), slope), slope)
        sums = add_weight_grads(sums, values, d_out, active, d_hidden, PRECISION)
    store_weight_grads(sums, partials, split, tl.program_id(0) * BLOCK_H, CHANNELS, HIDDEN)


def ffn_arguments(weights: DPPBWeights) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    fc1_weight, fc1_bias, fc2_weight, fc2_bias = dense(*weights.ffn)
    return fc1_weight, fc1_bias, fc2_weight, fc2_bias, fc1_weight.shape[0]


def new_weight_grads(weights: Sequence[Tensor], parts: int, needs: Sequence[bool]) -> Grads:
    return tuple([new_sums(w, parts, w.numel()) if need else None for w, need in zip(weights, needs, strict=True)])


def ffn_weight_grads(u: Tensor, grad: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]) -> Grads:
    """The gradients of the four weights, from the FFN's input and the gradient of its output."""
    (hidden, channels), config = weights[0].shape[:2], settings("ffn_weight_bwd", u, u.shape[1])
    count, blocks = u.numel() // channels, cdiv(hidden, config["BLOCK_H"])
    programs = splits(cdiv(count, 8 * config["BLOCK_P"]), blocks, config)
    partials = new_weight_grads(weights, programs, needs)
    launch(
        ffn_weight_bwd_kernel, (blocks, programs), u, grad, *weights[:3], partials, count,
        CHANNELS=channels, HIDDEN=hidden, BLOCK_C=block(channels), PRECISION=precision(u), **config,
    )  # fmt: skip
    return partials
