"""The residual, from each scale's refined map: `up`, the concatenation and `fusion`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops, reference
from ..core.layout import as_map
from ..core.precision import autocast
from ..ops import convolutions
from ..ops.routing import Route, route
from ..portable.layers import gelu_, prepared
from ..portable.sweep import sweep
from ..portable.tiles import Cut, Tile, for_inference, whole
from ..portable.winograd import Dense
from ..reference.model import SCALES, Up, shuffle
from . import folds, plain
from .plain import conv, layer, named
from .stream import is_large

CELL = 2 ** (SCALES - 1)  # a pixel of the coarsest scale
LAYERS = named(
    **{"scales.0.up": layer(nn.Identity), "scales.1.up": conv(3, kind=Up), "scales.2.up": conv(3, kind=Up)},
    fusion=layer(reference.Fusion) | named(conv1=conv(3, bias=True), conv2=conv(3, bias=True)),
)


def residual(model: reference.PixIE, scales: Sequence[Any], maps: list[Tensor], size: Sequence[int]) -> Tensor:
    """It is right over `size`, the image's rows and columns before padding."""
    way = route("PixIE", *maps)
    fused = way in (Route.KERNELS, Route.TILES) and [getattr(x.up, "factor", 1) for x in scales] == [1, 2, 4]
    if not fused or not (found := plain.weights(model, LAYERS)):
        return model.fusion([scale.up(x) for scale, x in zip(scales, maps, strict=True)])
    ups = [autocast(folds.by_sub_pixel(found[0], 2)), autocast(folds.by_sub_pixel(found[1], 4))]
    if way is Route.KERNELS:
        return on_kernels(maps, ups, *found[2:])
    rows, columns = (math.ceil((side + 2) / CELL) + 1 for side in size)  # what `fusion` reaches, and then `up`
    return in_tiles([x[:, :, : rows * CELL >> s, : columns * CELL >> s] for s, x in enumerate(maps)], ups, *found[2:])


def on_kernels(maps: list[Tensor], ups: list[Tensor], *weights: Tensor) -> Tensor:
    def head(tile: Tile, x: Tensor, first: Tensor, first_bias: Tensor, last: Tensor, last_bias: Tensor) -> Tensor:
        if x.requires_grad and len(tiles) == 1:
            return convolutions.gelu_conv(tile.conv(x, first), first_bias, last, last_bias)
        return tile.conv(ops.bias_gelu(tile.conv(x, first), first_bias), last, last_bias)

    tiles = for_inference(maps[0], CELL) if is_large(maps[0]) else [whole(maps[0], CELL)]
    return joined(head, Tile.conv, wide_cat, tiles, maps, [*ups, *map(autocast, weights)])


def in_tiles(maps: list[Tensor], ups: list[Tensor], *weights: Tensor) -> Tensor:
    """Three outputs leave most of a CPU's vector idle, so four pixels share one."""

    def head(tile: Tile, x: Tensor, first: Tensor, first_bias: Tensor, last: Tensor, last_bias: Tensor) -> Tensor:
        return shuffle(tile.conv(gelu_(dense(tile, x, first, first_bias)), last, last_bias, stride=2), 2)

    last = folds.unshuffled(weights[2], folds.tap_shifts(weights[2])), weights[3].repeat_interleave(4)
    dense, shared = Dense(), [*ups, *map(prepared, (*weights[:2], *last))]
    return joined(head, dense, torch.cat, for_inference(maps[0], CELL), maps, shared)


def joined(
    head: Callable[..., Tensor],
    conv: Callable[..., Tensor],
    cat: Callable[..., Tensor],
    tiles: list[Tile],
    maps: list[Tensor],
    weights: list[Tensor],
) -> Tensor:
    """`head` on the three maps at full resolution, side by side. The first two weights are those of `up`."""

    def step(tile: Tile, fine: Tensor, middle: Tensor, coarse: Tensor, *weights: Tensor) -> Tensor:
        parts = [fine, conv(tile, middle, weights[0]), conv(tile, coarse, weights[1])]
        x = cat([*map(shuffled, parts, (1, 2, 4))], -1)
        del parts
        return head(tile, tile.trim(as_map(x.flatten(4, 6).flatten(1, 3)), CELL - 2), *weights[2:])

    return sweep(step, tiles, list(zip(maps, (Cut(4, 4), Cut(2, 3), Cut(1, 2)), strict=True)), weights, Cut(CELL))


def wide(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """A GPU copies a strided tensor by the element, so where it can, this makes the elements 16 bytes wide."""
    for x in tensors:
        steps = (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
        tracked = x.requires_grad and torch.is_grad_enabled()
        if x.dtype != tensors[0].dtype or tracked or x.stride(-1) != 1 or math.gcd(*steps) * x.element_size() % 16:
            return tensors
    return [x.view(torch.complex128) for x in tensors]


def wide_cat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if torch.is_grad_enabled() and any(x.requires_grad for x in parts):
        return WideCat.apply(axis, *parts)
    joined = torch.cat(list(widened := wide(parts)), axis)
    return joined if widened is parts else joined.view(parts[0].dtype)


class WideCat(torch.autograd.Function):
    """Backward copies each part's gradient once, into the layout of that part, where no later view has to copy it."""

    @staticmethod
    def forward(ctx: Any, axis: int, *parts: Tensor) -> Tensor:
        ctx.axis, ctx.likes = axis, [torch.empty_like(x, device="meta") for x in parts]
        return wide_cat(parts, axis)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [grad.new_empty_strided(x.shape, x.stride()) for x in ctx.likes]
        for pair in zip(grads, grad.split([x.shape[ctx.axis] for x in grads], ctx.axis), strict=True):
            target, source = wide(pair)
            target.copy_(source)
        return None, *grads


def shuffled(x: Tensor, factor: int) -> Tensor:
    """Channels ordered by sub-pixel, at full resolution, as a view `[B, H/4, 2, 2, W/4, 2, 2, C]`."""
    batch, channels, height, width = x.shape
    cell, channels = CELL // factor, channels // factor**2
    x = x.view(batch, factor, factor, channels, height // cell, cell, width // cell, cell)
    return x.permute(0, 4, 5, 1, 6, 7, 2, 3).reshape(batch, height // cell, 2, 2, width // cell, 2, 2, channels)
