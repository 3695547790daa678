"""The second half of Restormer's transformer block, with its LayerNorm and its residual."""

from typing import Any

from torch import Tensor

from .. import portable
from ..core.layout import channels_last, new_map
from ..core.precision import autocast_matrices, residual_stream
from ..reference import functional
from ..reference.functional import GDFNWeights
from .checks import check_like, check_map, check_tensor
from .registration import Grads, call, custom_op, finished, gradients, new_grads, save_all
from .routing import ON_KERNELS, Route, route, width_gap
from .tiled import tiled

MAX_CHANNELS = 512


def layer_norm_gdfn(x: Tensor, weight: Tensor, bias: Tensor, weights: GDFNWeights) -> Tensor:
    """`x + GDFN(LayerNorm(x))`. `weight` and `bias`, `[C]`, are the norm's."""
    check(x, weight, bias, weights)
    way = route("layer_norm_gdfn", x, weight, bias, *weights, gap=width_gap(x.shape[1], MAX_CHANNELS))
    if way in ON_KERNELS:
        return call(forward, residual_stream(x), weight, bias, *autocast_matrices(x, weights))
    if way is Route.COMPILED_TILES:
        return tiled("layer_norm_gdfn", [residual_stream(x)], [weight, bias, *weights])
    return (portable if way is Route.TILES else functional).layer_norm_gdfn(x, weight, bias, weights)


def check(x: Tensor, weight: Tensor, bias: Tensor, weights: GDFNWeights) -> None:
    check_map("x", x)
    channels, hidden = x.shape[1], check_tensor("project_out_weight", weights.project_out_weight, 4).shape[1]
    check_like(
        x,
        weight=(weight, (channels,)),
        bias=(bias, (channels,)),
        project_in_weight=(weights.project_in_weight, (2 * hidden, channels, 1, 1)),
        dwconv_weight=(weights.dwconv_weight, (2 * hidden, 1, 3, 3)),
        project_out_weight=(weights.project_out_weight, (channels, hidden, 1, 1)),
    )


@custom_op("layer_norm_gdfn")
def forward(x: Tensor, weight: Tensor, bias: Tensor, project_in: Tensor, dwconv: Tensor, project_out: Tensor) -> Tensor:
    from .banded import Norm, gdfn_forward

    return gdfn_forward(x, Norm(weight, bias), GDFNWeights(project_in, dwconv, project_out))


@custom_op("layer_norm_gdfn_backward")
def backward(grad: Tensor, x: Tensor, weights: list[Tensor], needs: list[bool]) -> list[Tensor]:
    from ..kernels import gdfn, gdfn_planar, planar

    run = gdfn_planar.backward if planar.covers(x, weights[2], backward=True) else gdfn.gdfn_backward
    grads = run(channels_last(grad), channels_last(x), gdfn.Norm(*weights[:2]), GDFNWeights(*weights[2:]), needs)
    return finished(grads, weights)


def derivative(ctx: Any, grad: Tensor) -> Grads:
    x, *weights = ctx.saved_tensors
    return gradients(backward, ctx.needs_input_grad, grad, x, weights)


forward.register_fake(lambda x, *weights: new_map(x))
backward.register_fake(lambda grad, x, weights, needs: new_grads([x], weights, needs))
forward.register_autograd(derivative, setup_context=save_all)
