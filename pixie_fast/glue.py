"""The model's dense convolutions, between its blocks. They run on cuDNN or oneDNN, on channels-last maps.

Under torch.compile nothing here looks at a size or returns a view of a map. The first would recompile for a new size,
and with dynamic shapes Inductor fails on a view that is saved for backward.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import folds, ops, reference
from .core.layout import as_map, as_pixels, channels_last
from .ops.dispatch import wants_triton
from .portable.layers import gelu_, pointwise, prepared
from .precision import autocast
from .reference.layers import weight_and_bias
from .reference.model import SCALES, Fusion, Up, resize, shuffle
from .sweep import sweep
from .tiles import Cut, Tile, cover, whole

CELL = 2 ** (SCALES - 1)  # a pixel of the coarsest scale
LARGE = 4_000_000  # on Triton, a batch of this many pixels trades some speed for memory


def project(x: Tensor, layer: nn.Conv2d) -> Tensor:
    """A 1 x 1 convolution on the token grid. The result is channels-last."""
    weight, bias = weight_and_bias(layer)
    if torch.compiler.is_compiling() or (not wants_triton(x) and x[:, 0].numel() > 256):  # enough to repay a reorder
        return pointwise(channels_last(x), autocast(weight), autocast(bias))
    return as_map(F.linear(as_pixels(x), weight.flatten(1), bias))  # cuDNN would add the bias in another launch


def prompt(projected: Tensor, grid: tuple[int, int]) -> Tensor:
    """A 1 x 1 convolution commutes with a resize, so the tokens are projected once for all scales."""
    fits = not torch.compiler.is_compiling() and projected.shape[2:] == grid
    return F.silu(projected if fits else resize(projected, grid))


def is_large(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.shape[0] * x.shape[2] * x.shape[3] > LARGE


def tiles(x: Tensor, cell: int, tiled: bool = True) -> list[Tile]:
    """Backward needs these maps whole, unless it repeats the convolutions, which costs more than it saves."""
    if tiled and not (torch.is_grad_enabled() and x.requires_grad):
        return cover(x, cell, least=2, weight=0.5)
    return [whole(x, cell)]


def down(finer: Tensor, scale: reference.Scale, k: int, own: Tensor | None, shifts: Tensor) -> Tensor:
    """Entry `k` of a scale's stream: `down(finer)`, merged with the scale's `own` map if there is one yet."""
    weight = cast(Tensor, scale.down[k].weight)
    keep, other = (None, None) if own is None else cast(Tensor, scale.merge[k - 1].weight).flatten(1).chunk(2, dim=1)
    if wants_triton(finer) or torch.compiler.is_compiling():  # one convolution, which does 16 multiply-adds for every 9
        x = F.conv2d(finer, folds.unshuffled(weight, shifts, other), stride=2, padding=1)
        if own is None or keep is None:
            return x
        if torch.compiler.is_compiling():
            return x + F.conv2d(own, keep[:, :, None, None])
        merged = as_pixels(x).flatten(0, 2).addmm_(as_pixels(own).flatten(0, 2), keep.T.to(x.dtype))
        return as_map(merged.view(as_pixels(x).shape))

    def alone(tile: Tile, finer: Tensor, weight: Tensor) -> Tensor:
        return shuffle(tile.conv(finer, weight), -2)

    def merge(tile: Tile, finer: Tensor, own: Tensor, weight: Tensor, keep: Tensor, other: Tensor) -> Tensor:
        """The unshuffle, and the half of `merge` that reads it, are a 2 x 2 convolution of stride 2."""
        return F.conv2d(tile.conv(finer, weight), other, stride=2).add_(pointwise(own, keep))

    if own is None or keep is None or other is None:
        return sweep(alone, tiles(finer, 2), [(finer, Cut(2, 1))], [prepared(weight)], Cut(1))
    shared = [prepared(w) for w in (weight, keep[:, :, None, None], other.unflatten(1, (-1, 2, 2)))]
    return sweep(merge, tiles(finer, 2), [(finer, Cut(2, 1)), (own, Cut(1))], shared, Cut(1))


def embed(x: Tensor, mrpe: reference.MRPE) -> Tensor:
    """Folded, MRPE does 25 multiply-adds for every 14. That pays on tensor cores, where it saves four passes."""
    x = channels_last(autocast(x))
    if wants_triton(x):
        return F.conv2d(x, *folds.embedding(mrpe), padding=2)

    def step(tile: Tile, x: Tensor, *weights: Tensor) -> Tensor:
        branches = [
            pointwise(tile.trim(x, 2), *weights[:2]),
            tile.conv(tile.trim(x, 1), weights[2], weights[3]),
            tile.conv(x, weights[4], weights[5]),
        ]
        return pointwise(torch.cat(branches, dim=1), *weights[6:])

    shared = [prepared(w) for layer in (mrpe.conv1, mrpe.conv3, mrpe.conv5, mrpe.mix) for w in weight_and_bias(layer)]
    return sweep(step, tiles(x, 1), [(x, Cut(1, 2))], shared, Cut(1))


def shuffled(x: Tensor, factor: int) -> Tensor:
    """Channels ordered by sub-pixel, at full resolution, as a view `[B, H/4, 2, 2, W/4, 2, 2, C]`."""
    batch, channels, height, width = x.shape
    cell, channels = CELL // factor, channels // factor**2
    x = x.view(batch, factor, factor, channels, height // cell, cell, width // cell, cell)
    return x.permute(0, 4, 5, 1, 6, 7, 2, 3).reshape(batch, height // cell, 2, 2, width // cell, 2, 2, channels)


def fuse_scales(maps: Sequence[Tensor], ups: Sequence[Up], fusion: Fusion, shifts: Tensor) -> Tensor:
    """The residual, from each scale's refined map: `up`, the concatenation and `fusion`."""
    if torch.compiler.is_compiling():
        return fusion([maps[0], *(up(x) for up, x in zip(ups, maps[1:], strict=True))])
    on_triton = wants_triton(maps[0])
    (first, first_bias), (last, last_bias) = weight_and_bias(fusion.conv1), weight_and_bias(fusion.conv2)
    if on_triton:
        weights = [autocast(w) for w in (first, first_bias, last, last_bias)]
    else:  # three outputs leave most of a CPU's vector idle, so four pixels share one
        weights = [
            prepared(w) for w in (first, first_bias, folds.unshuffled(last, shifts), last_bias.repeat_interleave(4))
        ]

    def step(tile: Tile, fine: Tensor, middle: Tensor, coarse: Tensor, *weights: Tensor) -> Tensor:
        up_middle, up_coarse, first, first_bias, last, last_bias = weights
        x = torch.cat(
            [shuffled(fine, 1), shuffled(tile.conv(middle, up_middle), 2), shuffled(tile.conv(coarse, up_coarse), 4)],
            -1,
        )
        x = tile.trim(as_map(x.flatten(4, 6).flatten(1, 3)), CELL - 2)
        if on_triton:
            return tile.conv(ops.bias_gelu(tile.conv(x, first), first_bias), last, last_bias)
        return shuffle(tile.conv(gelu_(tile.conv(x, first, first_bias)), last, last_bias, stride=2), 2)

    cut = list(zip(maps, (Cut(4, 4), Cut(2, 3), Cut(1, 2)), strict=True))
    shared = [*(autocast(folds.by_sub_pixel(up)) for up in ups), *weights]
    return sweep(step, tiles(maps[0], CELL, not on_triton or is_large(maps[0])), cut, shared, Cut(CELL))
