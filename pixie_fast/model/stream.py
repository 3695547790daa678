"""The stem and the cross-scale denoising stream (equations 1 and 2)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..core.layout import as_map, as_pixels, channels_last
from ..core.private import as_own_matrix
from ..ops import convolutions
from ..ops.routing import ON_KERNELS, Route, route
from ..portable.layers import pointwise, prepared
from ..portable.sweep import sweep
from ..portable.tiles import Cut, Tile, for_inference
from ..reference.model import Down, shuffle
from . import blocks, folds, plain

LARGE = 4_000_000  # on the kernels, a batch of this many pixels trades some speed for memory
DOWN, MERGE = plain.conv(3, kind=Down)[()], plain.conv(1)[()]
WHOLE_BLOCK = plain.layer(blocks.DenoisingBlock) | blocks.BOTH_HALVES


def is_large(x: Tensor) -> bool:
    return x.shape[0] * x.shape[2] * x.shape[3] > LARGE


def stem(layer: nn.Module, padded: Tensor) -> Tensor:
    return layer(padded if route("PixIE", padded) is Route.PLAIN else channels_last(padded))


def denoise_(maps: list[Tensor], scales: Sequence[Any]) -> None:
    """Turns a list with the stem's map into the denoised maps of all scales.

    The scales advance together, and only the list holds their maps, so that one map of each is alive.
    """
    way = route("PixIE", maps[0])
    shifts = folds.tap_shifts(maps[0]) if way in ON_KERNELS else None
    in_halves = way is Route.KERNELS and is_large(maps[0])
    for scale in scales[1:]:
        maps.append(down(way, scale, 0, maps, len(maps), shifts))
    for k, row in enumerate(zip(*[scale.denoise for scale in scales], strict=True)):
        for s, block in enumerate(row):
            if in_halves and (found := plain.weights(block, WHOLE_BLOCK)):  # frees the block's input between them
                attention, ffn = blocks.halves(found)
                maps[s] = ops.layer_norm_mdta(maps[s], *attention)
                maps[s] = ops.layer_norm_gdfn(maps[s], *ffn)
            else:
                maps[s] = block(maps[s])
            if s:
                maps[s] = down(way, scales[s], k + 1, maps, s, shifts)


def down(way: Route, scale: Any, k: int, maps: list[Tensor], s: int, shifts: Any) -> Tensor:
    """Entry `k` of scale `s`'s stream: `down` of the finer map, merged with the scale's own if there is one yet."""
    finer, own = maps[s - 1], maps[s] if k else None
    plan: plain.Plan = {("down", str(k)): DOWN}
    if own is not None:
        plan["merge", str(k - 1)] = MERGE
    if way not in (*ON_KERNELS, Route.TILES) or not (found := plain.weights(scale, plan, finer)):
        x = scale.down[k](finer)
        return x if own is None else scale.merge[k - 1](torch.cat([own, x], dim=1))
    if own is None:
        return down_in_tiles(finer, *found) if way is Route.TILES else down_on_kernels(way, maps, s, found[0], shifts)
    keep, other = found[1].flatten(1).split([own.shape[1], 4 * found[0].shape[0]], dim=1)
    if way is Route.TILES:
        return merge_in_tiles(finer, own, found[0], keep, other)
    return merge_on_kernels(down_on_kernels(way, maps, s, found[0], shifts, other), own, keep, way)


def down_on_kernels(
    way: Route, maps: list[Tensor], s: int, weight: Tensor, shifts: Tensor, then: Tensor | None = None
) -> Tensor:
    """One convolution, which does 16 multiply-adds for every 9. The finer map's next reader gets it through `Down`."""
    finer, weight = maps[s - 1], folds.unshuffled(weight, shifts, then)
    if way is not Route.KERNELS or not finer.requires_grad or finer.dtype != weight.dtype:
        return F.conv2d(finer, weight, stride=2, padding=1)
    maps[s - 1], x = convolutions.Down.apply(finer, weight)
    return x


def merge_on_kernels(x: Tensor, own: Tensor, keep: Tensor, way: Route) -> Tensor:
    """Adds the half of `merge` that reads `own`. It may overwrite `x`."""
    if way is Route.COMPILED_KERNELS:
        return x + F.conv2d(own, keep[:, :, None, None])
    pixels = as_pixels(x)
    rows = as_own_matrix(pixels) if x.requires_grad else pixels.flatten(0, 2)
    merged = rows.addmm_(as_pixels(own).flatten(0, 2).to(x.dtype), keep.T.to(x.dtype))
    return as_map(merged.view(pixels.shape))


def down_in_tiles(finer: Tensor, weight: Tensor) -> Tensor:
    def step(tile: Tile, finer: Tensor, weight: Tensor) -> Tensor:
        return shuffle(tile.conv(finer, weight), -2)

    return sweep(step, for_inference(finer, 2), [(finer, Cut(2, 1))], [prepared(weight)], Cut(1))


def merge_in_tiles(finer: Tensor, own: Tensor, weight: Tensor, keep: Tensor, other: Tensor) -> Tensor:
    """The unshuffle, and the half of `merge` that reads it, are a 2 x 2 convolution of stride 2."""

    def step(tile: Tile, finer: Tensor, own: Tensor, weight: Tensor, keep: Tensor, other: Tensor) -> Tensor:
        return F.conv2d(tile.conv(finer, weight), other, stride=2).add_(pointwise(own, keep))

    shared = [prepared(w) for w in (weight, keep[:, :, None, None], other.unflatten(1, (-1, 2, 2)))]
    return sweep(step, for_inference(finer, 2), [(finer, Cut(2, 1)), (own, Cut(1))], shared, Cut(1))
