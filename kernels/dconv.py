"""Restormer's "Dconv", a 1 x 1 convolution and then a depthwise 3 x 3, as one dense 3 x 3 on the tensor cores.

The folded weight is `[9, outputs, inputs]`. Its outputs come in groups (q, k and v of each head), and each group is
padded with zeros to a whole tile. The map between the two convolutions never exists.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .launch import Grads, block, cdiv, kernel, launch, new_map, new_sums, precision, splits
from .partial_sums import add_partials
from .tiles import dot, load_tile, store_tile


@triton.jit
def program_pixels(height: tl.tensor, width: tl.tensor, PARTS: tl.constexpr, BLOCK_P: tl.constexpr) -> tl.tuple:
    """This program's image, its pixels there, and which of the `PARTS` programs on those pixels it is."""
    tiles = tl.cdiv(height * width, BLOCK_P)
    tile = tl.program_id(0) // PARTS
    return (tile // tiles).to(tl.int64), tile % tiles * BLOCK_P + tl.arange(0, BLOCK_P), tl.program_id(0) % PARTS


@triton.jit
def pixel_coordinates(pixel: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Row and column. A pixel past the image's end gets a row that has no neighbour inside."""
    return tl.where(pixel < height * width, pixel // width, -2), pixel % width


@triton.jit
def inside(row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (row >= 0) & (row < height) & (column >= 0) & (column < width)


@triton.jit
def convolve(
    x: tl.tensor,  # one image, [height, width, INPUTS]
    folded: tl.tensor,
    pixel: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    output: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    PAIR: tl.constexpr = 0,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tuple:
    """`[pixel, output]` of the convolution, and with `PAIR` also `[pixel, output + PAIR]` from the same loads.

    `TRANSPOSED` runs the adjoint, with `folded` read as `[9, INPUTS, OUTPUTS]`.
    """
    BLOCKS: tl.constexpr = (INPUTS + BLOCK_K - 1) // BLOCK_K
    SIGN: tl.constexpr = -1 if TRANSPOSED else 1
    row, column = pixel_coordinates(pixel, height, width)
    first = tl.zeros((pixel.shape[0], output.shape[0]), tl.float32)
    second = tl.zeros((pixel.shape[0], output.shape[0]), tl.float32)
    for step in range(9 * BLOCKS):
        tap = step // BLOCKS
        channel = step % BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)
        down, right = SIGN * (tap // 3 - 1), SIGN * (tap % 3 - 1)
        mask = inside(row + down, column + right, height, width)
        values = load_tile(x + tl.cast(down * width + right, tl.int64) * INPUTS, pixel, mask, channel, INPUTS)
        weights = folded + tap * (INPUTS * OUTPUTS)
        if TRANSPOSED:
            first = dot(values, load_tile(weights, channel, channel < INPUTS, output, OUTPUTS), first, PRECISION)
        else:
            first = dot(values, tl.trans(load_tile(weights, output, output >= 0, channel, INPUTS)), first, PRECISION)
        if PAIR:
            paired = load_tile(weights, output + PAIR, output >= 0, channel, INPUTS)
            second = dot(values, tl.trans(paired), second, PRECISION)
    return first, second


@triton.jit
def unpadded(output: tl.tensor, GROUP: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """For outputs of the folded weight: which they are in the stored weights, and whether they are there at all."""
    return output // PADDED * GROUP + output % PADDED, output % PADDED < GROUP


@kernel
def dconv_fold_kernel(
    pointwise: tl.tensor,  # [groups * GROUP, INPUTS]
    depthwise: tl.tensor,  # [groups * GROUP, 9]
    folded: tl.tensor,  # [9, OUTPUTS, INPUTS]
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_I: tl.constexpr,
) -> None:
    output, channel, tap = tl.program_id(0) * BLOCK_O + tl.arange(0, BLOCK_O), tl.arange(0, BLOCK_I), tl.program_id(1)
    stored, real = unpadded(output, GROUP, PADDED)
    factor = tl.load(depthwise + stored * 9 + tap, mask=real, other=0.0).to(tl.float32)
    product = load_tile(pointwise, stored, real, channel, INPUTS).to(tl.float32) * factor[:, None]
    store_tile(folded, tap * OUTPUTS + output, output >= 0, channel, INPUTS, product)


@kernel
def dconv_fold_bwd_kernel(
    d_folded: tl.tensor,  # [9, OUTPUTS, INPUTS]
    pointwise: tl.tensor,
    depthwise: tl.tensor,
    d_pointwise: tl.tensor,  # or None
    d_depthwise: tl.tensor,  # or None
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_I: tl.constexpr,
) -> None:
    output, channel = tl.program_id(0) * BLOCK_O + tl.arange(0, BLOCK_O), tl.arange(0, BLOCK_I)
    stored, real = unpadded(output, GROUP, PADDED)
    weights = load_tile(pointwise, stored, real, channel, INPUTS).to(tl.float32)
    d_weights = tl.zeros((BLOCK_O, BLOCK_I), tl.float32)
    for tap in range(9):
        d_product = load_tile(d_folded, tap * OUTPUTS + output, real, channel, INPUTS)
        d_weights += d_product * tl.load(depthwise + stored * 9 + tap, mask=real, other=0.0).to(tl.float32)[:, None]
        if d_depthwise is not None:
            tl.store(d_depthwise + stored * 9 + tap, tl.sum(d_product * weights, 1), mask=real)
    if d_pointwise is not None:
        store_tile(d_pointwise, stored, real, channel, INPUTS, d_weights)


@kernel
def dconv_input_bwd_kernel(
    grad: tl.tensor,  # [B, height, width, OUTPUTS]
    folded: tl.tensor,
    d_x: tl.tensor,  # [B, height, width, INPUTS]
    height: int,
    width: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    image, pixel, part = program_pixels(height, width, (INPUTS + BLOCK_I - 1) // BLOCK_I, BLOCK_P)
    channel, start = part * BLOCK_I + tl.arange(0, BLOCK_I), image * height * width
    total, _ = convolve(
        grad + start * OUTPUTS, folded, pixel, height, width, channel, OUTPUTS, INPUTS, BLOCK_K, PRECISION, 0, True
    )
    store_tile(d_x, start + pixel, pixel < height * width, channel, INPUTS, total)


@kernel
def dconv_weight_bwd_kernel(
    grad: tl.tensor,  # [B, height, width, OUTPUTS]
    x: tl.tensor,  # [B, height, width, INPUTS]
    d_folded: tl.tensor,  # [splits, 9, OUTPUTS, INPUTS]
    batch: int,
    height: int,
    width: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_O: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program sums one row of three taps over its share of the pixels."""
    BLOCKS_I: tl.constexpr = (INPUTS + BLOCK_I - 1) // BLOCK_I
    down = tl.program_id(0) % 3 - 1
    channel = tl.program_id(0) // 3 % BLOCKS_I * BLOCK_I + tl.arange(0, BLOCK_I)
    output = tl.program_id(0) // 3 // BLOCKS_I * BLOCK_O + tl.arange(0, BLOCK_O)
    tiles = tl.cdiv(height * width, BLOCK_P)
    zeros = tl.zeros((BLOCK_O, BLOCK_I), tl.float32)
    d_left, d_centre, d_right = zeros, zeros, zeros
    for tile in range(tl.program_id(1), batch * tiles, tl.num_programs(1)):
        pixel = tile % tiles * BLOCK_P + tl.arange(0, BLOCK_P)
        row, column = pixel_coordinates(pixel, height, width)
        index = tl.cast(tile // tiles, tl.int64) * height * width + pixel
        d_out = tl.trans(load_tile(grad, index, row >= 0, output, OUTPUTS))
        index += down * width
        left = load_tile(x, index - 1, inside(row + down, column - 1, height, width), channel, INPUTS)
        centre = load_tile(x, index, inside(row + down, column, height, width), channel, INPUTS)
        right = load_tile(x, index + 1, inside(row + down, column + 1, height, width), channel, INPUTS)
        d_left = dot(d_out, left, d_left, PRECISION)
        d_centre = dot(d_out, centre, d_centre, PRECISION)
        d_right = dot(d_out, right, d_right, PRECISION)
    d_taps = (d_left, d_centre, d_right)
    for j in tl.static_range(3):
        tap = tl.program_id(1) * 9 + (down + 1) * 3 + j
        store_tile(d_folded, tap * OUTPUTS + output, output < OUTPUTS, channel, INPUTS, d_taps[j])


def reduction_block(x: Tensor, channels: int) -> int:
    """`BLOCK_K` for `convolve`: up to 128 bytes a pixel, and no more padding than needed."""
    size = block(channels, 128 // x.element_size())
    return size // 2 if size > 32 and 0 < channels % size <= size // 2 else size


def fold_settings(pointwise: Tensor, group: int, padded: int) -> dict[str, int]:
    outputs, inputs = pointwise.shape[:2]
    sizes = {"INPUTS": inputs, "OUTPUTS": outputs // group * padded, "GROUP": group, "PADDED": padded}
    return {**sizes, "BLOCK_O": 8, "BLOCK_I": block(inputs)}


def fold(x: Tensor, pointwise: Tensor, depthwise: Tensor, group: int, padded: int) -> Tensor:
    """The folded weight, in the dtype of `x`. It is made on every call, so it cannot go stale."""
    settings = fold_settings(pointwise, group, padded)
    folded = x.new_empty(9, settings["OUTPUTS"], settings["INPUTS"])
    grid = (settings["OUTPUTS"] // settings["BLOCK_O"], 9)
    launch(dconv_fold_kernel, grid, pointwise.contiguous(), depthwise.contiguous(), folded, **settings)
    return folded


def input_backward(grad: Tensor, x: Tensor, folded: Tensor) -> Tensor:
    """The gradient of the Dconv's input, from that of its padded output."""
    batch, inputs, height, width = x.shape
    block_p, block_i, d_x = 128, block(inputs, 128 // x.element_size()), new_map(x)
    launch(
        dconv_input_bwd_kernel, (batch * cdiv(height * width, block_p) * cdiv(inputs, block_i),),
        grad, folded, d_x, height, width, INPUTS=inputs, OUTPUTS=grad.shape[1],
        BLOCK_P=block_p, BLOCK_I=block_i, BLOCK_K=reduction_block(x, grad.shape[1]), PRECISION=precision(x),
    )  # fmt: skip
    return d_x


def weight_backward(
    grad: Tensor, x: Tensor, pointwise: Tensor, depthwise: Tensor, group: int, padded: int, needs: Sequence[bool]
) -> Grads:
    """The gradients of `pointwise` and `depthwise`, from that of the padded output."""
    if not any(needs):
        return None, None
    batch, inputs, height, width = x.shape
    outputs = grad.shape[1]
    block_p, block_i, block_o = 128 // x.element_size(), block(inputs, 32), block(outputs, 64)
    programs = 3 * cdiv(inputs, block_i) * cdiv(outputs, block_o)
    partials = new_sums(x, splits(batch * cdiv(height * width, 4 * block_p), programs), 9 * outputs * inputs)
    launch(
        dconv_weight_bwd_kernel, (programs, partials.shape[0]), grad, x, partials, batch, height, width,
        INPUTS=inputs, OUTPUTS=outputs, BLOCK_P=block_p, BLOCK_I=block_i, BLOCK_O=block_o, PRECISION=precision(x),
    )  # fmt: skip
    d_folded = add_partials(partials, new_sums(x, partials.shape[1]))
    grads = tuple(w.new_empty(w.shape) if need else None for w, need in zip((pointwise, depthwise), needs, strict=True))
    settings = fold_settings(pointwise, group, padded)
    grid = (outputs // settings["BLOCK_O"],)
    launch(dconv_fold_bwd_kernel, grid, d_folded, pointwise.contiguous(), depthwise.contiguous(), *grads, **settings)
    return grads
