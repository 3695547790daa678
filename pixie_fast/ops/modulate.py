"""RMSNorm with AdaLN-Zero modulation, and its gated residual."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import portable
from ..reference.functional import RMS_NORM_EPS
from .checks import check_like, check_map
from .dispatch import use_triton, width_gap
from .registry import Grads, Op, Tensors

MAX_CHANNELS = 4096


def rms_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float = RMS_NORM_EPS) -> Tensor:
    """`scale * RMSNorm(x) + shift`, with the norm over each pixel's channels. All three are `[B, C, H, W]`."""
    check_map("x", x)
    check_like(x, scale=(scale, x.shape), shift=(shift, x.shape))
    if use_triton("rms_norm_modulate", x, width_gap(x.shape[1], MAX_CHANNELS)):
        return RMSNormModulate.call([x, scale, shift], [float(eps)])[0]
    return portable.rms_norm_modulate(x, scale, shift, eps)


def gated_residual(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    """`x + gate * update`. All three are `[B, C, H, W]`."""
    check_map("x", x)
    check_like(x, gate=(gate, x.shape), update=(update, x.shape))
    if use_triton("gated_residual", x, width_gap(x.shape[1], MAX_CHANNELS)):
        return GatedResidual.call([x, gate, update], [])[0]
    return torch.addcmul(x, gate, update)


class Pointwise(Op):
    """Results and gradients keep their input's layout."""

    @staticmethod
    def fake(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.modulate import new_result

        return [new_result(*inputs)]

    @classmethod
    def fake_grad(cls, index: int, x: Tensor) -> Tensor:
        return cls.fake([x], [])[0]


class RMSNormModulate(Pointwise, name="rms_norm_modulate"):
    addend = 2

    @staticmethod
    def forward(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.modulate import rms_norm_modulate_forward

        x, scale, shift = inputs
        return [rms_norm_modulate_forward(x, scale, shift, options[0])]

    @staticmethod
    def backward(grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        from ..kernels.modulate import rms_norm_modulate_backward

        return rms_norm_modulate_backward(grad, saved[0], saved[1], options[0], needs)


class GatedResidual(Pointwise, name="gated_residual"):
    addend = 0

    @staticmethod
    def forward(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.modulate import gated_residual_forward

        return [gated_residual_forward(*inputs)]

    @staticmethod
    def backward(grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        from ..kernels.modulate import gated_residual_backward

        return gated_residual_backward(grad, saved[0], saved[1], needs)
