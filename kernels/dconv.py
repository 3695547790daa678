"""Restormer's "Dconv": LayerNorm, a 1 x 1 convolution, then a depthwise 3 x 3. MDTA and GDFN both start with it.

A kernel gets tiles of its result from `dconv`, by one of two routes:

- **Rolling**, for narrow 16-bit maps. Each lane of a program walks down one column and keeps its normalised 3 x 3
  window in registers. Both convolutions are folded into nine dots, so nothing is stored.
- **Stored**, elsewhere. The folded form's work and weight reads grow as C^2, so one kernel stores the 1 x 1
  convolution's result, and `dconv` runs the depthwise one from there.

The outputs come in groups (a head's q, k or v; GDFN's two halves), each padded with zeros to `PADDED` channels.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..reference.functional import LAYER_NORM_EPS
from .activations import centre, rms_normalise
from .launch import block, cdiv, dense, kernel, launch, new_map, new_sums, precision, splits
from .tiles import dot, load_tile, load_vector, store_tile

EPS = tl.constexpr(LAYER_NORM_EPS)


@triton.jit
def program_place(
    program: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    steps: tl.tensor,
    BLOCK_P: tl.constexpr,
    TILE_W: tl.constexpr,
    ROLLING: tl.constexpr,
) -> tl.tuple:
    """A program covers `steps` tiles of one image. A *place* is (image, rows, columns, height, width) of a tile."""
    across, down = tl.cdiv(width, TILE_W), tl.cdiv(height, BLOCK_P // TILE_W * steps)
    lane = tl.arange(0, BLOCK_P)
    row = program // across % down * (BLOCK_P // TILE_W * steps) + lane // TILE_W * (steps if ROLLING else 1)
    return (program // across // down).to(tl.int64), row, program % across * TILE_W + lane % TILE_W, height, width


@triton.jit
def moved(place: tl.tuple, down: tl.tensor, right: tl.tensor) -> tl.tuple:
    return place[0], place[1] + down, place[2] + right, place[3], place[4]


@triton.jit
def stepped(place: tl.tuple, step: tl.tensor, TILE_W: tl.constexpr, ROLLING: tl.constexpr) -> tl.tuple:
    return moved(place, step * (1 if ROLLING else place[1].shape[0] // TILE_W), 0)


@triton.jit
def pixels(place: tl.tuple) -> tl.tuple:
    """The pixels' indices in a map, and which of them are inside the image."""
    image, row, column, height, width = place
    return (image * height + row) * width + column, (row >= 0) & (row < height) & (column >= 0) & (column < width)


@triton.jit
def layer_norm(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, x.shape[1])
    normed = rms_normalise(centre(x.to(tl.float32), CHANNELS), EPS, CHANNELS)[0]
    return normed * load_vector(weight, channel, CHANNELS) + load_vector(bias, channel, CHANNELS)


@triton.jit
def window_row(source: tl.tuple, place: tl.tuple, CHANNELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tuple:
    """The normalised pixels to the left of, at and to the right of `place`. The zero padding comes after the norm."""
    x, folded, norm_weight, norm_bias = source
    channel = tl.arange(0, 16 if CHANNELS <= 16 else 32)
    row = ()
    for right in tl.static_range(-1, 2):
        pixel, inside = pixels(moved(place, 0, right))
        values = load_tile(x, pixel, inside, channel, CHANNELS)
        if values.dtype != tl.float32:
            # Exact, and it hands the tile over in the tensor cores' layout, where the window can stay in registers.
            values = dot(values, (channel[:, None] == channel[None, :]).to(values.dtype), None, PRECISION)
        normed = tl.where(inside[:, None], layer_norm(values, norm_weight, norm_bias, CHANNELS), 0.0)
        row = row + (normed.to(folded.dtype.element_ty),)  # noqa: RUF005
    return row


@triton.jit
def open_window(
    source: tl.tuple, place: tl.tuple, CHANNELS: tl.constexpr, ROLLING: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """The window of the row above `place`, but for its top row, which the first `slide_window` drops."""
    if ROLLING:
        above = window_row(source, moved(place, -1, 0), CHANNELS, PRECISION)
        return above + above + window_row(source, place, CHANNELS, PRECISION)
    else:
        return (place[0],)  # a placeholder that a loop can carry


@triton.jit
def slide_window(
    window: tl.tuple,
    source: tl.tuple,
    place: tl.tuple,
    CHANNELS: tl.constexpr,
    ROLLING: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    if ROLLING:
        return window[3:] + window_row(source, moved(place, 1, 0), CHANNELS, PRECISION)
    else:
        return window


@triton.jit
def dconv(
    source: tl.tuple,
    window: tl.tuple,
    place: tl.tuple,
    group: tl.tensor,
    within: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    ROLLING: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The channels `within` one group of the result, at `place`, in fp32."""
    OUTPUTS: tl.constexpr = GROUPS * PADDED
    total = tl.zeros((place[1].shape[0], within.shape[0]), tl.float32)
    if ROLLING:
        channel = tl.arange(0, window[0].shape[1])
        for tap in tl.static_range(9):
            folded = source[1] + (tap * OUTPUTS + group * PADDED) * CHANNELS
            weights = load_tile(folded, within, within < PADDED, channel, CHANNELS)
            total = dot(window[tap], tl.trans(weights), total, PRECISION)
    else:
        hidden, taps = source[0] + group * PADDED, source[1] + group * PADDED
        for i in range(3):
            for j in tl.static_range(3):
                pixel, inside = pixels(moved(place, i - 1, j - 1))
                values = load_tile(hidden, pixel, inside, within, PADDED, OUTPUTS).to(tl.float32)
                total += values * load_vector(taps + (i * 3 + j) * OUTPUTS, within, PADDED)
    return total


@triton.jit
def unpadded(output: tl.tensor, GROUPS: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """For padded outputs: which they are in the stored weights, and whether they are there at all."""
    return output // PADDED * GROUP + output % PADDED, (output % PADDED < GROUP) & (output < GROUPS * PADDED)


@kernel
def dconv_fold_kernel(
    pointwise: tl.tensor,  # [GROUPS * GROUP, CHANNELS]
    depthwise: tl.tensor,  # [GROUPS * GROUP, 9]
    folded: tl.tensor,  # [9, GROUPS * PADDED, CHANNELS]
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    output, channel, tap = tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, BLOCK_C), tl.program_id(1)
    stored, real = unpadded(output, GROUPS, GROUP, PADDED)
    factor = tl.load(depthwise + stored * 9 + tap, mask=real, other=0.0).to(tl.float32)
    product = load_tile(pointwise, stored, real, channel, CHANNELS).to(tl.float32) * factor[:, None]
    store_tile(product, folded, tap * (GROUPS * PADDED) + output, output >= 0, channel, CHANNELS)


@kernel
def dconv_pointwise_kernel(
    x: tl.tensor,  # [PARTS, count, CHANNELS]
    norm_weight: tl.tensor,  # or None, for no norm
    bias: tl.tensor,  # the norm's, or with no norm one to add to `x`, or None
    pointwise: tl.tensor,
    depthwise: tl.tensor,
    hidden: tl.tensor,  # [count, GROUPS * PADDED]
    taps: tl.tensor,  # [9, GROUPS * PADDED]: `depthwise` in fp32, laid out for vector loads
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
    values = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for part in range(PARTS):
        values += load_tile(x, tl.cast(part, tl.int64) * count + pixel, pixel < count, channel, CHANNELS).to(tl.float32)
    if norm_weight is not None:
        values = layer_norm(values, norm_weight, bias, CHANNELS)
    elif bias is not None:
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
        for first in range(0, 9 * OUTPUTS, 512):
            index = first + tl.arange(0, 512)
            source, there = unpadded(index % OUTPUTS, GROUPS, GROUP, PADDED)
            tap = tl.load(depthwise + source * 9 + index // OUTPUTS, mask=there & (index < 9 * OUTPUTS), other=0.0)
            tl.store(taps + index, tap, mask=index < 9 * OUTPUTS)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor


@dataclass
class Source:
    """What a kernel needs to call `dconv`. `tensors` is (x, folded, *norm) if rolling, and else (hidden, taps, ...)."""

    tensors: tuple[Tensor | None, ...]
    rolling: bool = False
    normed: Tensor | None = None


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
        folded = self.pointwise.new_empty(9, self.outputs, self.shape[1])  # made on every call, so it is never stale
        launch(
            dconv_fold_kernel, (self.outputs // 8, 9), self.pointwise, self.depthwise, folded,
            BLOCK_C=self.block_c, **self.sizes,
        )  # fmt: skip
        return Source((x, folded, *dense(*norm)), rolling=True)

    def stored(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, parts: int = 1, keep: bool = False
    ) -> Source:
        """The stored route. `x` may be `parts` partial sums, and `keep` also stores the 1 x 1 convolution's input."""
        batch, channels, height, width = self.shape
        hidden, taps = self.new_map(self.outputs), new_sums(x, 9, self.outputs)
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
        return Source((hidden, taps, None, None), normed=normed)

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
