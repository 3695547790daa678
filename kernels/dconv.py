"""Restormer's "Dconv": LayerNorm, a 1 x 1 convolution, then a depthwise 3 x 3. MDTA and GDFN both start with it.

This is its *stored* route, for any width and dtype and for all of backward: one kernel stores the 1 x 1 convolution's
result, and its consumers run the depthwise one as they load. planar.py has the route that stores nothing.

The outputs come in groups (a head's q, k or v; GDFN's two halves), each padded with zeros to `PADDED` channels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import new_map
from ..reference.functional import LAYER_NORM_EPS
from .common.activations import centre, rms_normalise
from .common.launch import block, cdiv, dense, kernel, launch, new_sums, precision, settings, splits
from .common.places import moved, pixels
from .common.tiles import dot, load_pixels, load_tile, load_vector, store_tile, widen

EPS = tl.constexpr(LAYER_NORM_EPS)
SLACK = tl.constexpr(128)  # the most by which a tile overhangs its group
TILE_W = 16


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
def dconv(
    source: tl.tuple, place: tl.tuple, group: tl.tensor, within: tl.tensor, GROUPS: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """The channels `within` one group of the result, at `place`, in fp32. `source` is `hidden` and `taps`."""
    OUTPUTS: tl.constexpr = GROUPS * PADDED
    hidden, taps = source[0] + group * PADDED, source[1] + group * PADDED
    total = tl.zeros((place[3].shape[0], within.shape[0]), tl.float32)
    for i in range(3):
        for j in tl.static_range(3):
            values = load_pixels(hidden, pixels(moved(place, i - 1, j - 1)), within, PADDED, OUTPUTS)
            total += widen(values) * tl.load(taps + (i * 3 + j) * OUTPUTS + within)[None, :]
    return total


@triton.jit
def unpadded(output: tl.tensor, GROUPS: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """For padded outputs: which they are in the stored weights, and whether they are there at all."""
    return output // PADDED * GROUP + output % PADDED, (output % PADDED < GROUP) & (output < GROUPS * PADDED)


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
    """What `dconv_pointwise_kernel` stores."""

    hidden: Tensor
    taps: Tensor
    normed: Tensor | None

    def part(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """`hidden` and `taps` for the padded outputs from `first` to `end`, whose first group is then number 0."""
        return self.hidden[:, first:end], self.taps[first:]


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

    def stored(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, parts: int = 1, keep: bool = False
    ) -> Source:
        """`x` may be `parts` partial sums, and `keep` also stores the 1 x 1 convolution's input."""
        batch, channels, height, width = self.shape
        hidden, taps = self.new_map(self.outputs), new_sums(x, 9 * self.outputs + SLACK.value)
        normed = self.new_map(channels) if keep else None
        weight, bias = (None if vector is None else vector.contiguous() for vector in (weight, bias))
        count, config = batch * height * width, settings("dconv_pointwise", self.pointwise, channels)
        config["BLOCK_P"] = block(config["BLOCK_P"], config["BLOCK_P"] if parts == 1 else 32)
        config["BLOCK_O"] = block(self.outputs, config["BLOCK_O"])
        launch(
            dconv_pointwise_kernel, (cdiv(count, config["BLOCK_P"]),),
            x, weight, bias, self.pointwise, self.depthwise, hidden, taps, normed, count,
            PARTS=parts, BLOCK_C=self.block_c, PRECISION=self.precision, **self.sizes, **config,
        )  # fmt: skip
        return Source(hidden, taps, normed)

    def sweep(self, config: dict[str, Any], programs_each: int | None = None) -> "Sweep":
        """A sweep that sums has `programs_each` programs on each tile, and each of them takes many tiles."""
        batch, _, height, width = self.shape
        across, tiles_down = cdiv(width, TILE_W), cdiv(height, config["BLOCK_P"] // TILE_W)
        down = tiles_down if programs_each is None else splits(tiles_down, batch * across * programs_each, config)
        steps, sizes = cdiv(tiles_down, down), {"TILE_W": TILE_W, "PRECISION": self.precision, **self.sizes}
        return Sweep(across * cdiv(tiles_down, steps), (height, width, steps), config | sizes)


class Sweep(NamedTuple):
    """How programs cover a map: how many for each image, the run-time sizes, and all settings."""

    programs: int
    sizes: tuple[int, int, int]
    settings: dict[str, Any]
