"""`x + GDFN(LayerNorm(x))`. The gated map is never stored. On the stored route, its halves are two groups."""

from collections.abc import Sequence

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last
from ..reference.functional import GDFNWeights
from .common.activations import gelu
from .common.launch import Grads, block, cdiv, kernel, launch, new_sums, settings
from .common.places import pixels, program_place, stepped
from .common.tiles import dot, load_pixels, load_tile, store_pixels, store_result, store_tile, widen
from .dconv import Dconv, Frame, dconv
from .dconv_backward import by_cudnn, dconv_backward


@triton.jit
def activated(
    source: tl.tuple, place: tl.tuple, within: tl.tensor, GROUPS: tl.constexpr, PADDED: tl.constexpr, TAPS: tl.constexpr
) -> tl.tuple:
    """The projection's input, and its derivative by each group."""
    gate, slope = gelu(dconv(source, place, 0, within, GROUPS, PADDED, TAPS), source[0].dtype.element_ty)
    if GROUPS == 1:
        return gate, (slope,)
    else:
        value = dconv(source, place, 1, within, GROUPS, PADDED, TAPS)
        return gate * value, (value * slope, gate)


@kernel
def gdfn_fwd_kernel(
    hidden: tl.tensor,
    taps: tl.tensor,
    project: tl.tensor,  # [CHANNELS, GROUP]
    bias: tl.tensor,  # it and the next may be None
    residual: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    TILE_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    channel = tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    place = program_place(tl.program_id(0) // BLOCKS, height, width, steps, BLOCK_P, TILE_W)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for first in range(0, PADDED, BLOCK_H):
        within = first + tl.arange(0, BLOCK_H)
        gated = activated((hidden, taps), place, within, GROUPS, PADDED, TAPS)[0]
        weights = load_tile(project, channel, channel < CHANNELS, within, GROUP)
        total = dot(gated, tl.trans(weights), total, PRECISION)
    store_result(total, bias, residual, out, pixels(place), channel, CHANNELS)


@kernel
def gdfn_gate_bwd_kernel(
    grad: tl.tensor,
    hidden: tl.tensor,
    taps: tl.tensor,
    project: tl.tensor,  # or None: then `grad` is that of its input, `[B, height, width, PADDED]`
    d_halves: tl.tensor,  # like hidden, or None
    d_project: tl.tensor,  # [programs, CHANNELS, GROUP], or None. With no `project`, it gets that input
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    TILE_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Back through the projection and the gate, for one block of hidden channels."""
    BLOCKS: tl.constexpr = (PADDED + BLOCK_H - 1) // BLOCK_H
    program, channel = tl.program_id(0) // BLOCKS, tl.arange(0, BLOCK_C)
    first = tl.program_id(0) % BLOCKS * BLOCK_H
    within = first + tl.arange(0, BLOCK_H)
    start = program_place(program, height, width, steps, BLOCK_P, TILE_W)
    if project is not None:
        weights = load_tile(project, channel, channel < CHANNELS, within, GROUP)
        d_weights = tl.zeros((BLOCK_C, BLOCK_H), tl.float32)
    for step in range(steps):
        place = stepped(start, step, TILE_W)
        at = pixels(place)
        gated, slopes = activated((hidden, taps), place, within, GROUPS, PADDED, TAPS)
        if project is None:
            d_gated = widen(load_pixels(grad, at, within, PADDED))
            if d_project is not None:
                store_pixels(gated, d_project, at, within, PADDED)
        else:
            d_out = load_pixels(grad, at, channel, CHANNELS).to(weights.dtype)
            d_weights = dot(tl.trans(d_out), gated.to(weights.dtype), d_weights, PRECISION)
            d_gated = dot(d_out, weights, None, PRECISION)
        if d_halves is not None:
            for group in tl.static_range(GROUPS):
                store_pixels(d_gated * slopes[group], d_halves + group * PADDED, at, within, PADDED, GROUPS * PADDED)
    if project is not None and d_project is not None:
        store_tile(d_weights, d_project, program.to(tl.int64) * CHANNELS + channel, channel < CHANNELS, within, GROUP)


def halves_dconv(x: Tensor, weights: GDFNWeights) -> Dconv:
    return Dconv(x.shape, *weights[:2], weights.project_in_weight.shape[0] // weights.project_out_weight.shape[1])


def gdfn_forward(x: Tensor, frame: Frame, weights: GDFNWeights) -> Tensor:
    x, project, halves = channels_last(x), weights.project_out_weight, halves_dconv(x, weights)
    source, sweep = halves.source(x, frame), halves.sweep(settings("gdfn_fwd", project, x.shape[1]))
    ending = frame.ending(x, project)
    launch(
        gdfn_fwd_kernel, (x.shape[0] * sweep.programs * cdiv(x.shape[1], sweep.settings["BLOCK_C"]),),
        *source[:2], project.contiguous(), *ending, *sweep.sizes, **sweep.settings,
    )  # fmt: skip
    return ending[2]


def gdfn_backward(grad: Tensor, x: Tensor, frame: Frame, weights: GDFNWeights, needs: Sequence[bool]) -> Grads:
    """The gradients of `x`, the norm's two parameters and the three weights. The maps are channels-last."""
    halves = halves_dconv(x, weights)
    source, project = halves.source(x, frame, backward=True), weights.project_out_weight.contiguous()
    whole, (hidden, padded) = source.padded is None, (halves.sizes[name] for name in ("GROUP", "PADDED"))
    config = settings("gdfn_gate_bwd", project, width := x.shape[1] if whole else 1)
    blocks = cdiv(padded, config["BLOCK_H"])
    sweep = halves.sweep(config, blocks)
    d_halves = halves.new_map(halves.outputs) if any(needs[:5]) else None

    def through_gate(grad: Tensor, project: Tensor | None, d_project: Tensor | None) -> None:
        launch(
            gdfn_gate_bwd_kernel, (x.shape[0] * sweep.programs * blocks,),
            grad, *source[:2], project, d_halves, d_project, *sweep.sizes, BLOCK_C=block(width), **sweep.settings,
        )  # fmt: skip

    if whole:
        d_project = new_sums(x, x.shape[0] * sweep.programs, project.numel()) if needs[5] else None
        through_gate(grad, project, d_project)
    else:
        d_out, gated = grad.to(project.dtype), halves.new_map(padded)
        project = F.pad(project.flatten(1), (0, padded - hidden))[:, :, None, None]
        through_gate(by_cudnn(d_out, gated, project, True, False)[0], None, gated if needs[5] else None)
        d_project = by_cudnn(d_out, gated, project, False, True)[1][:, :hidden].reshape(1, -1) if needs[5] else None
        del gated
    before = (None,) * 5 if d_halves is None else dconv_backward(d_halves, grad, x, frame, halves, source, needs[:5])
    return *before, d_project
