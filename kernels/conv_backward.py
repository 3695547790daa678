"""Backward through two dense convolutions, each in one pass with a step that cuDNN would leave to another."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from .common.activations import gelu
from .common.launch import Grads, block, cdiv, dense, kernel, launch, new_sums, precision, settings, splits
from .common.tiles import dot, load_pixels, load_tile, load_vector, store_pixels


@kernel
def down_bwd_kernel(
    grad: tl.tensor,  # [B, height / 2, width / 2, OUTPUTS]
    weight: tl.tensor,  # [OUTPUTS, 4, 4, CHANNELS]
    other: tl.tensor,  # [B, height, width, CHANNELS]
    d_x: tl.tensor,
    batch: int,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,  # the power of two that holds them
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_O: tl.constexpr,
) -> None:
    """A cell is the 2 x 2 pixels from (2y - 1, 2x - 1). All four read the same 2 x 2 of `grad`, so they share a dot."""
    BLOCKS: tl.constexpr = 4 * PADDED // BLOCK_C
    STEPS: tl.constexpr = (OUTPUTS + BLOCK_O - 1) // BLOCK_O
    rows, columns = height // 2, width // 2
    cell = tl.program_id(0) // BLOCKS * BLOCK_P + tl.arange(0, BLOCK_P)
    line, x = cell // (columns + 1), cell % (columns + 1)
    image, y = (line // (rows + 1)).to(tl.int64), line % (rows + 1)
    entry = tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)  # of a cell's 4 * PADDED
    below, right, channel = entry // PADDED // 2, entry // PADDED % 2, entry % PADDED
    across, is_channel = right * CHANNELS + channel, (channel < CHANNELS)[None, :]

    total, corner = tl.zeros((BLOCK_P, BLOCK_C), tl.float32), (image * rows + y) * columns + x
    for step in range(4 * STEPS):
        up, left, output = step // STEPS // 2, step // STEPS % 2, step % STEPS * BLOCK_O + tl.arange(0, BLOCK_O)
        inside = (image < batch) & (y >= up) & (y - up < rows) & (x >= left) & (x - left < columns)
        taps = weight + (output[:, None] * 16 + up * 8 + left * 2) * CHANNELS + (below * 4 * CHANNELS + across)[None, :]
        matrix = tl.load(taps, mask=(output < OUTPUTS)[:, None] & is_channel, other=0.0)
        total = dot(load_tile(grad, corner - up * columns - left, inside, output, OUTPUTS), matrix, total, PRECISION)

    row, column = (2 * y - 1)[:, None] + below[None, :], (2 * x - 1)[:, None] + right[None, :]
    mask = (image < batch)[:, None] & is_channel & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    first = ((image * height + 2 * y - 1) * width + 2 * x - 1) * CHANNELS
    offsets = first[:, None] + (below.to(tl.int64) * width * CHANNELS + across)[None, :]
    tl.store(d_x + offsets, total + tl.load(other + offsets, mask=mask, other=0.0).to(tl.float32), mask=mask)


@kernel
def gelu_conv_bwd_kernel(
    grad: tl.tensor,  # [B, height, width, OUTPUTS]
    x: tl.tensor,  # [B, height, width, CHANNELS]
    shift: tl.tensor,
    weight: tl.tensor,  # [OUTPUTS, CHANNELS, 3, 3]
    d_x: tl.tensor,  # this and the partial sums below may be None
    d_shift: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    tiles: int,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """With few outputs, all nine taps of all of them are the inner axis of one dot. A tile is a run of one row."""
    program, channel = tl.program_id(0), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    entry, place = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_P)
    output, down, right = entry // 9, 1 - entry % 9 // 3, 1 - entry % 3
    taps = (output * 9 * CHANNELS + entry % 9)[:, None] + 9 * channel[None, :]
    is_tap = (output < OUTPUTS)[:, None] & (channel < CHANNELS)[None, :]
    matrix, offset = tl.load(weight + taps, mask=is_tap, other=0.0), load_vector(shift, channel, CHANNELS)
    reach = ((down * width + right) * OUTPUTS + output)[None, :] + OUTPUTS * place[:, None]

    shifts, biases = tl.zeros((BLOCK_P, BLOCK_C), tl.float32), tl.zeros((BLOCK_P, BLOCK_K), tl.float32)
    weights, runs = tl.zeros((BLOCK_K, BLOCK_C), tl.float32), tl.cdiv(width, BLOCK_P)
    for tile in range(program, tiles, tl.num_programs(0)):
        line, start = tile // runs, tile % runs * BLOCK_P
        pixels = tl.cast(line, tl.int64) * width + start, place, start + place < width
        row, column = line % height + down, (start + place)[:, None] + right[None, :]
        inside = ((output < OUTPUTS) & (row >= 0) & (row < height))[None, :] & (column >= 0) & (column < width)
        around = tl.load(grad + pixels[0] * OUTPUTS + reach, mask=inside & pixels[2][:, None], other=0.0)
        values = load_pixels(x, pixels, channel, CHANNELS)
        active, slope = gelu(values.to(tl.float32) + offset, values.dtype)
        d_values = dot(around, matrix, None, PRECISION) * slope
        if d_x is not None:
            store_pixels(d_values, d_x, pixels, channel, CHANNELS)
        weights = dot(tl.trans(around), active.to(values.dtype), weights, PRECISION)
        shifts += d_values
        biases += around.to(tl.float32)
    if d_shift is not None:
        tl.store(d_shift + program * CHANNELS + channel, tl.sum(shifts, 0), mask=channel < CHANNELS)
    if d_weight is not None:
        tl.store(d_weight + program * (9 * OUTPUTS * CHANNELS) + taps, weights, mask=is_tap)
    if d_bias is not None:
        is_centre = (entry % 9 == 4) & (output < OUTPUTS) & (tl.program_id(1) == 0)
        tl.store(d_bias + program * OUTPUTS + output, tl.sum(biases, 0), mask=is_centre)


def down_backward(grad: Tensor, weight: Tensor, other: Tensor) -> Tensor:
    """`other`, plus the gradient of the input of a 4 x 4 convolution of stride 2."""
    (batch, channels, height, width), d_x = other.shape, new_map(other)
    config = settings("down_bwd", other, channels) | {"PADDED": block(channels)}
    tiles = cdiv(batch * (height // 2 + 1) * (width // 2 + 1), config["BLOCK_P"])
    grid = (tiles * 4 * config["PADDED"] // config["BLOCK_C"],)
    launch(
        down_bwd_kernel, grid, *map(channels_last, (grad, weight, other)), d_x, batch, height, width,
        CHANNELS=channels, OUTPUTS=len(weight), PRECISION=precision(other), **config,
    )  # fmt: skip
    return d_x


def gelu_conv_backward(grad: Tensor, x: Tensor, shift: Tensor, weight: Tensor, needs: Sequence[bool]) -> Grads:
    (batch, channels, height, width), outputs = x.shape, len(weight)
    config = settings("gelu_conv_bwd", x, channels)
    tiles, blocks = batch * height * cdiv(width, config["BLOCK_P"]), cdiv(channels, config["BLOCK_C"])
    programs, sizes = splits(tiles, blocks, config), (channels, weight.numel(), outputs)
    sums = [new_sums(x, programs, size) if need else None for size, need in zip(sizes, needs[1:], strict=True)]
    grads = new_map(x) if needs[0] else None, *sums
    launch(
        gelu_conv_bwd_kernel, (programs, blocks), channels_last(grad), channels_last(x), *dense(shift, weight), *grads,
        tiles, height, width, CHANNELS=channels, OUTPUTS=outputs, PRECISION=precision(x), BLOCK_K=block(9 * outputs),
        **config,
    )  # fmt: skip
    return grads
