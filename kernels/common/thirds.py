"""`@triton.jit` pieces for tiles in *parts*: a tuple that holds a tile's channels, side by side.

A tile's sides are powers of two. So 48 or 96 channels are three parts, with no padding, and other widths are one.
"""

import triton
import triton.language as tl

from .tiles import dot, load_pixels


@triton.jit
def channel_parts(BLOCK_C: tl.constexpr) -> tl.tuple:
    SIZE: tl.constexpr = BLOCK_C if BLOCK_C % 3 else BLOCK_C // 3
    parts: tl.tuple = ()
    for first in tl.static_range(0, BLOCK_C, SIZE):
        parts += (tl.arange(first, first + SIZE),)
    return parts


@triton.jit
def load_parts(base: tl.tensor, pixels: tl.tuple, CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr) -> tl.tuple:
    return [load_pixels(base, pixels, channel, CHANNELS) for channel in channel_parts(BLOCK_C)]


@triton.jit
def dot_parts(a: tl.tuple, b: tl.tuple, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total`, which may be None, plus `a @ b`, whose inner axis is in parts."""
    result = dot(a[0], b[0], total, PRECISION)
    for k in tl.static_range(1, len(a)):
        result = dot(a[k], b[k], result, PRECISION)
    return result


@triton.jit
def dot_each(a: tl.tensor, b: tl.tuple, totals: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """`totals + a @ b`, whose columns are in parts."""
    results: tl.tuple = ()
    for k in tl.static_range(len(b)):
        results += (dot(a, b[k], totals[k], PRECISION),)
    return results


@triton.jit
def zero_parts(ROWS: tl.constexpr, BLOCK_C: tl.constexpr) -> tl.tuple:
    return [tl.zeros((ROWS, channel.shape[0]), tl.float32) for channel in channel_parts(BLOCK_C)]


@triton.jit
def channel_mean(parts: tl.tuple, CHANNELS: tl.constexpr) -> tl.tensor:
    total = parts[0]
    for k in tl.static_range(1, len(parts)):
        total += parts[k]
    return tl.sum(total, 1)[:, None] * (1.0 / CHANNELS)


@triton.jit
def centre(parts: tl.tuple, CHANNELS: tl.constexpr) -> tl.tuple:
    """Takes each pixel's mean out of fp32 tiles `[pixels, channels]`, zero past `CHANNELS`. It is its own adjoint."""
    SIZE: tl.constexpr = parts[0].shape[1]
    mean = channel_mean(parts, CHANNELS)
    centred: tl.tuple = ()
    for k in tl.static_range(len(parts)):
        part = parts[k] - mean
        if CHANNELS < (k + 1) * SIZE:
            part = tl.where(tl.arange(k * SIZE, (k + 1) * SIZE)[None, :] < CHANNELS, part, 0.0)
        centred += (part,)
    return centred


@triton.jit
def standardise(parts: tl.tuple, eps: tl.tensor, CHANNELS: tl.constexpr, CENTRED: tl.constexpr) -> tl.tuple:
    """LayerNorm before its weight, and the factor `[pixels, 1]` that it applied. A bias-free one is not `CENTRED`."""
    centred = centre(parts, CHANNELS)
    inverse_std = tl.rsqrt(channel_mean([x * x for x in centred], CHANNELS) + eps)
    return [x * inverse_std for x in (centred if CENTRED else parts)], inverse_std
