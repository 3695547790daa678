"""The first half of Restormer's transformer block, with its LayerNorm and its residual."""

from typing import Any

from torch import Tensor

from .. import portable
from ..core.layout import channels_last, new_map
from ..core.precision import autocast_matrices, residual_stream
from ..reference import functional
from ..reference.functional import MDTAWeights
from .checks import check_map, check_mdta
from .registration import Grads, call, custom_op, finished, gradients, new_grads, save_all
from .routing import ON_KERNELS, Route, route, width_gap
from .tiled import tiled

MAX_CHANNELS = 512
MAX_HEAD = 128


def layer_norm_mdta(x: Tensor, weight: Tensor, bias: Tensor, weights: MDTAWeights) -> Tensor:
    """`x + MDTA(LayerNorm(x))`. `weight` and `bias`, `[C]`, are the norm's; `temperature` gives the number of heads."""
    check(x, weight, bias, weights)
    head = x.shape[1] // weights.temperature.shape[0]
    gap = width_gap(x.shape[1], MAX_CHANNELS) or width_gap(head, MAX_HEAD, "channels in a head")
    if (way := route("layer_norm_mdta", x, weight, bias, *weights, gap=gap)) in ON_KERNELS:
        return call(forward, residual_stream(x), weight, bias, *autocast_matrices(x, weights))[0]
    if way is Route.COMPILED_TILES:
        return tiled("layer_norm_mdta", [residual_stream(x)], [weight, bias, *weights])
    return (portable if way is Route.TILES else functional).layer_norm_mdta(x, weight, bias, weights)


def check(x: Tensor, weight: Tensor, bias: Tensor, weights: MDTAWeights) -> None:
    check_map("x", x)
    check_mdta(x, weights, x.shape[1], weight=(weight, x.shape[1:2]), bias=(bias, x.shape[1:2]))


@custom_op("layer_norm_mdta")
def forward(
    x: Tensor, weight: Tensor, bias: Tensor, qkv: Tensor, dwconv: Tensor, temperature: Tensor, project: Tensor
) -> tuple[Tensor, Tensor]:
    """The result, and the summary of the attention."""
    from .banded import Norm, mdta_forward

    return mdta_forward(x, Norm(weight, bias), MDTAWeights(qkv, dwconv, temperature, project))


@forward.register_fake
def fake(x: Tensor, weight: Tensor, bias: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    from ..kernels.mdta import new_summary

    return new_map(x), new_summary(x, MDTAWeights(*weights))


@custom_op("layer_norm_mdta_backward")
def backward(grad: Tensor, x: Tensor, weights: list[Tensor], summary: Tensor, needs: list[bool]) -> list[Tensor]:
    from ..kernels import mdta_planar, mdta_planar_backward
    from ..kernels.mdta_backward import Norm, mdta_backward

    norm, layers = Norm(*weights[:2]), MDTAWeights(*weights[2:])
    run = mdta_planar_backward.backward if mdta_planar.covers(x, layers, backward=True) else mdta_backward
    return finished(run(channels_last(grad), channels_last(x), norm, layers, summary, needs), weights)


def derivative(ctx: Any, grad: Tensor, _: None) -> Grads:
    x, *weights, summary = ctx.saved_tensors
    return gradients(backward, ctx.needs_input_grad, grad, x, weights, summary)


backward.register_fake(lambda grad, x, weights, summary, needs: new_grads([x], weights, needs))
forward.register_autograd(derivative, setup_context=save_all)
