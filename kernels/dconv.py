"""Restormer's "Dconv": LayerNorm, a 1 x 1 convolution, then a depthwise 3 x 3. MDTA and GDFN both start with it.

A kernel gets tiles of its result from `dconv`, by one of two routes:

- **Rolling**, for narrow 16-bit maps. Each lane of a program walks down one column and keeps its normalised 3 x 3
  window in registers. The norm's weight and bias and both convolutions are folded into one matrix, so nothing is
  stored.
- **Stored**, elsewhere. The folded form's work and weight reads grow as C^2, so one kernel stores the 1 x 1
  convolution's result, and `dconv` runs the depthwise one from there.

The outputs come in groups (a head's q, k or v; GDFN's two halves), each padded with zeros to `PADDED` channels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import new_map
from ..reference.functional import LAYER_NORM_EPS
from .common.activations import centre, rms_normalise
from .common.launch import block, cdiv, dense, kernel, launch, new_sums, precision, splits
from .common.places import is_inside, moved, pixels
from .common.tiles import dot, halves, load_pixels, load_tile, load_vector, side_by_side, store_tile, widen

EPS = tl.constexpr(LAYER_NORM_EPS)
SLACK = tl.constexpr(128)  # the most by which a tile overhangs its group


@triton.jit
def standardise(x: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """LayerNorm before its weight and bias, in fp32."""
    channel = tl.arange(0, x.shape[1])
    if x.dtype != tl.float32 and CHANNELS <= 64:
        # A matrix of small integers centres exactly, and leaves the tile in the layout that the next dot needs.
        real = (channel < CHANNELS)[None, :]
        centring = tl.where(real, tl.where(channel[:, None] == channel[None, :], CHANNELS - 1.0, -1.0), 0.0)
        return rms_normalise(tl.dot(x, centring.to(x.dtype)), EPS * CHANNELS * CHANNELS, CHANNELS)[0]
    else:
        return rms_normalise(centre(x.to(tl.float32), CHANNELS), EPS, CHANNELS)[0]


@triton.jit
def window_row(source: tl.tuple, place: tl.tuple, CHANNELS: tl.constexpr) -> tl.tuple:
    """The standardised pixels to the left of, at and to the right of `place`. Outside the image they are zero."""
    x, folded = source
    channel = tl.arange(0, 16 if CHANNELS <= 16 else 32)
    row: tl.tuple = ()
    for right in tl.static_range(-1, 2):
        values = load_pixels(x, pixels(moved(place, 0, right)), channel, CHANNELS)
        row += (standardise(values, CHANNELS).to(folded.dtype.element_ty),)
    return row


@triton.jit
def open_window(source: tl.tuple, place: tl.tuple, CHANNELS: tl.constexpr, ROLLING: tl.constexpr) -> tl.tuple:
    """The window of the row above `place`, but for its top row, which the first `slide_window` drops."""
    if ROLLING:
        above = window_row(source, moved(place, -1, 0), CHANNELS)
        return above + above + window_row(source, place, CHANNELS)
    else:
        return (place[0],)  # a placeholder that a loop can carry


@triton.jit
def slide_window(
    window: tl.tuple,
    source: tl.tuple,
    place: tl.tuple,
    CHANNELS: tl.constexpr,
    ROLLING: tl.constexpr,
) -> tl.tuple:
    if ROLLING:
        return window[3:] + window_row(source, moved(place, 1, 0), CHANNELS)
    else:
        return window


@triton.jit
def folded_dots(
    folded: tl.tensor, window: tl.tuple, place: tl.tuple, output: tl.tensor, used: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """The window times rows of the folded weight. Taps go four abreast: each dot costs a wait and a load."""
    BLOCK_C: tl.constexpr = window[0].shape[1]
    PITCH: tl.constexpr = 9 * BLOCK_C + 16
    biases = load_tile(folded, output, used, tl.arange(9 * BLOCK_C, PITCH), PITCH)
    # The zero padding comes after the norm, so only the taps inside the image carry its bias.
    tap = tl.arange(0, 16)[None, :]
    lanes = (place[0], place[1], place[2], place[3][:, None], place[4][:, None], place[5], place[6])
    total = dot(is_inside(moved(lanes, tap // 3 - 1, tap % 3 - 1)).to(tl.float32), tl.trans(biases), None, PRECISION)
    for t in tl.static_range(0, 8, 4):
        four = side_by_side(side_by_side(window[t], window[t + 1]), side_by_side(window[t + 2], window[t + 3]))
        weights = load_tile(folded, output, used, tl.arange(t * BLOCK_C, (t + 4) * BLOCK_C), PITCH)
        total = dot(four, tl.trans(weights), total, PRECISION)
    ninth = load_tile(folded, output, used, tl.arange(8 * BLOCK_C, 9 * BLOCK_C), PITCH)
    return dot(window[8], tl.trans(ninth), total, PRECISION)


@triton.jit
def dconv(
    source: tl.tuple,
    window: tl.tuple,
    place: tl.tuple,
    group: tl.tensor,
    within: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    ROLLING: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The channels `within` one group of the result, at `place`, in fp32."""
    if ROLLING:
        return folded_dots(source[1], window, place, group * PADDED + within, within < PADDED, PRECISION)
    else:
        OUTPUTS: tl.constexpr = GROUPS * PADDED
        hidden, taps = source[0] + group * PADDED, source[1] + group * PADDED
        total = tl.zeros((place[3].shape[0], within.shape[0]), tl.float32)
        for i in range(3):
            for j in tl.static_range(3):
                values = load_pixels(hidden, pixels(moved(place, i - 1, j - 1)), within, PADDED, OUTPUTS)
                total += widen(values) * tl.load(taps + (i * 3 + j) * OUTPUTS + within)[None, :]
        return total


@triton.jit
def dconv_pair(
    source: tl.tuple,
    window: tl.tuple,
    place: tl.tuple,
    group: tl.tensor,
    other: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    ROLLING: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """`dconv` of `BLOCK` channels from `first` on, in two groups. Rolling, they share their dots."""
    if ROLLING:
        lane = tl.arange(0, 2 * BLOCK)
        within = first + lane % BLOCK
        output = tl.where(lane < BLOCK, group, other) * PADDED + within
        return halves(folded_dots(source[1], window, place, output, within < PADDED, PRECISION))
    else:
        within = first + tl.arange(0, BLOCK)
        return (
            dconv(source, window, place, group, within, GROUPS, PADDED, ROLLING, PRECISION),
            dconv(source, window, place, other, within, GROUPS, PADDED, ROLLING, PRECISION),
        )


@triton.jit
def unpadded(output: tl.tensor, GROUPS: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """For padded outputs: which they are in the stored weights, and whether they are there at all."""
    return output // PADDED * GROUP + output % PADDED, (output % PADDED < GROUP) & (output < GROUPS * PADDED)


@kernel
def dconv_fold_kernel(
    pointwise: tl.tensor,  # [GROUPS * GROUP, CHANNELS]
    depthwise: tl.tensor,  # [GROUPS * GROUP, 9]
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    folded: tl.tensor,  # [GROUPS * PADDED, 9 * BLOCK_C + 16]: each tap's weights, then each tap's share of the bias
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    output, channel, tap = tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, BLOCK_C), tl.program_id(1)
    stored, real = unpadded(output, GROUPS, GROUP, PADDED)
    factor = tl.load(depthwise + stored * 9 + tap, mask=real & (tap < 9), other=0.0).to(tl.float32)
    product = load_tile(pointwise, stored, real, channel, CHANNELS).to(tl.float32) * factor[:, None]
    rows = folded + output * (9 * BLOCK_C + 16)
    weights = product * load_vector(norm_weight, channel, CHANNELS)
    tl.store(rows[:, None] + tap * BLOCK_C + channel[None, :], weights, mask=tap < 9)
    tl.store(rows + 9 * BLOCK_C + tap, tl.sum(product * load_vector(norm_bias, channel, CHANNELS), 1))


@kernel
def dconv_pointwise_kernel(
    x: tl.tensor,  # [PARTS, count, CHANNELS]
    norm_weight: tl.tensor,  # or None, for no norm
    bias: tl.tensor,  # the norm's, or with no norm one to add to `x`, or None
    pointwise: tl.tensor,
    depthwise: tl.tensor,
    hidden: tl.tensor,  # [count, GROUPS * PADDED]
    taps: tl.tensor,  # [9, GROUPS * PADDED] and `SLACK` zeros: `depthwise` in fp32, for vector loads with no mask
    normed: tl.tensor,  # [count, CHANNELS]: the 1 x 1 convolution's input, or None
    count: int,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_O: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = GROUPS * PADDED
    pixel, channel = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_C)
    values = load_tile(x, pixel, pixel < count, channel, CHANNELS)
    if norm_weight is not None:
        values = standardise(values, CHANNELS) * load_vector(norm_weight, channel, CHANNELS)
    if PARTS > 1:
        for part in range(1, PARTS):
            values += load_tile(x, tl.cast(part, tl.int64) * count + pixel, pixel < count, channel, CHANNELS)
    if bias is not None:
        values += load_vector(bias, channel, CHANNELS)
    values = values.to(hidden.dtype.element_ty)
    if normed is not None:
        store_tile(values, normed, pixel, pixel < count, channel, CHANNELS)
    for first in range(0, OUTPUTS, BLOCK_O):
        output = first + tl.arange(0, BLOCK_O)
        stored, real = unpadded(output, GROUPS, GROUP, PADDED)
        weights = tl.trans(load_tile(pointwise, stored, real, channel, CHANNELS))
        store_tile(dot(values, weights, None, PRECISION), hidden, pixel, pixel < count, output, OUTPUTS)
    if tl.program_id(0) == 0:
        for first in range(0, 9 * OUTPUTS + SLACK, 512):
            index = first + tl.arange(0, 512)
            source, there = unpadded(index % OUTPUTS, GROUPS, GROUP, PADDED)
            tap = tl.load(depthwise + source * 9 + index // OUTPUTS, mask=there & (index < 9 * OUTPUTS), other=0.0)
            tl.store(taps + index, tap, mask=index < 9 * OUTPUTS + SLACK)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor


class Source(NamedTuple):
    """What a kernel needs to call `dconv`: x and the folded weight if rolling, and else `hidden` and `taps`."""

    values: Tensor
    filters: Tensor
    rolling: bool = False
    normed: Tensor | None = None

    def part(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """The two tensors for the padded outputs from `first` to `end` alone, whose first group is then number 0."""
        if self.rolling:
            return self.values, self.filters[first:end]
        return self.values[:, first:end], self.filters[first:]


def rolls(x: Tensor, pointwise: Tensor) -> bool:
    """Nine tiles of a wider or fp32 map do not fit in registers."""
    return x.shape[1] <= 32 and pointwise.element_size() == 2


class Dconv:
    """One Dconv on maps of `shape`. Its dots run in the dtype of `pointwise`."""

    def __init__(self, shape: tuple[int, ...], pointwise: Tensor, depthwise: Tensor, groups: int) -> None:
        self.shape, (self.pointwise, self.depthwise) = shape, dense(pointwise, depthwise)
        group = pointwise.shape[0] // groups
        padded = cdiv(group, 8) * 8  # whole 128-bit loads
        self.outputs = groups * padded
        self.sizes = {"CHANNELS": shape[1], "GROUPS": groups, "GROUP": group, "PADDED": padded}
        self.block_c, self.precision = block(shape[1]), precision(pointwise)

    def new_map(self, channels: int) -> Tensor:
        return new_map(self.pointwise, self.shape[0], channels, *self.shape[2:])

    def source(self, x: Tensor, norm: Norm) -> Source:
        """The faster route for a forward pass."""
        if not rolls(x, self.pointwise):
            return self.stored(x, *norm)
        folded = self.pointwise.new_empty(self.outputs, 9 * self.block_c + 16)  # made on every call: never stale
        launch(
            dconv_fold_kernel, (self.outputs // 8, 16), self.pointwise, self.depthwise, *dense(*norm), folded,
            BLOCK_C=self.block_c, **self.sizes,
        )  # fmt: skip
        return Source(x, folded, rolling=True)

    def stored(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, parts: int = 1, keep: bool = False
    ) -> Source:
        """The stored route. `x` may be `parts` partial sums, and `keep` also stores the 1 x 1 convolution's input."""
        batch, channels, height, width = self.shape
        hidden, taps = self.new_map(self.outputs), new_sums(x, 9 * self.outputs + SLACK.value)
        normed = self.new_map(channels) if keep else None
        weight, bias = (None if vector is None else vector.contiguous() for vector in (weight, bias))
        count, tile = batch * height * width, 16384 // self.pointwise.element_size() // self.block_c
        block_p = block(tile, 128 if parts == 1 else 32)
        launch(
            dconv_pointwise_kernel, (cdiv(count, block_p),),
            x, weight, bias, self.pointwise, self.depthwise, hidden, taps, normed, count, PARTS=parts,
            BLOCK_C=self.block_c, BLOCK_P=block_p, BLOCK_O=block(min(tile, self.outputs), 64),
            PRECISION=self.precision, **self.sizes,
        )  # fmt: skip
        return Source(hidden, taps, normed=normed)

    def sweep(self, block_p: int, *, rolling: bool = False, programs_each: int | None = None) -> "Sweep":
        """Tiles of `block_p` pixels. A sweep that sums has `programs_each` programs on each, and runs for longer."""
        batch, _, height, width = self.shape
        tile_w = 64 if rolling else 16
        across, tiles_down = cdiv(width, tile_w), cdiv(height, block_p // tile_w)
        if rolling or programs_each is not None:
            steps = cdiv(tiles_down, splits(tiles_down, batch * across * (programs_each or 1)))
            steps = max(steps, min(4, tiles_down)) if rolling else steps  # opening a window costs two rows
        else:
            steps = 1
        settings = {"BLOCK_P": block_p, "TILE_W": tile_w, "PRECISION": self.precision, **self.sizes}
        return Sweep(across * cdiv(tiles_down, steps), (height, width, steps), settings)


class Sweep(NamedTuple):
    """How programs cover a map: how many for each image, the run-time sizes, and the constexprs."""

    programs: int
    sizes: tuple[int, int, int]
    settings: dict[str, Any]
