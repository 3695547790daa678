"""The model between its blocks, with linear steps folded into the weights of its dense convolutions.

Every fold is exact, and is redone on each call, so that it cannot go stale. Maps stay channels-last, and the folded
weights are made channels-last too.

Under torch.compile, the steps that would return a view of a map take their plain form. Inductor fuses those itself,
and with dynamic shapes it fails on a view of a padded map that is saved for backward.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import reference
from .portable import as_kernel, pointwise
from .reference.layers import weight_and_bias
from .reference.model import SCALES, Up, resize


def prompts(projection: nn.Conv2d, tokens: Tensor, grids: list[tuple[int, int]]) -> list[Tensor]:
    """A 1 x 1 convolution commutes with a resize, so the tokens are projected once."""
    projected = pointwise(tokens, *weight_and_bias(projection))
    return [F.silu(projected if projected.shape[2:] == grid else resize(projected, grid)) for grid in grids]


def tap_shifts(like: Tensor) -> Tensor:
    """`[4 * 16, 9]`: where the taps of a 3 x 3 kernel fall in a 4 x 4 one, for each pixel of a 2 x 2 cell."""
    taps = torch.eye(16, dtype=like.dtype, device=like.device).view(4, 4, 16)
    return taps.unfold(0, 3, 1).unfold(1, 3, 1).reshape(4 * 16, 9)


def down_weight(weight: Tensor, shifts: Tensor) -> Tensor:
    """A 3 x 3 convolution and `pixel_unshuffle(2)` are a 4 x 4 convolution of stride 2: `[outputs, 4 * 4 * inputs]`."""
    folded = torch.bmm(shifts.expand(weight.shape[0], -1, -1), weight.flatten(2).mT)
    return folded.view(4 * weight.shape[0], -1)


def down(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(x, as_kernel(weight, 4), stride=2, padding=1)


def stream(scale: reference.Scale, finer: list[Tensor], shifts: Tensor) -> list[Tensor]:
    """`reference.Scale.stream`. The half of `merge` that reads the finer stream is folded into `down`."""
    downs = [down_weight(cast(Tensor, layer.weight), shifts) for layer in scale.down]
    result = [down(finer[0], downs[0]) if downs else finer[0]]
    for k, block in enumerate(scale.denoise):
        x = block(result[-1])
        if downs:
            own, other = cast(Tensor, scale.merge[k].weight).flatten(1).chunk(2, dim=1)
            x = add_product(down(finer[k + 1], other @ downs[k + 1]), x, own)
        result.append(x)
    return result


def add_product(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`total` plus a 1 x 1 convolution of `x`. It may overwrite `total`."""
    if torch.compiler.is_compiling():
        return total + F.conv2d(x, weight[:, :, None, None])
    pixels = total.permute(0, 2, 3, 1)
    merged = pixels.flatten(0, 2).addmm_(x.permute(0, 2, 3, 1).flatten(0, 2), weight.T.to(x.dtype))
    return merged.view(pixels.shape).permute(0, 3, 1, 2)


def embedding(mrpe: reference.MRPE) -> tuple[Tensor, Tensor]:
    """The weight and bias of MRPE as one 5 x 5 convolution."""
    branches = [weight_and_bias(layer) for layer in (mrpe.conv1, mrpe.conv3, mrpe.conv5)]
    weights, biases = [weight.permute(0, 2, 3, 1) for weight, _ in branches], [bias for _, bias in branches]
    weights[0], weights[1] = F.pad(weights[0], (0, 0, 2, 2, 2, 2)), F.pad(weights[1], (0, 0, 1, 1, 1, 1))
    mix, mix_bias = weight_and_bias(mrpe.mix)
    weight = as_kernel(mix.flatten(1) @ torch.cat(weights).flatten(1), 5)
    return weight, F.linear(torch.cat(biases)[None], mix.flatten(1), mix_bias)[0]


def up(layer: nn.Module, x: Tensor) -> Tensor:
    """The scale's features at full resolution, as a view `[B, H/4, 2, 2, W/4, 2, 2, C]`.

    Ordering the convolution's outputs by sub-pixel, then by channel, leaves nothing of the shuffle but strides.
    """
    if torch.compiler.is_compiling():
        return layer(x)
    factor = 1
    if isinstance(layer, Up):
        factor = layer.factor
        by_pixel = layer.weight.unflatten(0, (-1, factor**2)).permute(1, 0, 3, 4, 2)
        x = F.conv2d(x, as_kernel(by_pixel.flatten(0, 1).flatten(1), 3), padding=1)
    batch, channels, height, width = x.shape
    cell, channels = 2 ** (SCALES - 1) // factor, channels // factor**2
    x = x.view(batch, factor, factor, channels, height // cell, cell, width // cell, cell)
    return x.permute(0, 4, 5, 1, 6, 7, 2, 3).reshape(batch, height // cell, 2, 2, width // cell, 2, 2, channels)


def shuffle_together(features: list[Tensor]) -> Tensor:
    """Concatenates the results of `up`, and empties the list so that they are freed."""
    together = torch.cat(features, dim=1 if torch.compiler.is_compiling() else -1)
    features.clear()
    return together if together.dim() == 4 else together.flatten(4, 6).flatten(1, 3).permute(0, 3, 1, 2)
