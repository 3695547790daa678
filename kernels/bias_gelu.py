"""`GELU(x + bias)`. cuDNN leaves a convolution's bias to a pass of its own, which this one absorbs."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from .common.activations import gelu
from .common.launch import Grads, cdiv, kernel, launch, new_sums, settings, splits
from .common.tiles import load_tile, load_vector, store_tile


@kernel
def bias_gelu_fwd_kernel(
    x: tl.tensor,  # [count, CHANNELS]
    bias: tl.tensor,
    out: tl.tensor,
    count: int,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    values = load_tile(x, pixel, pixel < count, channel, CHANNELS)
    active = gelu(values.to(tl.float32) + load_vector(bias, channel, CHANNELS), values.dtype)[0]
    store_tile(active, out, pixel, pixel < count, channel, CHANNELS)


@kernel
def bias_gelu_bwd_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    d_x: tl.tensor,  # or None
    d_bias: tl.tensor,  # [programs, CHANNELS], or None
    count: int,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    shift, total = load_vector(bias, channel, CHANNELS), tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, BLOCK_P), tl.num_programs(0)):
        pixel = tl.cast(tile, tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
        values = load_tile(x, pixel, pixel < count, channel, CHANNELS)
        d_values = load_tile(grad, pixel, pixel < count, channel, CHANNELS).to(tl.float32)
        d_values *= gelu(values.to(tl.float32) + shift, values.dtype)[1]
        total += d_values
        if d_x is not None:
            store_tile(d_values, d_x, pixel, pixel < count, channel, CHANNELS)
    if d_bias is not None:
        tl.store(d_bias + tl.program_id(0) * CHANNELS + channel, tl.sum(total, 0), mask=channel < CHANNELS)


def tiling(x: Tensor) -> tuple[int, tuple[int, int], dict[str, int]]:
    """The pixels, the grid of tiles, and the constexprs."""
    channels, count = x.shape[1], x.numel() // x.shape[1]
    config = settings("bias_gelu", x, channels) | {"CHANNELS": channels}
    return count, (cdiv(count, config["BLOCK_P"]), cdiv(channels, config["BLOCK_C"])), config


def bias_gelu_forward(x: Tensor, bias: Tensor) -> Tensor:
    (count, grid, config), out = tiling(x), new_map(x)
    launch(bias_gelu_fwd_kernel, grid, channels_last(x), bias.contiguous(), out, count, **config)
    return out


def bias_gelu_backward(grad: Tensor, x: Tensor, bias: Tensor, needs: Sequence[bool]) -> Grads:
    count, (tiles, blocks), config = tiling(x)
    programs = splits(tiles, blocks, config)
    d_x, d_bias = new_map(x) if needs[0] else None, new_sums(x, programs, x.shape[1]) if needs[1] else None
    launch(
        bias_gelu_bwd_kernel, (programs, blocks), channels_last(grad), channels_last(x), bias.contiguous(),
        d_x, d_bias, count, **config,
    )  # fmt: skip
    return d_x, d_bias
