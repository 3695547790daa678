"""MDTA and GDFN. One sweep sums MDTA's statistics; a second applies it, and in a whole block goes on through GDFN."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import as_map, as_pixels, channels_last
from ..core.precision import residual_stream, widen, without_autocast
from ..reference.functional import L2_NORM_EPS, GDFNWeights, MDTAWeights
from .layers import gelu_, layer_norm, pointwise, prepared
from .sweep import sweep
from .tiles import Cut, Tile, cover, whole


def dconvs(tile: Tile, x: Tensor, first: Tensor, second: Tensor, parts: int) -> list[Tensor]:
    """A 1 x 1 and a depthwise convolution, as `parts` separate maps. It uses up one pixel of the halo."""
    x, padding = tile.pad(x.to(first.dtype), 1)  # there is no bias, so zeros stay zeros
    pairs = zip(first.chunk(parts), second.chunk(parts), strict=True)
    return [F.conv2d(pointwise(x, weight), taps, padding=padding, groups=taps.shape[0]) for weight, taps in pairs]


def split_qkv(weights: MDTAWeights) -> tuple[list[Tensor], list[Tensor]]:
    """Both convolutions' weights for q and k, and for v."""
    values = 2 * weights.project_weight.shape[0]
    both = prepared(weights.qkv_weight), prepared(weights.dwconv_weight)
    return [weight[:values] for weight in both], [weight[values:] for weight in both]


def statistics(qk: Tensor, heads: int) -> Tensor:
    """`[B, C, C / heads + 2]`: each head's `q k^T`, then the squared norms of q and of k."""
    qk = widen(as_pixels(qk))
    groups = qk.chunk(2 * heads, dim=3)
    grams = [(q.mT @ k).sum(1) for q, k in zip(groups[:heads], groups[heads:], strict=True)]
    squares = (qk * qk).sum(2).sum(1).unflatten(1, (2, -1)).mT
    return torch.cat([torch.cat(grams, dim=1), squares], dim=2)


def mixing(sums: Tensor, weights: MDTAWeights, dtype: torch.dtype) -> Tensor:
    """The attention and the projection as one matrix for each image, `[B, inputs, outputs]`."""
    heads = weights.temperature.shape[0]
    with without_autocast(sums):
        sums = sums.unflatten(1, (heads, -1))
        q_norm, k_norm = sums[..., -2:].clamp_min(L2_NORM_EPS**2).sqrt().chunk(2, dim=3)
        attention = torch.softmax(weights.temperature * (sums[..., :-2] / q_norm / k_norm.mT), dim=-1)
        project = widen(weights.project_weight).flatten(1).T.unflatten(0, (heads, -1))
        return (attention.mT @ project).flatten(1, 2).to(dtype)


def mixed(v: Tensor, mix: Tensor) -> Tensor:
    if v.shape[0] != 1 or v.numel() < 1 << 16:
        return as_map((as_pixels(v).flatten(1, 2) @ mix).unflatten(1, v.shape[2:]))
    return pointwise(v, mix[0].T[:, :, None, None])


def mdta(x: Tensor, weights: MDTAWeights) -> Tensor:
    """On a map that is small enough to keep q, k and v."""
    first, second = prepared(weights.qkv_weight), prepared(weights.dwconv_weight)
    with without_autocast(x):
        qk, v = dconvs(whole(x), x, first, second, 1)[0].tensor_split([2 * x.shape[1]], dim=1)
        return mixed(v, mixing(statistics(qk, weights.temperature.shape[0]), weights, v.dtype))


def attention_step(
    tile: Tile, x: Tensor, mix: Tensor, weight: Tensor, bias: Tensor, first: Tensor, second: Tensor
) -> Tensor:
    return tile.trim(x, 1) + mixed(dconvs(tile, layer_norm(x, weight, bias), first, second, 1)[0], mix)


def gdfn_step(
    tile: Tile, x: Tensor, weight: Tensor, bias: Tensor, first: Tensor, second: Tensor, project: Tensor
) -> Tensor:
    a, b = dconvs(tile, layer_norm(x, weight, bias), first, second, 2)
    return tile.trim(x, 1) + pointwise(gelu_(a) * b if torch.is_grad_enabled() else gelu_(a).mul_(b), project)


def layer_norm_gdfn(x: Tensor, weight: Tensor, bias: Tensor, weights: GDFNWeights) -> Tensor:
    x = channels_last(residual_stream(x))
    return sweep(gdfn_step, cover(x), [(x, Cut(1, 1))], [weight, bias, *map(prepared, weights)], Cut(1))


def first_sweep(
    x: Tensor, tiles: list[Tile], weight: Tensor, bias: Tensor, weights: MDTAWeights
) -> tuple[Tensor, list[Tensor]]:
    """What `attention_step` needs: the mixing matrices, and the weights."""

    def step(tile: Tile, x: Tensor, weight: Tensor, bias: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return statistics(dconvs(tile, layer_norm(x, weight, bias), first, second, 1)[0], weights.temperature.shape[0])

    qk, v = split_qkv(weights)
    sums = sweep(step, tiles, [(x, Cut(1, 1))], [weight, bias, *qk], Cut())
    return mixing(sums, weights, v[0].dtype), [weight, bias, *v]


def layer_norm_mdta(x: Tensor, weight: Tensor, bias: Tensor, weights: MDTAWeights) -> Tensor:
    x = channels_last(residual_stream(x))
    if len(tiles := cover(x)) == 1:
        return x + mdta(layer_norm(x, weight, bias), weights)
    mix, shared = first_sweep(x, tiles, weight, bias, weights)
    return sweep(attention_step, tiles, [(x, Cut(1, 1)), (mix, Cut())], shared, Cut(1))


def denoising_block(
    x: Tensor, attention: tuple[Tensor, Tensor, MDTAWeights], ffn: tuple[Tensor, Tensor, GDFNWeights]
) -> Tensor:
    """Both halves, each given as its op's arguments. The map between them is never whole."""

    def step(tile: Tile, x: Tensor, mix: Tensor, *weights: Tensor) -> Tensor:
        return gdfn_step(tile, attention_step(tile, x, mix, *weights[:4]), *weights[4:])

    x = channels_last(residual_stream(x))
    if len(tiles := cover(x, least=2)) == 1:
        return layer_norm_gdfn(layer_norm_mdta(x, *attention), *ffn)
    mix, shared = first_sweep(x, tiles, *attention)
    shared += [*ffn[:2], *map(prepared, ffn[2])]
    return sweep(step, tiles, [(x, Cut(1, 2)), (mix, Cut())], shared, Cut(1))
