"""The prompt on each scale's patch grid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference
from ..core.layout import as_map, as_pixels, channels_last
from ..core.precision import autocast
from ..ops.routing import Route, route
from ..portable.layers import pointwise
from ..reference.model import patch_grids, resize
from . import plain

PROJECTION = plain.named(prompt=plain.conv(1, bias=True))


def from_tokens(model: reference.PixIE, padded: Tensor, tokens: Tensor) -> list[Tensor | None] | None:
    """A 1 x 1 convolution commutes with a resize, so the tokens are projected once for all scales.

    None if they cannot be. That goes for a computed weight too, which may differ each time that it is read.
    """
    way = route("PixIE", tokens)
    if way is Route.PLAIN or type(model.prompt) is not nn.Conv2d or not (found := plain.weights(model, PROJECTION)):
        return None
    x, eager = project(tokens, *found), way in (Route.KERNELS, Route.TILES)
    grids = patch_grids(padded)
    if way is Route.KERNELS and x.shape[2:] == grids[0] and torch.are_deterministic_algorithms_enabled():
        return [F.silu(shrunk(x, 2**s) if s else x) for s in range(len(grids))]
    return [F.silu(x if eager and x.shape[2:] == grid else resize(x, grid)) for grid in grids]


def shrunk(x: Tensor, factor: int) -> Tensor:
    """`resize` by an even factor: the mean of each cell's middle four. Deterministic `interpolate` is many gathers."""
    cells, middle = as_pixels(x).unflatten(2, (-1, factor)).unflatten(1, (-1, factor)), factor // 2
    return as_map(cells[:, :, middle - 1 : middle + 1, :, middle - 1 : middle + 1].mean((2, 4)))


def project(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A 1 x 1 convolution on the token grid."""
    way = route("DPPB", x, weight, bias)
    if way is Route.TILES and x[:, 0].numel() > 256:  # enough to repay a reorder
        return pointwise(channels_last(x), autocast(weight), autocast(bias))
    if way in (Route.KERNELS, Route.TILES):  # cuDNN would add the bias in another launch
        return as_map(F.linear(as_pixels(x), weight.flatten(1), bias))
    return F.conv2d(x if way is Route.PLAIN else channels_last(x), weight, bias)
