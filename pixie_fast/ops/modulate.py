"""RMSNorm with AdaLN-Zero modulation, and its gated residual."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import portable
from ..reference.functional import RMS_NORM_EPS
from .autograd import Grads, backward_of
from .checks import check_like, check_map
from .dispatch import use_triton

MAX_CHANNELS = 4096


def rms_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float = RMS_NORM_EPS) -> Tensor:
    """`scale * RMSNorm(x) + shift`, with the norm over each pixel's channels. All three are `[B, C, H, W]`."""
    check_map("x", x)
    check_like(x, scale=(scale, x.shape), shift=(shift, x.shape))
    if use_triton("rms_norm_modulate", x, width_gap(x)):
        return _rms_norm_modulate(x, scale, shift, eps)
    return portable.rms_norm_modulate(x, scale, shift, eps)


def gated_residual(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    """`x + gate * update`. All three are `[B, C, H, W]`."""
    check_map("x", x)
    check_like(x, gate=(gate, x.shape), update=(update, x.shape))
    if use_triton("gated_residual", x, width_gap(x)):
        return _gated_residual(x, gate, update)
    return torch.addcmul(x, gate, update)


def width_gap(x: Tensor) -> str | None:
    return f"the kernels take at most {MAX_CHANNELS} channels" if x.shape[1] > MAX_CHANNELS else None


@torch.library.custom_op("pixie_fast::rms_norm_modulate", mutates_args=())
def _rms_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    from ..kernels.modulate import rms_norm_modulate_forward

    return rms_norm_modulate_forward(x, scale, shift, eps)


@torch.library.custom_op("pixie_fast::gated_residual", mutates_args=())
def _gated_residual(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    from ..kernels.modulate import gated_residual_forward

    return gated_residual_forward(x, gate, update)


def _fake(*arguments: Any) -> Tensor:
    from ..kernels.modulate import new_result

    return new_result(*(x for x in arguments if isinstance(x, Tensor)))


_rms_norm_modulate.register_fake(_fake)
_gated_residual.register_fake(_fake)


@backward_of(_rms_norm_modulate, "rms_norm_modulate", addend=2, fake_grad=_fake)
def _(grad: Tensor, saved: Sequence[Tensor], options: Sequence[Any], needs: Sequence[bool]) -> Grads:
    from ..kernels.modulate import rms_norm_modulate_backward

    return rms_norm_modulate_backward(grad, saved[0], saved[1], options[0], needs)


@backward_of(_gated_residual, "gated_residual", addend=0, fake_grad=_fake)
def _(grad: Tensor, saved: Sequence[Tensor], options: Sequence[Any], needs: Sequence[bool]) -> Grads:
    from ..kernels.modulate import gated_residual_backward

    return gated_residual_backward(grad, saved[0], saved[1], needs)
