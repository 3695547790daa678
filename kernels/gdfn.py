"""`x + GDFN(LayerNorm(x))`. The gated map is never stored. On the stored route, its halves are two groups."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from ..reference.functional import GDFNWeights
from .common.activations import gelu
from .common.launch import Grads, cdiv, kernel, launch, new_sums, settings
from .common.places import pixels, program_place, stepped
from .common.tiles import dot, load_pixels, load_tile, store_pixels, store_tile, widen
from .dconv import Dconv, Norm, dconv
from .dconv_backward import dconv_backward


@kernel
def gdfn_fwd_kernel(
    hidden: tl.tensor,
    taps: tl.tensor,
    project: tl.tensor,  # [CHANNELS, GROUP]
    residual: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    TILE_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    source, channel = (hidden, taps), tl.arange(0, BLOCK_C)
    place = program_place(tl.program_id(0), height, width, steps, BLOCK_P, TILE_W)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for first in range(0, PADDED, BLOCK_H):
        within = first + tl.arange(0, BLOCK_H)
        a, b = dconv(source, place, 0, within, GROUPS, PADDED), dconv(source, place, 1, within, GROUPS, PADDED)
        weights = load_tile(project, channel, channel < CHANNELS, within, GROUP)
        total = dot(gelu(a, weights.dtype)[0] * b, tl.trans(weights), total, PRECISION)
    at = pixels(place)
    store_pixels(total + widen(load_pixels(residual, at, channel, CHANNELS)), out, at, channel, CHANNELS)


@kernel
def gdfn_gate_bwd_kernel(
    grad: tl.tensor,
    hidden: tl.tensor,
    taps: tl.tensor,
    project: tl.tensor,
    d_halves: tl.tensor,  # like hidden, or None
    d_project: tl.tensor,  # [programs, CHANNELS, GROUP], or None
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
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
    weights = load_tile(project, channel, channel < CHANNELS, within, GROUP)
    d_weights = tl.zeros((BLOCK_C, BLOCK_H), tl.float32)
    for step in range(steps):
        place = stepped(start, step, TILE_W)
        at = pixels(place)
        a = dconv((hidden, taps), place, 0, within, GROUPS, PADDED)
        b = dconv((hidden, taps), place, 1, within, GROUPS, PADDED)
        gate, slope = gelu(a, weights.dtype)
        d_out = load_pixels(grad, at, channel, CHANNELS).to(weights.dtype)
        d_weights = dot(tl.trans(d_out), (gate * b).to(weights.dtype), d_weights, PRECISION)
        if d_halves is not None:
            d_gated = dot(d_out, weights, None, PRECISION)
            store_pixels(d_gated * b * slope, d_halves, at, within, PADDED, 2 * PADDED)
            store_pixels(d_gated * gate, d_halves + PADDED, at, within, PADDED, 2 * PADDED)
    if d_project is not None:
        store_tile(d_weights, d_project, program.to(tl.int64) * CHANNELS + channel, channel < CHANNELS, within, GROUP)


def halves_dconv(x: Tensor, weights: GDFNWeights) -> Dconv:
    return Dconv(x.shape, weights.project_in_weight, weights.dwconv_weight, 2)


def gdfn_forward(x: Tensor, norm: Norm, weights: GDFNWeights) -> Tensor:
    x, project = channels_last(x), weights.project_out_weight
    halves, out = halves_dconv(x, weights), new_map(x)
    sweep = halves.sweep(settings("gdfn_fwd", project, x.shape[1]))
    launch(
        gdfn_fwd_kernel, (x.shape[0] * sweep.programs,),
        *halves.stored(x, *norm)[:2], project.contiguous(), x, out, *sweep.sizes,
        BLOCK_C=halves.block_c, **sweep.settings,
    )  # fmt: skip
    return out


def gdfn_backward(grad: Tensor, x: Tensor, norm: Norm, weights: GDFNWeights, needs: Sequence[bool]) -> Grads:
    """The gradients of `x`, the norm's two parameters and the three weights. The maps are channels-last."""
    halves = halves_dconv(x, weights)
    source, project = halves.stored(x, *norm, keep=True), weights.project_out_weight.contiguous()
    config = settings("gdfn_gate_bwd", project, x.shape[1])
    blocks = cdiv(halves.sizes["PADDED"], config["BLOCK_H"])
    sweep = halves.sweep(config, blocks)
    d_halves = halves.new_map(halves.outputs) if any(needs[:5]) else None
    d_project = new_sums(x, x.shape[0] * sweep.programs, project.numel()) if needs[5] else None
    launch(
        gdfn_gate_bwd_kernel, (x.shape[0] * sweep.programs * blocks,),
        grad, *source[:2], project, d_halves, d_project, *sweep.sizes,
        BLOCK_C=halves.block_c, **sweep.settings,
    )  # fmt: skip
    before = (None,) * 5 if d_halves is None else dconv_backward(d_halves, grad, x, norm, halves, source, needs[:5])
    return *before, d_project
