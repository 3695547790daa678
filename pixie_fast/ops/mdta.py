"""The first half of Restormer's transformer block, with its LayerNorm and its residual."""

from typing import Any

from torch import Tensor

from .. import portable
from ..core.halves import Half
from ..core.layout import channels_last
from ..reference import functional
from ..reference.functional import Biases, MDTAWeights
from .checks import check_map, check_mdta
from .halves import MAX_CHANNELS, all_finished, derivative_by, for_kernels, frame_shapes, in_compiled_tiles, new_result
from .registration import call, custom_op, new_grads, save_all
from .routing import ON_KERNELS, Route, route, width_gap

MAX_HEAD = 256


def layer_norm_mdta(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    weights: MDTAWeights,
    biases: Biases | None = None,
    residual: bool = True,
) -> Tensor:
    """`x + MDTA(LayerNorm(x))`. `weight` and `bias`, `[C]`, are the norm's; `temperature` gives the number of heads."""
    check(x, half := Half(weight, bias, weights, biases, residual))
    head = x.shape[1] // weights.temperature.shape[0]
    gap = width_gap(x.shape[1], MAX_CHANNELS) or width_gap(head, MAX_HEAD, "channels in a head")
    if (way := route("layer_norm_mdta", x, weight, bias, *weights, *biases or (), gap=gap)) in ON_KERNELS:
        return call(forward, *for_kernels(x, half))[0]
    if way is Route.COMPILED_TILES:
        return in_compiled_tiles("layer_norm_mdta", x, half)
    return portable.layer_norm_mdta(x, half) if way is Route.TILES else functional.layer_norm_mdta(x, *half)


def check(x: Tensor, half: Half) -> None:
    check_map("x", x)
    check_mdta(x, half.weights, x.shape[1], **frame_shapes(x, half))


@custom_op("layer_norm_mdta")
def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, qkv: Tensor, dwconv: Tensor, temperature: Tensor,
    project: Tensor, last_bias: Tensor | None, residual: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and the summary of the attention."""
    from .banded import Frame, mdta_forward

    return mdta_forward(x, Frame(weight, bias, last_bias, residual), MDTAWeights(qkv, dwconv, temperature, project))


@forward.register_fake
def fake(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    from ..kernels.mdta import new_summary

    return new_result(x, *arguments), new_summary(x, MDTAWeights(*arguments[2:6]))


@custom_op("layer_norm_mdta_backward")
def backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, qkv: Tensor, dwconv: Tensor,
    temperature: Tensor, project: Tensor, last_bias: Tensor | None, summary: Tensor, residual: bool, needs: list[bool],
) -> list[Tensor]:  # fmt: skip
    from ..kernels import mdta_planar_backward, planar
    from ..kernels.mdta_backward import Frame, mdta_backward

    frame, layers = Frame(weight, bias, last_bias, residual), MDTAWeights(qkv, dwconv, temperature, project)
    run = mdta_planar_backward.backward if planar.covers(x, qkv, backward=True) else mdta_backward
    grads = run(channels_last(grad), channels_last(x), frame, layers, summary, needs)
    return all_finished(grads, grad, [weight, bias, *layers, last_bias], needs)


backward.register_fake(lambda grad, x, *rest: new_grads([x], rest[:-3], rest[-1]))
forward.register_autograd(derivative_by(backward), setup_context=save_all)
