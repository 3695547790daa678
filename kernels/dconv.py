"""Restormer's "Dconv": LayerNorm, a 1 x 1 convolution, then a depthwise 3 x 3. MDTA and GDFN both start with it.

This is its *stored* route, for any width and dtype: one kernel stores the 1 x 1 convolution's result, and its consumers
run the depthwise one as they load. On a *wide* map, cuDNN does the 1 x 1. planar.py has the route that stores nothing.

The outputs come in groups (a head's q, k or v; GDFN's two halves), each padded with zeros to `PADDED` channels.
Ungated, GDFN has one group, and a GELU between the two convolutions.

The depthwise weight has `TAPS` values for each output: nine, and then its bias and the 1 x 1's, if they have any.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from ..core.precision import without_autocast
from ..reference.functional import LAYER_NORM_EPS
from .common.activations import gelu, rms_normalise
from .common.launch import block, cdiv, dense, kernel, launch, new_sums, precision, settings, splits
from .common.places import moved, pixels
from .common.thirds import standardise
from .common.tiles import dot, load_pixels, load_tile, load_vector, store_tile, widen
from .layer_norm import layer_norm

EPS = tl.constexpr(LAYER_NORM_EPS)
SLACK = tl.constexpr(256)  # the most by which a tile overhangs its group
BIAS, FIRST_BIAS = tl.constexpr(9), tl.constexpr(10)  # among the taps
POINTWISE = (1, 1), (0, 0), (1, 1), False, (0, 0), 1  # a 1 x 1 convolution's geometry, as ATen takes it
TILE_W = 16
WIDE = 128  # past this many channels, a tile of pixels with all of them is too short to share a weight well


@triton.jit
def standardised(x: tl.tensor, CHANNELS: tl.constexpr, CENTRED: tl.constexpr) -> tl.tensor:
    """LayerNorm before its weight and bias, in fp32."""
    channel = tl.arange(0, x.shape[1])
    if x.dtype != tl.float32 and CHANNELS <= 64 and CENTRED:
        # A matrix of small integers centres exactly, and leaves the tile in the layout that the next dot needs.
        real = (channel < CHANNELS)[None, :]
        centring = tl.where(real, tl.where(channel[:, None] == channel[None, :], CHANNELS - 1.0, -1.0), 0.0)
        return rms_normalise(tl.dot(x, centring.to(x.dtype)), EPS * CHANNELS * CHANNELS, CHANNELS)[0]
    else:
        return standardise((x.to(tl.float32),), EPS, CHANNELS, CENTRED)[0][0]


@triton.jit
def dconv(
    source: tl.tuple,
    place: tl.tuple,
    group: tl.tensor,
    within: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The channels `within` one group of the result, at `place`, in fp32. `source` is `hidden` and `taps`."""
    OUTPUTS: tl.constexpr = GROUPS * PADDED
    hidden, taps = source[0] + group * PADDED, source[1] + group * PADDED
    total = tl.zeros((place[3].shape[0], within.shape[0]), tl.float32)
    if TAPS > BIAS:
        total += load_vector(taps + BIAS * OUTPUTS, within, PADDED)
    for i in range(3):
        for j in tl.static_range(3):
            values = load_pixels(hidden, pixels(moved(place, i - 1, j - 1)), within, PADDED, OUTPUTS)
            total += widen(values) * tl.load(taps + (i * 3 + j) * OUTPUTS + within)[None, :]
    return total


@triton.jit
def unpadded(output: tl.tensor, GROUPS: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """For padded outputs: which they are in the stored weights, and whether they are there at all."""
    return output // PADDED * GROUP + output % PADDED, (output % PADDED < GROUP) & (output < GROUPS * PADDED)


@triton.jit
def store_taps(
    depthwise: tl.tensor,
    taps: tl.tensor,
    index: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = GROUPS * PADDED
    stored, real = unpadded(index % OUTPUTS, GROUPS, GROUP, PADDED)
    tap = tl.load(depthwise + stored * TAPS + index // OUTPUTS, mask=real & (index < TAPS * OUTPUTS), other=0.0)
    tl.store(taps + index, tap, mask=index < TAPS * OUTPUTS + SLACK)


@kernel
def dconv_pointwise_kernel(
    x: tl.tensor,  # [PARTS, count, CHANNELS]
    norm_weight: tl.tensor,  # or None, for no norm
    bias: tl.tensor,  # the norm's, or with no norm one to add to `x`, or None
    pointwise: tl.tensor,
    depthwise: tl.tensor,
    hidden: tl.tensor,  # [count, GROUPS * PADDED]
    taps: tl.tensor,  # [TAPS, GROUPS * PADDED] and `SLACK` zeros: `depthwise` in fp32, for loads with no mask
    normed: tl.tensor,  # [count, CHANNELS]: the 1 x 1 convolution's input, or None
    count: int,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_O: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = GROUPS * PADDED
    pixel, channel = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_C)
    values = load_tile(x, pixel, pixel < count, channel, CHANNELS)
    if norm_weight is not None:
        values = standardised(values, CHANNELS, bias is not None) * load_vector(norm_weight, channel, CHANNELS)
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
        result = dot(values, weights, None, PRECISION)
        if TAPS > BIAS:
            result += widen(tl.load(depthwise + stored * TAPS + FIRST_BIAS, mask=real, other=0.0))[None, :]
        if GROUPS == 1:
            result = gelu(result, weights.dtype)[0]
        store_tile(result, hidden, pixel, pixel < count, output, OUTPUTS)
    if tl.program_id(0) == 0:
        for first in range(0, TAPS * OUTPUTS + SLACK, 512):
            store_taps(depthwise, taps, first + tl.arange(0, 512), GROUPS, GROUP, PADDED, TAPS)


@kernel
def dconv_weights_kernel(
    pointwise: tl.tensor,
    depthwise: tl.tensor,
    padded: tl.tensor,  # [GROUPS * PADDED, CHANNELS]: `pointwise`
    taps: tl.tensor,  # as above
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    stored, real = unpadded(index // CHANNELS, GROUPS, GROUP, PADDED)
    weights = tl.load(pointwise + stored * CHANNELS + index % CHANNELS, mask=real, other=0.0)
    tl.store(padded + index, weights, mask=index < GROUPS * PADDED * CHANNELS)
    store_taps(depthwise, taps, index, GROUPS, GROUP, PADDED, TAPS)


def count_taps(depthwise: Tensor) -> int:
    return depthwise.numel() // depthwise.shape[0]


class Frame(NamedTuple):
    """What may surround an MDTA or a GDFN: a LayerNorm before it, and a bias and a residual after it."""

    weight: Tensor | None = None  # of the norm, if there is one
    bias: Tensor | None = None  # None in a bias-free norm
    last_bias: Tensor | None = None
    residual: bool = False

    def normed(self, x: Tensor, like: Tensor) -> Tensor:
        """A channels-last map through the norm, in the dtype of `like`."""
        if self.weight is None:
            return x.to(like.dtype)
        return layer_norm(x, self.weight, self.bias, EPS.value, new_map(like, *x.shape))

    def ending(self, x: Tensor, like: Tensor) -> tuple[Any, Tensor | None, Tensor]:
        """What a last kernel adds, the bias and the map; and its result, which otherwise has the dtype of `like`."""
        bias = None if self.last_bias is None else self.last_bias.contiguous()
        return (bias, x, new_map(x)) if self.residual else (bias, None, new_map(like, *x.shape))


BARE = Frame()


class Source(NamedTuple):
    """What `dconv_pointwise_kernel` stores."""

    hidden: Tensor
    taps: Tensor
    normed: Tensor | None
    padded: Tensor | None = None  # the weight, where cuDNN multiplied by it
    before_gelu: Tensor | None = None  # and its result, where `hidden` is not that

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
        taps = count_taps(depthwise)
        self.sizes = {"CHANNELS": shape[1], "GROUPS": groups, "GROUP": group, "PADDED": padded, "TAPS": taps}
        self.block_c, self.precision = block(shape[1]), precision(pointwise)

    def new_map(self, channels: int) -> Tensor:
        return new_map(self.pointwise, self.shape[0], channels, *self.shape[2:])

    def new_taps(self) -> Tensor:
        return new_sums(self.pointwise, self.sizes["TAPS"] * self.outputs + SLACK.value)

    def source(self, x: Tensor, frame: Frame, backward: bool = False) -> Source:
        """Of a channels-last map. Ungated, backward needs the map before the GELU, which only cuDNN's way keeps."""
        if self.shape[1] > WIDE or (backward and self.sizes["GROUPS"] == 1):
            return self.by_cudnn(frame.normed(x, self.pointwise), backward)
        if frame.weight is None:
            return self.stored(x := x.to(self.pointwise.dtype))._replace(normed=x)
        return self.stored(x, frame.weight, frame.bias, keep=backward)

    def by_cudnn(self, normed: Tensor, keep: bool) -> Source:
        padded, taps = new_map(self.pointwise, self.outputs, self.shape[1], 1, 1), self.new_taps()
        config = settings("dconv_weights", padded)
        launch(
            dconv_weights_kernel, (cdiv(max(padded.numel(), taps.numel()), config["BLOCK"]),),
            self.pointwise, self.depthwise, padded, taps, **self.sizes, **config,
        )  # fmt: skip
        biases = taps[FIRST_BIAS.value * self.outputs : -SLACK.value]
        with without_autocast(normed):
            result = torch.convolution(normed, padded, biases.to(padded.dtype) if len(biases) else None, *POINTWISE)
        result = channels_last(result)
        if self.sizes["GROUPS"] == 1:
            return Source(F.gelu(result), taps, *(normed, padded, result) if keep else (None,))
        return Source(result, taps, normed if keep else None, padded)

    def stored(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, parts: int = 1, keep: bool = False
    ) -> Source:
        """`x` may be `parts` partial sums, and `keep` also stores the 1 x 1 convolution's input."""
        batch, channels, height, width = self.shape
        hidden, taps = self.new_map(self.outputs), self.new_taps()
        normed = self.new_map(channels) if keep else None
        count, config = batch * height * width, settings("dconv_pointwise", self.pointwise, channels)
        config["BLOCK_P"] = block(config["BLOCK_P"], config["BLOCK_P"] if parts == 1 else 32)
        config["BLOCK_O"] = block(self.outputs, config["BLOCK_O"])
        launch(
            dconv_pointwise_kernel, (cdiv(count, config["BLOCK_P"]),),
            x, *dense(weight, bias), self.pointwise, self.depthwise, hidden, taps, normed, count,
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
