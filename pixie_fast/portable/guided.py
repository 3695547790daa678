"""Retinexformer's illumination-guided attention, in MDTA's two sweeps."""

import torch
from torch import Tensor

from ..core.layout import channels_last
from ..reference.functional import GuidedWeights
from .denoise import mixed, mixing, statistics
from .layers import gelu_, pointwise, prepared
from .sweep import sweep
from .tiles import Cut, Tile, cover


def guided_attention(x: Tensor, light: Tensor, weights: GuidedWeights) -> Tensor:
    def first(tile: Tile, x: Tensor, both: Tensor) -> Tensor:
        return statistics(pointwise(x, both), weights.temperature.shape[0])

    def second(tile: Tile, x: Tensor, light: Tensor, mix: Tensor, to_v: Tensor, *rest: Tensor) -> Tensor:
        v, (bias, *taps) = pointwise(x, to_v), rest
        position = tile.conv(gelu_(tile.conv(v, taps[0], groups=v.shape[1])), taps[1], groups=v.shape[1])
        return position.add_(mixed(tile.trim(v, 2) * light.to(v.dtype), mix, bias))

    x, tiles = channels_last(x), cover(x, least=2)
    both, to_v = (
        prepared(w[:, :, None, None]) for w in (torch.cat([weights.k_weight, weights.q_weight]), weights.v_weight)
    )
    sums = sweep(first, tiles, [(x, Cut(1))], [both], Cut())
    mix = mixing(sums, weights.temperature, weights.project_weight, to_v.dtype)
    cut = [(x, Cut(1, 2)), (light, Cut(1)), (mix, Cut())]
    return sweep(second, tiles, cut, [to_v, *map(prepared, weights[5:])], Cut(1))
