"""AdaLN-Zero, pixel by pixel: `scale * RMSNorm(x) + shift` and `x + gate * update`.

These are bound by memory, so they read channels-last maps, planar maps and channel slices of either where they lie.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last
from .common.activations import rms_normalise, rms_normalise_grad
from .common.launch import Grads, block, cdiv, kernel, launch, settings


@triton.jit
def program_tile(pixels: tl.tensor, CHANNELS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr) -> tl.tuple:
    tiles = tl.cdiv(pixels, BLOCK_P)
    image = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = (tl.program_id(0) % tiles * BLOCK_P + tl.arange(0, BLOCK_P)).to(tl.int64)[:, None]
    channel = tl.arange(0, BLOCK_C).to(tl.int64)[None, :]
    return image, pixel, channel, pixels, (pixel < pixels) & (channel < CHANNELS)


@triton.jit
def pointers(base: tl.tensor, tile: tl.tuple, PITCH: tl.constexpr) -> tl.tensor:
    image, pixel, channel, pixels, _ = tile
    if PITCH > 0:
        return base + (image * pixels + pixel) * PITCH + channel
    else:
        return base + (image * -PITCH + channel) * pixels + pixel


@triton.jit
def read(base: tl.tensor, tile: tl.tuple, PITCH: tl.constexpr) -> tl.tensor:
    return tl.load(pointers(base, tile, PITCH), mask=tile[4], other=0.0).to(tl.float32)


@triton.jit
def write(base: tl.tensor, tile: tl.tuple, PITCH: tl.constexpr, value: tl.tensor) -> None:
    tl.store(pointers(base, tile, PITCH), value, mask=tile[4])


@kernel
def rms_norm_modulate_fwd_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    eps: float,
    pixels: int,
    PITCHES: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    tile = program_tile(pixels, CHANNELS, BLOCK_P, BLOCK_C)
    normed, _ = rms_normalise(read(x, tile, PITCHES[0]), eps, CHANNELS)
    write(out, tile, PITCHES[3], read(scale, tile, PITCHES[1]) * normed + read(shift, tile, PITCHES[2]))


@kernel
def rms_norm_modulate_bwd_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    d_x: tl.tensor,
    d_scale: tl.tensor,
    eps: float,
    pixels: int,
    PITCHES: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    tile = program_tile(pixels, CHANNELS, BLOCK_P, BLOCK_C)
    d_out = read(grad, tile, PITCHES[0])
    normed, inverse_rms = rms_normalise(read(x, tile, PITCHES[1]), eps, CHANNELS)
    if d_x is not None:
        d_normed = d_out * read(scale, tile, PITCHES[2])
        write(d_x, tile, PITCHES[3], rms_normalise_grad(d_normed, normed, inverse_rms, CHANNELS))
    if d_scale is not None:
        write(d_scale, tile, PITCHES[4], d_out * normed)


@kernel
def gated_residual_fwd_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    update: tl.tensor,
    out: tl.tensor,
    pixels: int,
    PITCHES: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    tile = program_tile(pixels, CHANNELS, BLOCK_P, BLOCK_C)
    gated = read(gate, tile, PITCHES[1]) * read(update, tile, PITCHES[2])
    write(out, tile, PITCHES[3], read(x, tile, PITCHES[0]) + gated)


@kernel
def gated_residual_bwd_kernel(
    grad: tl.tensor,
    gate: tl.tensor,
    update: tl.tensor,
    d_gate: tl.tensor,
    d_update: tl.tensor,
    pixels: int,
    PITCHES: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    tile = program_tile(pixels, CHANNELS, BLOCK_P, BLOCK_C)
    d_out = read(grad, tile, PITCHES[0])
    if d_gate is not None:
        write(d_gate, tile, PITCHES[3], d_out * read(update, tile, PITCHES[2]))
    if d_update is not None:
        write(d_update, tile, PITCHES[4], d_out * read(gate, tile, PITCHES[1]))


def pitch(x: Tensor) -> int | None:
    """K if `x` is a channel slice of a dense channels-last map of K channels, -K if of a planar one, else None."""
    batch, channels, height, width = x.shape
    pixels = height * width

    def lies_as(*strides: int) -> bool:
        return all(size == 1 or got == want for size, got, want in zip(x.shape, x.stride(), strides, strict=True))

    step = next((x.stride(axis) for axis in (3, 2, 0) if x.shape[axis] > 1), channels)
    if lies_as(pixels * step, 1, width * step, step) and step >= channels:
        return step
    planes = x.stride(0) // max(1, pixels) if batch > 1 else channels
    return -planes if lies_as(planes * pixels, pixels, width, 1) and planes >= channels else None


def launch_pointwise(kernel: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor | None], *scalars: float) -> None:
    batch, channels, height, width = inputs[0].shape
    maps = [*(x if pitch(x) else channels_last(x) for x in inputs), *outputs]
    config, block_c = settings("pointwise", inputs[0], channels), block(channels, smallest=1)
    config["BLOCK_P"] = max(1, config["BLOCK_P"] * block(channels, 512) // block_c)  # past the table, as many elements
    launch(
        kernel, (batch * cdiv(height * width, config["BLOCK_P"]),), *maps, *scalars, height * width,
        PITCHES=tuple(0 if x is None else pitch(x) for x in maps), CHANNELS=channels, BLOCK_C=block_c, **config,
    )  # fmt: skip


def rms_norm_modulate_forward(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    out = new_result(x, scale, shift)
    launch_pointwise(rms_norm_modulate_fwd_kernel, (x, scale, shift), (out,), eps)
    return out


def rms_norm_modulate_backward(grad: Tensor, x: Tensor, scale: Tensor, eps: float, needs: Sequence[bool]) -> Grads:
    """The gradients of `x` and `scale`. That of `shift` is `grad` itself."""
    grads = tuple(new_result(t) if need else None for t, need in zip((x, scale), needs, strict=True))
    launch_pointwise(rms_norm_modulate_bwd_kernel, (grad, x, scale), grads, eps)
    return grads


def gated_residual_forward(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    out = new_result(x, gate, update)
    launch_pointwise(gated_residual_fwd_kernel, (x, gate, update), (out,))
    return out


def gated_residual_backward(grad: Tensor, gate: Tensor, update: Tensor, needs: Sequence[bool]) -> Grads:
    """The gradients of `gate` and `update`. That of `x` is `grad` itself."""
    grads = tuple(new_result(t) if need else None for t, need in zip((gate, update), needs, strict=True))
    launch_pointwise(gated_residual_bwd_kernel, (grad, gate, update), grads)
    return grads


def new_result(x: Tensor, *others: Tensor) -> Tensor:
    """An uninitialised map in the layout of `x` and the promoted dtype of all."""
    dtype = x.dtype
    for other in others:
        dtype = torch.promote_types(dtype, other.dtype)
    layout = torch.channels_last if x.stride(1) == 1 else torch.contiguous_format
    return torch.empty(x.shape, dtype=dtype, device=x.device, memory_format=layout)
