"""The modulation field: bilinear upsampling and a depthwise convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import portable
from ..reference.functional import PATCH
from .autograd import Grads, backward_of
from .checks import autocast, check_like, check_map, check_patch
from .dispatch import use_triton

PATCHES = (8, 16, 32)


def modulation_field(m: Tensor, weight: Tensor, bias: Tensor, patch: int = PATCH) -> Tensor:
    """`dwconv3x3(upsample(m)) + bias`: `[B, K, h, w]`, `[K, 1, 3, 3]`, `[K]` -> `[B, K, patch * h, patch * w]`."""
    check_map("m", m)
    check_like(m, weight=(weight, (m.shape[1], 1, 3, 3)), bias=(bias, (m.shape[1],)))
    check_patch(patch)
    if use_triton("modulation_field", m, None if patch in PATCHES else "the kernels take a patch of 8, 16 or 32"):
        return _modulation_field(autocast(m), weight, bias, patch)
    return portable.modulation_field(m, weight, bias, patch)


@torch.library.custom_op("pixie_fast::modulation_field", mutates_args=())
def _modulation_field(m: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    from ..kernels.field import field_forward

    return field_forward(m, weight, bias, patch)


@_modulation_field.register_fake
def _(m: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    from ..kernels.launch import new_map

    return new_map(m, m.shape[0], m.shape[1], m.shape[2] * patch, m.shape[3] * patch)


@backward_of(_modulation_field, "modulation_field")
def _(grad: Tensor, saved: Sequence[Tensor], options: Sequence[Any], needs: Sequence[bool]) -> Grads:
    from ..kernels.field import field_backward

    m, weight, bias = saved
    return field_backward(grad, m, weight, bias, options[0], needs)
