"""The multi-receptive-field pixel embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..core.layout import channels_last
from ..core.precision import autocast
from ..ops.routing import ON_KERNELS, Route, route
from ..portable.layers import pointwise, prepared
from ..portable.sweep import sweep
from ..portable.tiles import Cut, Tile, for_inference, whole
from ..portable.winograd import Dense, pays
from . import folds, plain
from .plain import conv

LAYERS = plain.named(
    conv1=conv(1, bias=True), conv3=conv(3, bias=True), conv5=conv(5, bias=True), mix=conv(1, bias=True)
)


class MRPE(reference.MRPE):
    def forward(self, x: Tensor) -> Tensor:
        way = route("MRPE", x)
        if way not in (*ON_KERNELS, Route.TILES) or x.dim() != 4 or not (found := plain.weights(self, LAYERS)):
            return super().forward(x)
        return (in_tiles if way is Route.TILES else on_kernels)(channels_last(autocast(x)), found)


def on_kernels(x: Tensor, weights: list[Tensor]) -> Tensor:
    """Folded, MRPE does 25 multiply-adds for every 14. That pays on tensor cores, where it saves four passes."""
    return F.conv2d(x, *folds.embedding(weights), padding=2)


def in_tiles(x: Tensor, weights: list[Tensor]) -> Tensor:
    """Winograd's method does the folded 25 multiply-adds in 4. Without it, the branches' 14 are fewer."""
    if pays(x, (folded := folds.embedding(weights))[0]):
        return Dense()(whole(x), x, *folded)

    def step(tile: Tile, x: Tensor, *weights: Tensor) -> Tensor:
        branches = [
            pointwise(tile.trim(x, 2), *weights[:2]),
            tile.conv(tile.trim(x, 1), weights[2], weights[3]),
            tile.conv(x, weights[4], weights[5]),
        ]
        return pointwise(torch.cat(branches, dim=1), *weights[6:])

    return sweep(step, for_inference(x, 1), [(x, Cut(1, 2))], [*map(prepared, weights)], Cut(1))
