"""The Dconv's backward pass, from the gradient of its padded result."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from ..core.precision import without_autocast
from .common.activations import gelu
from .common.launch import Grads, block, cdiv, kernel, launch, new_sums, settings, splits
from .common.places import moved, pixels, program_place, stepped
from .common.thirds import centre, channel_mean, standardise
from .common.tiles import dot, load_pixels, load_tile, load_vector, repeated, store_pixels, store_tile, widen
from .dconv import BIAS, EPS, POINTWISE, Dconv, Frame, Source, unpadded


@kernel
def dconv_depthwise_bwd_kernel(
    grad: tl.tensor,  # [B, height, width, GROUPS * PADDED]
    normed: tl.tensor,  # [B, height, width, CHANNELS]
    hidden: tl.tensor,  # like grad
    taps: tl.tensor,
    before_gelu: tl.tensor,  # like grad, or None
    d_hidden: tl.tensor,  # like grad
    d_pointwise: tl.tensor,  # [programs, GROUPS * GROUP, CHANNELS], or None
    d_depthwise: tl.tensor,  # [programs, GROUPS * GROUP, TAPS], or None
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    TILE_W: tl.constexpr,
    BLOCK_O: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The transposed depthwise convolution, and the gradients of both weights, for one block of outputs."""
    OUTPUTS: tl.constexpr = GROUPS * PADDED
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_O - 1) // BLOCK_O
    program = tl.program_id(0) // BLOCKS
    start = program_place(program, height, width, steps, BLOCK_P, TILE_W)
    output, channel = tl.program_id(0) % BLOCKS * BLOCK_O + tl.arange(0, BLOCK_O), tl.arange(0, BLOCK_C)
    stored, real = unpadded(output, GROUPS, GROUP, PADDED)
    d_weights = tl.zeros((BLOCK_O, BLOCK_C), tl.float32)
    zeros = tl.zeros((BLOCK_P, BLOCK_O), tl.float32)
    d_taps, d_biases = repeated(zeros, 9), repeated(zeros, 2)
    for step in range(steps):
        place = stepped(start, step, TILE_W)
        at, total = pixels(place), zeros
        centres = widen(load_pixels(hidden, at, output, OUTPUTS))
        for tap in tl.static_range(9):
            d_out = widen(load_pixels(grad, pixels(moved(place, 1 - tap // 3, 1 - tap % 3)), output, OUTPUTS))
            total += d_out * tl.load(taps + tap * OUTPUTS + output)[None, :]
            d_taps = d_taps[1:] + (d_taps[0] + d_out * centres,)  # noqa: RUF005
        if before_gelu is not None:
            total *= gelu(widen(load_pixels(before_gelu, at, output, OUTPUTS)), hidden.dtype.element_ty)[1]
        if TAPS > BIAS:
            d_own = widen(load_pixels(grad, at, output, OUTPUTS))
            d_biases = (d_biases[0] + d_own, d_biases[1] + tl.where(at[2][:, None], total, 0.0))
        store_pixels(total, d_hidden, at, output, OUTPUTS)
        if d_pointwise is not None:
            # Read back from cache: given `total` itself, Triton redoes all nine taps in the layout of the dot.
            tl.debug_barrier()
            rounded = tl.trans(load_pixels(d_hidden, at, output, OUTPUTS))
            d_weights = dot(rounded, load_pixels(normed, at, channel, CHANNELS), d_weights, PRECISION)
    partial = program.to(tl.int64) * (GROUPS * GROUP) + stored
    if d_pointwise is not None:
        store_tile(d_weights, d_pointwise, partial, real, channel, CHANNELS)
    if d_depthwise is not None:
        for tap in tl.static_range(TAPS):
            tl.store(d_depthwise + partial * TAPS + tap, tl.sum((d_taps + d_biases)[tap], 0), mask=real)


@kernel
def dconv_pointwise_bwd_kernel(
    d_hidden: tl.tensor,  # [count, GROUPS * PADDED]
    pointwise: tl.tensor,  # or None, if `d_hidden` is the gradient of the 1 x 1 convolution's input
    x: tl.tensor,  # [count, CHANNELS]; with the next, None for no norm
    norm_weight: tl.tensor,
    d_residual: tl.tensor,  # or None
    d_x: tl.tensor,  # or None
    d_norm_weight: tl.tensor,  # [programs, CHANNELS], or None
    d_norm_bias: tl.tensor,  # [programs, CHANNELS], or None
    count: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    CENTRED: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_O: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The transposed 1 x 1 convolution, LayerNorm's backward and the residual."""
    channel = tl.arange(0, BLOCK_C)
    d_weight = tl.zeros((BLOCK_C,), tl.float32)
    d_bias = tl.zeros((BLOCK_C,), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, BLOCK_P), tl.num_programs(0)):
        pixel = tl.cast(tile, tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
        if pointwise is None:
            total = widen(load_tile(d_hidden, pixel, pixel < count, channel, CHANNELS))
        else:
            total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
            for first in range(0, GROUPS * PADDED, BLOCK_O):
                output = first + tl.arange(0, BLOCK_O)
                stored, real = unpadded(output, GROUPS, GROUP, PADDED)
                d_out = load_tile(d_hidden, pixel, pixel < count, output, GROUPS * PADDED)
                total = dot(d_out, load_tile(pointwise, stored, real, channel, CHANNELS), total, PRECISION)
        if x is not None:
            values = load_tile(x, pixel, pixel < count, channel, CHANNELS).to(tl.float32)
            centred, inverse_std = standardise((values,), EPS, CHANNELS, True)
            normed = centred[0] if CENTRED else values * inverse_std
            d_weight += tl.sum(total * normed, 0)
            d_bias += tl.sum(total, 0)
            total *= load_vector(norm_weight, channel, CHANNELS)
            total = (total - centred[0] * channel_mean((total * normed,), CHANNELS)) * inverse_std
            if CENTRED:
                total = centre((total,), CHANNELS)[0]
        if d_residual is not None:
            total += load_tile(d_residual, pixel, pixel < count, channel, CHANNELS).to(tl.float32)
        if d_x is not None:
            store_tile(total, d_x, pixel, pixel < count, channel, CHANNELS)
    if d_norm_weight is not None:
        tl.store(d_norm_weight + tl.program_id(0) * CHANNELS + channel, d_weight, mask=channel < CHANNELS)
    if d_norm_bias is not None:
        tl.store(d_norm_bias + tl.program_id(0) * CHANNELS + channel, d_bias, mask=channel < CHANNELS)


def dconv_backward(
    d_result: Tensor, grad: Tensor, x: Tensor, frame: Frame, dconv: Dconv, source: Source, needs: Sequence[bool]
) -> Grads:
    """The gradients of `x`, the norm's weight and bias, and the two convolutions' weights. `grad` is the residual's."""
    batch, channels = x.shape[:2]
    whole = source.padded is None  # or else cuDNN goes back through the 1 x 1 convolution
    config = settings("dconv_depthwise_bwd", dconv.pointwise, channels if whole else 1)
    config["BLOCK_O"] = block(dconv.outputs, config["BLOCK_O"])
    blocks = cdiv(dconv.outputs, config["BLOCK_O"])
    sweep = dconv.sweep(config, blocks)
    d_hidden = new_map(d_result)
    d_pointwise = new_sums(x, batch * sweep.programs, dconv.pointwise.numel()) if needs[3] and whole else None
    d_depthwise = new_sums(x, batch * sweep.programs, dconv.depthwise.numel()) if needs[4] else None
    launch(
        dconv_depthwise_bwd_kernel, (batch * sweep.programs * blocks,),
        d_result, source.normed if whole else None, *source[:2], source.before_gelu,
        d_hidden, d_pointwise, d_depthwise, *sweep.sizes, BLOCK_C=dconv.block_c, **sweep.settings,
    )  # fmt: skip
    if whole:
        return *pointwise_backward(d_hidden, grad, x, frame, dconv, needs), d_pointwise, d_depthwise
    d_normed, d_padded = by_cudnn(d_hidden, source.normed, source.padded, any(needs[:3]), needs[3])
    if needs[3]:
        d_pointwise = d_padded.unflatten(0, (dconv.sizes["GROUPS"], -1))[:, : dconv.sizes["GROUP"]].reshape(1, -1)
    return *pointwise_backward(d_normed, grad, x, frame, dconv, needs, multiplied=True), d_pointwise, d_depthwise


def by_cudnn(grad: Tensor, x: Any, weight: Any, need_x: bool, need_weight: bool) -> tuple[Any, Any]:
    """The gradients of a 1 x 1 convolution's input and weight."""
    with without_autocast(grad):
        d_x, d_weight, _ = torch.ops.aten.convolution_backward(
            grad, x, weight, None, *POINTWISE, (need_x, need_weight, False)
        )
    return channels_last(d_x) if need_x else None, d_weight


def pointwise_backward(
    d_hidden: Any, grad: Tensor, x: Tensor, frame: Frame, dconv: Dconv, needs: Sequence[bool], multiplied: bool = False
) -> Grads:
    """The gradients of `x` and of the norm's weight and bias, on either route."""
    if not any(needs[:3]):
        return None, None, None
    channels, count = x.shape[1], x.numel() // x.shape[1]
    config = settings("layer_norm_bwd" if multiplied else "dconv_pointwise_bwd", x, channels)
    config["BLOCK_O"] = block(dconv.outputs, config["BLOCK_O"])
    programs = splits(cdiv(count, config["BLOCK_P"]), 1, config)
    d_x = new_map(x) if needs[0] else None
    d_norm = [new_sums(x, programs, channels) if need else None for need in needs[1:3]]
    norm = (None, None) if frame.weight is None else (x, frame.weight.contiguous())
    launch(
        dconv_pointwise_bwd_kernel, (programs,),
        d_hidden, None if multiplied else dconv.pointwise, *norm, grad if frame.residual else None, d_x, *d_norm, count,
        CENTRED=frame.bias is not None, BLOCK_C=dconv.block_c, PRECISION=dconv.precision, **dconv.sizes, **config,
    )  # fmt: skip
    return d_x, *d_norm
