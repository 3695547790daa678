"""A whole DINO-prompted pixel block."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import portable
from ..core.layout import channels_last
from ..precision import autocast, residual_stream
from ..reference import functional
from ..reference.functional import PATCH, DPPBWeights, SCCWeights
from .checks import check_dppb, check_map
from .dispatch import use_triton, wants_triton
from .field import modulation_field
from .modulate import gated_residual, rms_norm_modulate
from .registry import Grads, Op, Tensors, autocast_matrices
from .scc import scc_attention, scc_gap
from .tiled import Tiled, keeps_tiles

MAX_CHANNELS = 128  # a wider row of pixels does not fit in registers


def dppb(x: Tensor, m: Tensor, weights: DPPBWeights) -> Tensor:
    """A DPPB on `x`, `[B, C, 16h, 16w]`, from its modulation on the token grid, `m`, `[B, 6C, h, w]`."""
    check_map("x", x)
    check_dppb(x, m, weights)
    continuous = weights.smooth_weight is not None
    fits = x.shape[1] <= MAX_CHANNELS and (weights.attention is None or scc_gap(weights.attention) is None)
    if continuous and fits and use_triton("dppb", x):
        return DPPB.call([residual_stream(x), autocast(m), *autocast_matrices(flatten(weights))], [])[0]
    if continuous and not wants_triton(x) and keeps_tiles(x):
        return TiledDPPB.apply([residual_stream(x), m, *flatten(weights)])
    if not wants_triton(x) and not torch.compiler.is_compiling():
        return portable.dppb(x, m, weights)

    # Step by step, each on its own op's backend.
    if continuous:
        field = modulation_field(m, *weights.smooth)
    else:
        field = F.interpolate(channels_last(m), scale_factor=PATCH, mode="nearest").to(m.dtype)
    chunks = field.split(x.shape[1], dim=1)
    if weights.attention is not None:
        x = gated_residual(x, chunks[2], scc_attention(rms_norm_modulate(x, chunks[0], chunks[1]), weights.attention))
    return gated_residual(x, chunks[-1], functional.ffn(rms_norm_modulate(x, chunks[-3], chunks[-2]), *weights.ffn))


def flatten(weights: DPPBWeights) -> Tensors:
    return [*weights.smooth, *weights.ffn, *(weights.attention or ())]


def bundle(flat: Tensors) -> DPPBWeights:
    return DPPBWeights._make([*flat[:6], SCCWeights(*flat[6:14]) if len(flat) > 6 else None])


class DPPB(Op, name="dppb"):
    maps = 2

    @staticmethod
    def forward(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.dppb import dppb_forward

        return dppb_forward(inputs[0], inputs[1], bundle(inputs[2:]))

    @staticmethod
    def fake(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.scc import new_saved

        attention = bundle(inputs[2:]).attention
        return [*Op.fake(inputs, options), *(() if attention is None else new_saved(inputs[0], attention, PATCH))]

    @staticmethod
    def backward(grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        from ..kernels.dppb_backward import dppb_backward

        return dppb_backward(grad, saved[0], saved[1], bundle(saved[2:]), saved[len(needs) :], needs)


class TiledDPPB(Tiled, name="tiled_dppb"):
    maps = 2

    @staticmethod
    def portable(inputs: Tensors, options: Sequence[Any]) -> Tensor:
        return portable.dppb(inputs[0], inputs[1], bundle(inputs[2:]))
