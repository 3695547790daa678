"""The second half of Restormer's transformer block, with its LayerNorm and its residual."""

from torch import Tensor

from .. import portable
from ..core.halves import Half
from ..core.layout import channels_last
from ..reference import functional
from ..reference.functional import Biases, GDFNWeights
from .checks import check_like, check_map, check_tensor
from .halves import MAX_CHANNELS, all_finished, derivative_by, for_kernels, frame_shapes, in_compiled_tiles, new_result
from .registration import call, custom_op, new_grads, save_all
from .routing import ON_KERNELS, Route, route, width_gap


def layer_norm_gdfn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    weights: GDFNWeights,
    biases: Biases | None = None,
    residual: bool = True,
    gated: bool = True,
) -> Tensor:
    """`x + GDFN(LayerNorm(x))`. `weight` and `bias`, `[C]`, are the norm's."""
    check(x, half := Half(weight, bias, weights, biases, residual), gated)
    gap = width_gap(x.shape[1], MAX_CHANNELS)
    if (way := route("layer_norm_gdfn", x, weight, bias, *weights, *biases or (), gap=gap)) in ON_KERNELS:
        return call(forward, *for_kernels(x, half))
    if way is Route.COMPILED_TILES:
        return in_compiled_tiles("layer_norm_gdfn", x, half)
    return portable.layer_norm_gdfn(x, half) if way is Route.TILES else functional.layer_norm_gdfn(x, *half, gated)


def check(x: Tensor, half: Half, gated: bool = True) -> None:
    check_map("x", x)
    channels, weights = x.shape[1], half.weights
    hidden = check_tensor("project_out_weight", weights.project_out_weight, 4).shape[1]
    check_like(
        x,
        project_in_weight=(weights.project_in_weight, ((1 + gated) * hidden, channels, 1, 1)),
        dwconv_weight=(weights.dwconv_weight, ((1 + gated) * hidden, 1, 3, 3)),
        project_out_weight=(weights.project_out_weight, (channels, hidden, 1, 1)),
        **frame_shapes(x, half),
    )


@custom_op("layer_norm_gdfn")
def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, project_in: Tensor, dwconv: Tensor, project_out: Tensor,
    last_bias: Tensor | None, residual: bool,
) -> Tensor:  # fmt: skip
    from .banded import Frame, gdfn_forward

    return gdfn_forward(x, Frame(weight, bias, last_bias, residual), GDFNWeights(project_in, dwconv, project_out))


@custom_op("layer_norm_gdfn_backward")
def backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, project_in: Tensor, dwconv: Tensor,
    project_out: Tensor, last_bias: Tensor | None, residual: bool, needs: list[bool],
) -> list[Tensor]:  # fmt: skip
    from ..kernels import gdfn, gdfn_planar, planar

    frame, layers = gdfn.Frame(weight, bias, last_bias, residual), GDFNWeights(project_in, dwconv, project_out)
    run = gdfn_planar.backward if planar.covers(x, project_in, backward=True) else gdfn.gdfn_backward
    grads = run(channels_last(grad), channels_last(x), frame, layers, needs)
    return all_finished(grads, grad, [weight, bias, *layers, last_bias], needs)


forward.register_fake(new_result)
backward.register_fake(lambda grad, x, *rest: new_grads([x], rest[:-2], rest[-1]))
forward.register_autograd(derivative_by(backward), setup_context=save_all)
