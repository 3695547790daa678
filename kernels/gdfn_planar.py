"""`x + GDFN(LayerNorm(x))` on the planar route.

A program normalises one tile, and takes it through the hidden channels, a block at a time. There are too many of them
to keep each one's rows of sums, as MDTA does, so a cell also brings the halo above and below it.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..reference.functional import GDFNWeights
from . import planar
from .common.activations import activate
from .common.launch import Grads, cdiv, dense, in_parts, kernel, launch, precision, settings
from .common.packed import multiply
from .common.places import pixels
from .common.thirds import channel_parts, dot_each, zero_parts
from .common.tiles import load_tile, repeated
from .dconv import Frame, count_taps
from .gdfn import halves_dconv
from .planar import abreast, convolve, load_filters, load_normed, positions, split_pairs, store_sum
from .planar_backward import GATE, GELU, MOST_ROWS, Sweeps

CELL_W = tl.constexpr(4)
ACROSS = tl.constexpr(4)  # cells


@kernel
def gdfn_planar_kernel(
    x: tl.tensor,  # [B, height, width, CHANNELS]; with the next two, the source
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    pointwise: tl.tensor,  # [GROUPS * HIDDEN, CHANNELS]
    depthwise: tl.tensor,
    project: tl.tensor,  # [HIDDEN, CHANNELS]
    bias: tl.tensor,  # with the next two, the ending
    residual: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PAIR: tl.constexpr,
    CELL_H: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,  # of one dot
    PACKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = pointwise.dtype.element_ty
    TILE_H: tl.constexpr = LANES // ACROSS * CELL_H
    PIXELS: tl.constexpr = CELL_H * CELL_W * LANES
    HALOED: tl.constexpr = (CELL_H + 2) * (CELL_W + 2)
    STEP: tl.constexpr = COLUMNS // LANES
    tile, across, down = tl.program_id(0), tl.cdiv(width, ACROSS * CELL_W), tl.cdiv(height, TILE_H)
    top, left = tile // across % down * TILE_H, tile % across * (ACROSS * CELL_W)
    corner = ((tile // across // down).to(tl.int64), top, left, height, width)
    inputs: tl.tuple = ()
    for first in tl.static_range(0, HALOED, STEP):
        place = positions(corner, first, min(STEP, HALOED - first), 1, CELL_H, CELL_W, ACROSS, LANES)
        inputs += (load_normed((x, norm_weight, norm_bias), place, DTYPE, CHANNELS, BLOCK_C, PACKED),)

    UNITS: tl.constexpr = 2 * BLOCK_H // GROUPS  # of the projection's inputs, in a block
    row, totals = tl.arange(0, 2 * BLOCK_H), zero_parts(PIXELS, BLOCK_C)
    for start in range(0, HIDDEN, UNITS):
        unit = start + row // (GROUPS * PAIR) * PAIR + row % PAIR
        hidden = row // PAIR % GROUPS * HIDDEN + unit
        filters = load_filters(pointwise, depthwise, hidden, unit < HIDDEN, CHANNELS, TAPS, BLOCK_C, PACKED)
        sums = repeated(filters[1][0], CELL_H * CELL_W)
        for k in tl.static_range(len(inputs)):
            sums = convolve(sums, inputs[k], filters, k * STEP, CELL_W, LANES, PRECISION, GROUPS == 1)
        gated: tl.tuple = ()
        for k in tl.static_range(len(sums)):
            if GROUPS == 1:
                gated += (activate(sums[k], DTYPE).to(DTYPE),)
            else:
                gate, value = split_pairs(sums[k], PAIR)
                gated += (tl.reshape(multiply(activate(gate, DTYPE), value), (BLOCK_H, LANES)).to(DTYPE),)
        within = start + tl.arange(0, UNITS)
        matrix = [load_tile(project, within, within < HIDDEN, channel, CHANNELS) for channel in channel_parts(BLOCK_C)]
        totals = dot_each(tl.trans(abreast(gated)), matrix, totals, PRECISION)
    at = pixels(positions(corner, 0, CELL_H * CELL_W, 0, CELL_H, CELL_W, ACROSS, LANES))
    store_sum(totals, (bias, residual, out), at, CHANNELS, PACKED)


def forward(x: Tensor, frame: Frame, weights: GDFNWeights) -> Tensor:
    """`x` is channels-last."""
    batch, channels, height, width = x.shape
    pointwise, depthwise, project = dense(*weights[:2], weights.project_out_weight.flatten(1).T)
    config, ending = settings("gdfn_planar", pointwise, channels), frame.ending(x, pointwise)
    source = planar.source(x, frame, pointwise, config.pop("stores_norm"))
    tiles = cdiv(height, config["LANES"] // ACROSS.value * config["CELL_H"]) * cdiv(width, ACROSS.value * CELL_W.value)
    launch(
        gdfn_planar_kernel, (batch * tiles,), *source, pointwise, depthwise, project, *ending, height, width,
        CHANNELS=channels, GROUPS=pointwise.shape[0] // project.shape[0], HIDDEN=project.shape[0],
        TAPS=count_taps(depthwise), BLOCK_C=in_parts(channels), PRECISION=precision(pointwise), **config,
    )  # fmt: skip
    return ending[2]


def backward(grad: Tensor, x: Tensor, frame: Frame, weights: GDFNWeights, needs: Sequence[bool]) -> Grads:
    """As `gdfn_backward`, of channels-last maps."""
    halves, project = halves_dconv(x, weights), weights.project_out_weight.contiguous()
    blocks = cdiv(halves.outputs, MOST_ROWS)
    sweeps = Sweeps("gdfn_planar_bwd", x, frame, halves, blocks, needs)
    d_project = sweeps.new_partials(project.numel()) if needs[5] else None
    sweeps.run(GATE if halves.sizes["GROUPS"] == 2 else GELU, MOST_ROWS, blocks, grad, project, d_project)
    return *sweeps.finish(grad), d_project
