"""MDTA and GDFN. One sweep sums MDTA's statistics; a second applies it, and in a whole block goes on through GDFN."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.halves import Half
from ..core.layout import as_map, as_pixels, channels_last
from ..core.precision import residual_stream, widen, without_autocast
from ..reference.functional import L2_NORM_EPS, MDTAWeights
from .layers import gelu_, layer_norm, pointwise, prepared
from .sweep import sweep
from .tiles import Cut, Tile, cover, whole

Step = Callable[..., Tensor]

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
DCONV = 6  # tensors: the weight and the bias of the norm, of the 1 x 1 convolution and of the depthwise one


def dconv_tensors(half: Half, outputs: slice = slice(None)) -> list[Any]:
    convolutions = half.weights[0], half.tensors[-3], half.weights[1], half.tensors[-2]
    return [half.weight, half.bias, *(None if x is None else prepared(x[outputs]) for x in convolutions)]


def last_bias(half: Half) -> Tensor | None:
    return None if half.biases is None else prepared(half.biases.project_bias)


def gdfn_tensors(half: Half) -> list[Any]:
    """With zeros that fill the hidden maps' last vector, so that each pixel starts on a whole one."""
    tensors, project = dconv_tensors(half), half.weights[-1]
    hidden = project.shape[1]
    if project.is_cpu and (missing := -hidden % LANES):

        def filled(x: Tensor) -> Tensor:
            parts = x.unflatten(0, (-1, hidden))
            return F.pad(parts, (0, 0) * (x.dim() - 1) + (0, missing)).flatten(0, 1)

        tensors[2:] = [None if x is None else filled(x) for x in tensors[2:]]
        project = F.pad(project, (0, 0, 0, 0, 0, missing))
    return [*tensors, prepared(project), last_bias(half)]


def dconvs(tile: Tile, x: Tensor, tensors: Any, parts: int = 1, gelu: bool = False) -> list[Tensor]:
    """The norm, a 1 x 1 and a depthwise convolution, as `parts` separate maps. It uses up one pixel of the halo."""
    x, biased = layer_norm(x, *tensors[:2]).to(tensors[2].dtype), tensors[3] is not None
    if not biased:  # zeros then stay zeros, so the narrow map can take the padding
        x, padding = tile.pad(x, 1)

    def part(weight: Tensor, bias: Tensor | None, taps: Tensor, taps_bias: Tensor | None) -> Tensor:
        hidden = gelu_(pointwise(x, weight, bias)) if gelu else pointwise(x, weight, bias)
        hidden, amount = tile.pad(hidden, 1) if biased else (hidden, padding)
        return F.conv2d(hidden, taps, taps_bias, padding=amount, groups=taps.shape[0])

    return list(map(part, *([None] * parts if w is None else w.chunk(parts) for w in tensors[2:DCONV])))


def statistics(qk: Tensor, heads: int) -> Tensor:
    """`[B, C, C / heads + 2]`: each head's `q k^T`, then the squared norms of q and of k."""
    qk = widen(as_pixels(qk))
    groups = qk.chunk(2 * heads, dim=3)
    grams = [(q.mT @ k).sum(1) for q, k in zip(groups[:heads], groups[heads:], strict=True)]
    squares = (qk * qk).sum(2).sum(1).unflatten(1, (2, -1)).mT
    return torch.cat([torch.cat(grams, dim=1), squares], dim=2)


def mixing(sums: Tensor, temperature: Tensor, project: Tensor, dtype: torch.dtype) -> Tensor:
    """The attention and the projection as one matrix for each image, `[B, inputs, outputs]`."""
    heads = temperature.shape[0]
    with without_autocast(sums):
        sums = sums.unflatten(1, (heads, -1))
        q_norm, k_norm = sums[..., -2:].clamp_min(L2_NORM_EPS**2).sqrt().chunk(2, dim=3)
        attention = torch.softmax(temperature * (sums[..., :-2] / q_norm / k_norm.mT), dim=-1)
        project = widen(project).flatten(1).T.unflatten(0, (heads, -1))
        return (attention.mT @ project).flatten(1, 2).to(dtype)


def mixed(v: Tensor, mix: Tensor, bias: Tensor | None) -> Tensor:
    if v.shape[0] != 1 or v.numel() < 1 << 16:
        pixels = (as_pixels(v).flatten(1, 2) @ mix).unflatten(1, v.shape[2:])
        return as_map(pixels if bias is None else pixels + bias)
    return pointwise(v, mix[0].T[:, :, None, None], bias)


def whole_mdta(x: Tensor, half: Half) -> Tensor:
    """On a map that is small enough to keep q, k and v. It leaves out the residual."""
    tensors, bias = dconv_tensors(half), last_bias(half)
    with without_autocast(x):
        qk, v = dconvs(whole(x), x, tensors)[0].tensor_split([2 * x.shape[1]], dim=1)
        return mixed(
            v,
            mixing(statistics(qk, half.weights.temperature.shape[0]), half.weights[2], half.weights[3], v.dtype),
            bias,
        )


def mdta(x: Tensor, weights: MDTAWeights) -> Tensor:
    return whole_mdta(x, Half(None, None, weights))


def attention_step(tile: Tile, x: Tensor, mix: Tensor, *tensors: Any) -> Tensor:
    return mixed(dconvs(tile, x, tensors)[0], mix, tensors[DCONV])


def gdfn_step(tile: Tile, x: Tensor, *tensors: Any) -> Tensor:
    if tensors[2].shape[0] == tensors[DCONV].shape[1]:  # ungated
        return pointwise(gelu_(dconvs(tile, x, tensors, gelu=True)[0]), *tensors[DCONV:])
    a, b = dconvs(tile, x, tensors, 2)
    return pointwise(gelu_(a) * b if torch.is_grad_enabled() else gelu_(a).mul_(b), *tensors[DCONV:])


def inside_residual(step: Step) -> Step:
    return lambda tile, x, *tensors: tile.trim(x, 1) + step(tile, x, *tensors)


def layer_norm_gdfn(x: Tensor, half: Half) -> Tensor:
    x, step = channels_last(residual_stream(x)), inside_residual(gdfn_step) if half.residual else gdfn_step
    return sweep(step, cover(x), [(x, Cut(1, 1))], gdfn_tensors(half), Cut(1))


def first_sweep(x: Tensor, tiles: list[Tile], half: Half) -> tuple[Tensor, list[Any]]:
    """What `attention_step` needs: the mixing matrices, and the weights."""

    def step(tile: Tile, x: Tensor, *tensors: Any) -> Tensor:
        return statistics(dconvs(tile, x, tensors)[0], half.weights.temperature.shape[0])

    qk, v = (dconv_tensors(half, part) for part in (slice(2 * x.shape[1]), slice(2 * x.shape[1], None)))
    sums = sweep(step, tiles, [(x, Cut(1, 1))], qk, Cut())
    return mixing(sums, half.weights[2], half.weights[3], v[2].dtype), [*v, last_bias(half)]


def layer_norm_mdta(x: Tensor, half: Half) -> Tensor:
    x = channels_last(residual_stream(x))
    if len(tiles := cover(x)) == 1:
        return x + whole_mdta(x, half) if half.residual else whole_mdta(x, half)
    mix, shared = first_sweep(x, tiles, half)
    step = inside_residual(attention_step) if half.residual else attention_step
    return sweep(step, tiles, [(x, Cut(1, 1)), (mix, Cut())], shared, Cut(1))


def denoising_block(x: Tensor, attention: Half, ffn: Half) -> Tensor:
    """The map between the halves is never whole."""

    def step(tile: Tile, x: Tensor, mix: Tensor, *tensors: Any) -> Tensor:
        x = inside_residual(attention_step)(tile, x, mix, *tensors[: DCONV + 1])
        return inside_residual(gdfn_step)(tile, x, *tensors[DCONV + 1 :])

    x = channels_last(residual_stream(x))
    if len(tiles := cover(x, least=2)) == 1:
        return layer_norm_gdfn(layer_norm_mdta(x, attention), ffn)
    mix, shared = first_sweep(x, tiles, attention)
    return sweep(step, tiles, [(x, Cut(1, 2)), (mix, Cut())], shared + gdfn_tensors(ffn), Cut(1))
