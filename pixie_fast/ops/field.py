"""The modulation field: bilinear upsampling and a depthwise convolution."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import portable
from ..core.layout import new_field
from ..precision import autocast
from ..reference.functional import PATCH
from .checks import check_like, check_map, check_patch
from .dispatch import use_triton
from .registry import Grads, Op, Tensors
from .tiled import Tiled, keeps_tiles

PATCHES = (8, 16, 32)


def modulation_field(m: Tensor, weight: Tensor, bias: Tensor, patch: int = PATCH) -> Tensor:
    """`dwconv3x3(upsample(m)) + bias`: `[B, K, h, w]`, `[K, 1, 3, 3]`, `[K]` -> `[B, K, patch * h, patch * w]`."""
    check_map("m", m)
    check_like(m, weight=(weight, (m.shape[1], 1, 3, 3)), bias=(bias, (m.shape[1],)))
    check_patch(patch)
    if use_triton("modulation_field", m, None if patch in PATCHES else "the kernels take a patch of 8, 16 or 32"):
        return ModulationField.call([autocast(m), weight, bias], [patch])[0]
    if keeps_tiles(m):
        return TiledField.apply([autocast(m), weight, bias], patch)
    return portable.modulation_field(m, weight, bias, patch)


class ModulationField(Op, name="modulation_field"):
    @staticmethod
    def forward(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.field import field_forward

        m, weight, bias = inputs
        return [field_forward(m, weight, bias, options[0])]

    @staticmethod
    def fake(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        return [new_field(inputs[0], options[0])]

    @staticmethod
    def backward(grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        from ..kernels.field_backward import field_backward

        m, weight, bias = saved
        return field_backward(grad, m, weight, bias, options[0], needs)


class TiledField(Tiled, name="tiled_modulation_field"):
    @staticmethod
    def portable(inputs: Tensors, options: Sequence[Any]) -> Tensor:
        m, weight, bias = inputs
        return portable.modulation_field(m, weight, bias, options[0])

    @staticmethod
    def fake(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        return [new_field(inputs[0], options[1])]
