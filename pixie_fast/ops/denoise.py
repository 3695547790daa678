"""The two halves of Restormer's transformer block, each with its LayerNorm and its residual."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import portable
from ..precision import residual_stream
from ..reference.functional import GDFNWeights, MDTAWeights
from .checks import check_gdfn, check_like, check_map, check_mdta
from .dispatch import use_triton, wants_triton, width_gap
from .registry import Grads, Op, Tensors, autocast_matrices
from .tiled import Tiled, keeps_tiles

MAX_CHANNELS = 512
MAX_HEAD = 128


def layer_norm_mdta(x: Tensor, weight: Tensor, bias: Tensor, weights: MDTAWeights) -> Tensor:
    """`x + MDTA(LayerNorm(x))`. `weight` and `bias`, `[C]`, are the norm's; `temperature` gives the number of heads."""
    check_norm(x, weight, bias)
    check_mdta(x, weights, x.shape[1])
    head = x.shape[1] // weights.temperature.shape[0]
    gap = width_gap(x.shape[1], MAX_CHANNELS) or width_gap(head, MAX_HEAD, "channels in a head")
    if use_triton("layer_norm_mdta", x, gap):
        return LayerNormMDTA.call([residual_stream(x), weight, bias, *autocast_matrices(weights)], [])[0]
    if keeps_tiles(x):
        return TiledMDTA.apply([residual_stream(x), weight, bias, *weights])
    return portable.layer_norm_mdta(x, weight, bias, weights)


def layer_norm_gdfn(x: Tensor, weight: Tensor, bias: Tensor, weights: GDFNWeights) -> Tensor:
    """`x + GDFN(LayerNorm(x))`. `weight` and `bias`, `[C]`, are the norm's."""
    check_norm(x, weight, bias)
    check_gdfn(x, weights)
    if use_triton("layer_norm_gdfn", x, width_gap(x.shape[1], MAX_CHANNELS)):
        return LayerNormGDFN.call([residual_stream(x), weight, bias, *autocast_matrices(weights)], [])[0]
    if keeps_tiles(x):
        return TiledGDFN.apply([residual_stream(x), weight, bias, *weights])
    return portable.layer_norm_gdfn(x, weight, bias, weights)


def denoising_block(
    x: Tensor, attention: tuple[Tensor, Tensor, MDTAWeights], ffn: tuple[Tensor, Tensor, GDFNWeights]
) -> Tensor:
    """One op after the other. The portable path runs them together."""
    check_norm(x, *attention[:2])
    if wants_triton(x):
        return layer_norm_gdfn(layer_norm_mdta(x, *attention), *ffn)
    check_norm(x, *ffn[:2])
    check_mdta(x, attention[2], x.shape[1])
    check_gdfn(x, ffn[2])
    if keeps_tiles(x):
        return TiledBlock.apply([residual_stream(x), *attention[:2], *attention[2], *ffn[:2], *ffn[2]])
    return portable.denoising_block(x, attention, ffn)


def check_norm(x: Tensor, weight: Tensor, bias: Tensor) -> None:
    check_map("x", x)
    check_like(x, weight=(weight, x.shape[1:2]), bias=(bias, x.shape[1:2]))


class LayerNormMDTA(Op, name="layer_norm_mdta"):
    @staticmethod
    def forward(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from .banded import Norm, mdta_forward

        return mdta_forward(inputs[0], Norm(*inputs[1:3]), MDTAWeights(*inputs[3:]))

    @staticmethod
    def fake(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.mdta import new_summary

        return [*Op.fake(inputs, options), new_summary(inputs[0], MDTAWeights(*inputs[3:]))]

    @staticmethod
    def backward(grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        from ..kernels.mdta_backward import Norm, mdta_backward

        return mdta_backward(grad, saved[0], Norm(*saved[1:3]), MDTAWeights(*saved[3:7]), saved[7], needs)


class LayerNormGDFN(Op, name="layer_norm_gdfn"):
    @staticmethod
    def forward(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from .banded import Norm, gdfn_forward

        return [gdfn_forward(inputs[0], Norm(*inputs[1:3]), GDFNWeights(*inputs[3:]))]

    @staticmethod
    def backward(grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        from ..kernels.gdfn import Norm, gdfn_backward

        return gdfn_backward(grad, saved[0], Norm(*saved[1:3]), GDFNWeights(*saved[3:]), needs)


class TiledMDTA(Tiled, name="tiled_layer_norm_mdta"):
    @staticmethod
    def portable(inputs: Tensors, options: Sequence[Any]) -> Tensor:
        return portable.layer_norm_mdta(inputs[0], inputs[1], inputs[2], MDTAWeights(*inputs[3:]))


class TiledGDFN(Tiled, name="tiled_layer_norm_gdfn"):
    @staticmethod
    def portable(inputs: Tensors, options: Sequence[Any]) -> Tensor:
        return portable.layer_norm_gdfn(inputs[0], inputs[1], inputs[2], GDFNWeights(*inputs[3:]))


class TiledBlock(Tiled, name="tiled_denoising_block"):
    @staticmethod
    def portable(inputs: Tensors, options: Sequence[Any]) -> Tensor:
        attention = inputs[1], inputs[2], MDTAWeights(*inputs[3:7])
        return portable.denoising_block(inputs[0], attention, (inputs[7], inputs[8], GDFNWeights(*inputs[9:])))
