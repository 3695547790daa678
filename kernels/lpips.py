"""LPIPS: the distance between two maps of features, and the steps between VGG's convolutions."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from .common.activations import rms_normalise, rms_normalise_grad
from .common.launch import Grads, block, cdiv, dense, kernel, launch, new_sums, settings, splits
from .common.tiles import load_pixels, load_tile, load_vector, store_pixels, store_tile


@kernel
def lpips_distance_kernel(
    a: tl.tensor,  # [B, count, CHANNELS]
    b: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,  # [B, parts] going forward. Going backward it is None, and the next three are used
    grad: tl.tensor,
    d_a: tl.tensor,  # or None
    d_b: tl.tensor,  # or None
    count: int,
    parts: int,
    EPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    image, place, channel = tl.program_id(0) // parts, tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_C)
    scale, total = load_vector(weight, channel, CHANNELS) / CHANNELS / count, tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    if sums is None:
        scale *= 2 * tl.load(grad + image)
    for start in range(tl.program_id(0) % parts * BLOCK_P, count, parts * BLOCK_P):
        pixels = image.to(tl.int64) * count + start, place, start + place < count
        unit_a, factor_a = rms_normalise(load_pixels(a, pixels, channel, CHANNELS).to(tl.float32), EPS, CHANNELS)
        unit_b, factor_b = rms_normalise(load_pixels(b, pixels, channel, CHANNELS).to(tl.float32), EPS, CHANNELS)
        error = unit_a - unit_b
        total += error * error
        if d_a is not None:
            store_pixels(rms_normalise_grad(scale * error, unit_a, factor_a, CHANNELS), d_a, pixels, channel, CHANNELS)
        if d_b is not None:
            store_pixels(rms_normalise_grad(-scale * error, unit_b, factor_b, CHANNELS), d_b, pixels, channel, CHANNELS)
    if sums is not None:
        tl.store(sums + tl.program_id(0), tl.sum(total * scale))


@triton.jit
def bias_relu(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, pixel: tl.tensor, mask: tl.tensor, channel: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the result, and returns it. A NaN stays one."""
    values = load_tile(x, pixel, mask, channel, CHANNELS).to(tl.float32) + load_vector(bias, channel, CHANNELS)
    values = tl.where(values < 0, 0.0, values)
    store_tile(values, out, pixel, mask, channel, CHANNELS)
    return values


@triton.jit
def pool_cells(batch: tl.tensor, height: tl.tensor, width: tl.tensor, BLOCK_P: tl.constexpr) -> tl.tuple:
    """Of this program's 2 x 2 cells, as (pixel, mask): their four pixels, and their pooled one if they are whole."""
    cell, rows, columns = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P), (height + 1) // 2, (width + 1) // 2
    image, y, x = (cell // columns // rows).to(tl.int64), cell // columns % rows, cell % columns
    corners: tl.tuple = ()
    for k in tl.static_range(4):
        row, column = 2 * y + k // 2, 2 * x + k % 2
        corners += (((image * height + row) * width + column, (image < batch) & (row < height) & (column < width)),)
    return corners, ((image * (height // 2) + y) * (width // 2) + x, corners[3][1])


@kernel
def lpips_bias_relu_kernel(
    x: tl.tensor,  # [count, CHANNELS]
    bias: tl.tensor,
    out: tl.tensor,
    count: int,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    pixel, channel = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_C)
    bias_relu(x, bias, out, pixel, pixel < count, channel, CHANNELS)


@kernel
def lpips_pool_kernel(
    x: tl.tensor,  # [batch, height, width, CHANNELS]
    bias: tl.tensor,
    out: tl.tensor,
    pooled: tl.tensor,
    batch: int,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    corners, cell = pool_cells(batch, height, width, BLOCK_P)
    channel, most = tl.arange(0, BLOCK_C), tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for k in tl.static_range(4):
        most = tl.maximum(most, bias_relu(x, bias, out, corners[k][0], corners[k][1], channel, CHANNELS))
    store_tile(most, pooled, cell[0], cell[1], channel, CHANNELS)


@kernel
def lpips_pool_bwd_kernel(
    grad: tl.tensor,
    d_pooled: tl.tensor,
    out: tl.tensor,
    d_x: tl.tensor,
    batch: int,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """As in torch, the first of a cell's largest values takes the pooled gradient."""
    corners, cell = pool_cells(batch, height, width, BLOCK_P)
    channel, most = tl.arange(0, BLOCK_C), tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    values: tl.tuple = ()
    for k in tl.static_range(4):
        values += (load_tile(out, corners[k][0], corners[k][1], channel, CHANNELS).to(tl.float32),)
        most = tl.maximum(most, values[k])
    left = load_tile(d_pooled, cell[0], cell[1], channel, CHANNELS).to(tl.float32)
    for k in tl.static_range(4):
        pixel, mask = corners[k]
        d_out = load_tile(grad, pixel, mask, channel, CHANNELS).to(tl.float32) + tl.where(values[k] == most, left, 0.0)
        left = tl.where(values[k] == most, 0.0, left)
        store_tile(tl.where(values[k] <= 0, 0.0, d_out), d_x, pixel, mask, channel, CHANNELS)


def tiling(name: str, x: Tensor) -> dict[str, int]:
    return settings(name, x, x.shape[1]) | {"CHANNELS": x.shape[1], "BLOCK_C": block(x.shape[1])}


def sweep(a: Tensor, b: Tensor, weight: Tensor, eps: float, grad: Tensor | None, grads: Grads) -> Tensor | None:
    batch, count, config = len(a), a.shape[2] * a.shape[3], tiling("lpips_distance", a)
    parts = splits(cdiv(count, config["BLOCK_P"]), batch, config)
    sums = new_sums(a, batch, parts) if grad is None else None
    launch(
        lpips_distance_kernel, (batch * parts,), channels_last(a), channels_last(b), *dense(weight), sums, grad, *grads,
        count, parts, EPS=eps, **config,
    )  # fmt: skip
    return sums


def distance_forward(a: Tensor, b: Tensor, weight: Tensor, eps: float) -> Tensor:
    sums = sweep(a, b, weight, eps, None, (None, None))
    assert sums is not None
    return sums.sum(1)


def distance_backward(grad: Tensor, a: Tensor, b: Tensor, weight: Tensor, eps: float, needs: Sequence[bool]) -> Grads:
    grads = tuple(new_map(x) if need else None for x, need in zip((a, b), needs, strict=True))
    sweep(a, b, weight, eps, grad.contiguous(), grads)
    return grads


def bias_relu_forward(x: Tensor, bias: Tensor) -> Tensor:
    count, config, out = x.numel() // x.shape[1], tiling("lpips_bias_relu", x), new_map(x)
    grid = (cdiv(count, config["BLOCK_P"]),)
    launch(lpips_bias_relu_kernel, grid, channels_last(x), *dense(bias), out, count, **config)
    return out


def launch_cells(kernel: Any, *tensors: Tensor) -> None:
    (batch, _, height, width), config = tensors[0].shape, tiling("lpips_pool", tensors[0])
    grid = (cdiv(batch * cdiv(height, 2) * cdiv(width, 2), config["BLOCK_P"]),)
    launch(kernel, grid, *tensors, batch, height, width, **config)


def pool_forward(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    results = new_map(x), new_map(x, *x.shape[:2], x.shape[2] // 2, x.shape[3] // 2)
    launch_cells(lpips_pool_kernel, channels_last(x), bias.contiguous(), *results)
    return results


def pool_backward(grad: Tensor, d_pooled: Tensor, out: Tensor) -> Tensor:
    launch_cells(lpips_pool_bwd_kernel, channels_last(grad), channels_last(d_pooled), out, d_x := new_map(out))
    return d_x
