"""The *planar* route through Restormer's "Dconv", for 16-bit maps. It stores no hidden map. docs/kernels.md draws it.

The 1 x 1 convolution is `weights[hidden, C] @ x[C, pixels]`, so a thread holds few hidden channels, and keeps their
depthwise taps in registers. A tile is `LANES` *cells* of `CELL_H` x `CELL_W` pixels, and each cell brings its own halo.
The tile's columns go by position in the cell, and then by cell. So a pixel's neighbours are other registers of the same
thread, and the depthwise convolution is nine multiply-adds that move nothing.

A *source* is (a map, the weight and the bias of its LayerNorm), with None for both if it needs none. The map's
channels, and so the 1 x 1 convolution's weights, are in parts (thirds.py). An *ending* is as `Frame.ending` gives it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common.activations import activate
from .common.launch import cdiv, dense, precision, settings, splits
from .common.packed import add, as_words, from_words, multiply, multiply_add, narrow, ones_where, working
from .common.places import pixels
from .common.thirds import channel_parts, dot_parts, load_parts, standardise
from .common.tiles import by_columns, load_pixels, load_tile, load_vector, side_by_side, store_pixels, widen
from .dconv import BIAS, EPS, FIRST_BIAS, Frame


@triton.jit
def program_strip(
    program: tl.tensor, height: tl.tensor, width: tl.tensor, steps: tl.tensor, STRIP: tl.constexpr
) -> tl.tuple:
    """The image, the first column, and the first and the end of `steps` rows."""
    across, down = tl.cdiv(width, STRIP), tl.cdiv(height, steps)
    top = program // across % down * steps
    return (program // across // down).to(tl.int64), program % across * STRIP, top, tl.minimum(top + steps, height)


@triton.jit
def positions(
    corner: tl.tuple,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    HALO: tl.constexpr,
    CELL_H: tl.constexpr,
    CELL_W: tl.constexpr,
    ACROSS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """The place of `COUNT` positions, in reading order, of cells that lie `ACROSS` in a row.

    `corner` is the tile's (image, top, left), then the map's height and width.
    """
    column = tl.arange(0, COUNT * LANES)
    position, lane = FIRST + column // LANES, column % LANES
    down = lane // ACROSS * CELL_H + position // (CELL_W + 2 * HALO) - HALO
    right = lane % ACROSS * CELL_W + position % (CELL_W + 2 * HALO) - HALO
    return corner[0], corner[1], corner[2], down, right, corner[3], corner[4]


@triton.jit
def load_normed(
    source: tl.tuple,
    place: tl.tuple,
    DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """Parts of `[BLOCK_C, pixels]`, zero outside the image, and which pixels are inside."""
    at, channels = pixels(place), channel_parts(BLOCK_C)
    parts = load_parts(source[0], at, CHANNELS, BLOCK_C)
    if source[1] is not None:
        standard = standardise([widen(x) for x in parts], EPS, CHANNELS, source[2] is not None)[0]
        parts = ()
        for k in tl.static_range(len(channels)):
            weight = working(load_vector(source[1], channels[k], CHANNELS), DTYPE, PACKED)
            if source[2] is None:
                parts += (multiply(narrow(standard[k], weight), weight).to(DTYPE),)
            else:
                bias = working(load_vector(source[2], channels[k], CHANNELS), DTYPE, PACKED)
                values = multiply_add(narrow(standard[k], weight), weight, bias)
                parts += (multiply(values, ones_where(at[2], weight)[:, None]).to(DTYPE),)
    return [tl.trans(x) for x in parts], at[2]


@triton.jit
def load_filters(
    pointwise: tl.tensor,
    depthwise: tl.tensor,
    hidden: tl.tensor,
    real: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """Both convolutions' weights for the channels `hidden`, and zeros for those that are not `real`."""
    weights = [load_tile(pointwise, hidden, real, channel, CHANNELS) for channel in channel_parts(BLOCK_C)]
    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        values = tl.load(depthwise + hidden * TAPS + tap, mask=real, other=0.0)
        taps += (working(values, pointwise.dtype.element_ty, PACKED)[:, None],)
    return weights, taps


@triton.jit
def multiplied(weights: tl.tuple, normed: tl.tuple, taps: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """The 1 x 1 convolution of what `load_normed` gives, in the dtype of `taps`, and with the bias if they have it."""
    bias = tl.where(normed[1][None, :], widen(taps[FIRST_BIAS]), 0.0) if len(taps) > BIAS else None
    return narrow(dot_parts(weights, normed[0], bias, PRECISION), taps[0])


@triton.jit
def abreast(parts: tl.tuple) -> tl.tensor:
    """The inverse of `by_columns`. It pairs the values of a thread anew, so packed arithmetic should come before it."""
    for _ in tl.static_range(4):
        if len(parts) > 1:
            coarser: tl.tuple = ()
            for k in tl.static_range(0, len(parts), 2):
                coarser += (side_by_side(parts[k], parts[k + 1]),)
            parts = coarser
    return parts[0]


@triton.jit
def split_pairs(x: tl.tensor, PAIR: tl.constexpr) -> tl.tuple:
    """The gates and the values of rows that are `PAIR` gates, their values, and so on. One thread has both."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0] // (2 * PAIR), 2, PAIR, x.shape[1])), (0, 2, 3, 1)))


@triton.jit
def join_pairs(gates: tl.tensor, values: tl.tensor) -> tl.tensor:
    """The inverse of `split_pairs`."""
    both = tl.permute(tl.join(gates, values), (0, 3, 1, 2))
    both = tl.reshape(both, (2 * gates.shape[0] * gates.shape[1], gates.shape[2]))
    return from_words(as_words(both), both)  # so that packed arithmetic pairs columns again


@triton.constexpr_function
def tap_between(source: int, target: int, width: int) -> int:
    """The tap that takes a position of a cell with its halo to a position of the cell; -1 if none does."""
    row = source // (width + 2) - target // width
    column = source % (width + 2) - target % width
    return 3 * row + column if 0 <= row < 3 and 0 <= column < 3 else -1


@triton.jit
def convolve(
    sums: tl.tuple,
    normed: tl.tuple,
    filters: tl.tuple,
    FIRST: tl.constexpr,
    CELL_W: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    GELU: tl.constexpr = False,
) -> tl.tuple:
    """Adds the share of `normed`, the positions from `FIRST` on, to `sums`: one `[hidden, LANES]` for each position.

    They are in the dtype of the taps. A sum's first tap replaces it.
    """
    weights, taps = filters
    whole = multiplied(weights, normed, taps, PRECISION)
    hidden = by_columns(activate(whole, weights[0].dtype) if GELU else whole, LANES)
    for k in tl.static_range(len(hidden)):
        updated: tl.tuple = ()
        for target in tl.static_range(len(sums)):
            if tap_between(FIRST + k, target, CELL_W) < 0:
                updated += (sums[target],)
            elif tap_between(FIRST + k, target, CELL_W) == 0 and len(taps) > BIAS:
                updated += (multiply_add(hidden[k], taps[0], taps[BIAS]),)
            elif tap_between(FIRST + k, target, CELL_W) == 0:
                updated += (multiply(hidden[k], taps[0]),)
            else:
                updated += (multiply_add(hidden[k], taps[tap_between(FIRST + k, target, CELL_W)], sums[target]),)
        sums = updated
    return sums


@triton.jit
def store_sum(totals: tl.tuple, ending: tl.tuple, at: tl.tuple, CHANNELS: tl.constexpr, PACKED: tl.constexpr) -> None:
    """`store_result` of a tile in parts."""
    channels = channel_parts(len(totals) * totals[0].shape[1])
    for k in tl.static_range(len(totals)):
        total = totals[k]
        if ending[0] is not None:
            total += load_vector(ending[0], channels[k], CHANNELS)
        if ending[1] is not None:
            values = working(load_pixels(ending[1], at, channels[k], CHANNELS), ending[1].dtype.element_ty, PACKED)
            total = add(narrow(total, values), values)
        store_pixels(total, ending[2], at, channels[k], CHANNELS)


def covers(x: Tensor, pointwise: Tensor, backward: bool = False) -> bool:
    """Its dots need the tensor cores."""
    if pointwise.dtype == torch.float32 and precision(pointwise) != "tf32":
        return False
    return bool(settings("dconv_bwd" if backward else "dconv", pointwise, x.shape[1])["planar"])


def strips(x: Tensor, config: dict[str, Any], programs_each: int = 1) -> tuple[int, tuple[int, int, int]]:
    """The strips in an image, and the kernels' sizes. Starting one costs rows, so it has at least four."""
    batch, _, height, width = x.shape
    across = cdiv(width, config["CELL_W"] * config["LANES"])
    steps = cdiv(height, splits(height // 4, batch * across * programs_each, config))
    return across * cdiv(height, steps), (height, width, steps)


def source(x: Tensor, frame: Frame, pointwise: Tensor, stores_norm: bool) -> list[Any]:
    """Halos and heads repeat the norm, so on a wide map it can pay to store it."""
    if stores_norm or frame.weight is None:
        return [frame.normed(x, pointwise), None, None]
    return [x, *dense(frame.weight, frame.bias)]
