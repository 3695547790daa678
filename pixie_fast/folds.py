"""Linear steps of the model, folded into the weights of its dense convolutions.

Every fold is exact, and is redone on each call, so that it cannot go stale. The folded weights are channels-last.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference
from .portable.layers import as_kernel
from .reference.layers import weight_and_bias
from .reference.model import Up


def tap_shifts(like: Tensor) -> Tensor:
    """`[4 * 16, 9]`: where the taps of a 3 x 3 kernel fall in a 4 x 4 one, for each pixel of a 2 x 2 cell."""
    taps = torch.eye(16, dtype=like.dtype, device=like.device).view(4, 4, 16)
    return taps.unfold(0, 3, 1).unfold(1, 3, 1).reshape(4 * 16, 9)


def unshuffled(weight: Tensor, shifts: Tensor, then: Tensor | None = None) -> Tensor:
    """A 3 x 3 convolution, `pixel_unshuffle(2)` and `then` a matrix, as a 4 x 4 convolution of stride 2."""
    folded = torch.bmm(shifts.expand(weight.shape[0], -1, -1), weight.flatten(2).mT).view(4 * weight.shape[0], -1)
    return as_kernel(folded if then is None else then @ folded, 4)


def embedding(mrpe: reference.MRPE) -> tuple[Tensor, Tensor]:
    """The weight and bias of MRPE as one 5 x 5 convolution."""
    branches = [weight_and_bias(layer) for layer in (mrpe.conv1, mrpe.conv3, mrpe.conv5)]
    weights, biases = [weight.permute(0, 2, 3, 1) for weight, _ in branches], [bias for _, bias in branches]
    weights[0], weights[1] = F.pad(weights[0], (0, 0, 2, 2, 2, 2)), F.pad(weights[1], (0, 0, 1, 1, 1, 1))
    mix, mix_bias = weight_and_bias(mrpe.mix)
    weight = as_kernel(mix.flatten(1) @ torch.cat(weights).flatten(1), 5)
    return weight, torch.addmv(mix_bias, mix.flatten(1), torch.cat(biases))  # Inductor 2.11 takes no view as a bias


def by_sub_pixel(up: Up) -> Tensor:
    """Ordering the outputs by sub-pixel, then by channel, leaves nothing of `pixel_shuffle` but strides."""
    weight = up.weight.unflatten(0, (-1, up.factor**2)).permute(1, 0, 3, 4, 2)
    return as_kernel(weight.flatten(0, 1).flatten(1), 3)
