"""Linear steps of the model, folded into the weights of its dense convolutions.

Every fold is exact, and is redone on each call, so that it cannot go stale. The folded weights are channels-last.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..portable.layers import as_kernel


def tap_shifts(like: Tensor) -> Tensor:
    """`[4 * 16, 9]`: where the taps of a 3 x 3 kernel fall in a 4 x 4 one, for each pixel of a 2 x 2 cell."""
    taps = torch.eye(16, dtype=like.dtype, device=like.device).view(4, 4, 16)
    return taps.unfold(0, 3, 1).unfold(1, 3, 1).reshape(4 * 16, 9)


def unshuffled(weight: Tensor, shifts: Tensor, then: Tensor | None = None) -> Tensor:
    """A 3 x 3 convolution, `pixel_unshuffle(2)` and `then` a matrix, as a 4 x 4 convolution of stride 2."""
    folded = torch.bmm(shifts.expand(weight.shape[0], -1, -1), weight.flatten(2).mT).view(4 * weight.shape[0], -1)
    return as_kernel(folded if then is None else then @ folded, 4)


def embedding(layers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The weight and bias of MRPE as one 5 x 5 convolution, from those of its three branches and of `mix`."""
    one, three, five = [weight.permute(0, 2, 3, 1) for weight in layers[:6:2]]
    branches = torch.cat([F.pad(one, (0, 0, 2, 2, 2, 2)), F.pad(three, (0, 0, 1, 1, 1, 1)), five])
    mix, mix_bias = layers[6].flatten(1), layers[7]
    bias = torch.addmv(mix_bias, mix, torch.cat([*layers[1:6:2]]))  # Inductor 2.11 takes no view as a bias
    return as_kernel(mix @ branches.flatten(1), 5), bias


def by_sub_pixel(weight: Tensor, factor: int) -> Tensor:
    """Ordering `up`'s outputs by sub-pixel, then by channel, leaves nothing of `pixel_shuffle` but strides."""
    return as_kernel(weight.unflatten(0, (-1, factor**2)).permute(1, 0, 3, 4, 2).flatten(0, 1).flatten(1), 3)
