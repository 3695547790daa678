"""The modulation field: bilinear upsampling and a depthwise convolution."""

from typing import Any

from torch import Tensor

from .. import portable
from ..core.layout import new_field
from ..core.precision import autocast
from ..reference import functional
from ..reference.functional import PATCH
from .checks import check_like, check_map, check_patch
from .registration import Grads, call, custom_op, finished, gradients, new_grads, save_all
from .routing import ON_KERNELS, Route, route
from .tiled import tiled


def modulation_field(m: Tensor, weight: Tensor, bias: Tensor, patch: int = PATCH) -> Tensor:
    """`dwconv3x3(upsample(m)) + bias`: `[B, K, h, w]`, `[K, 1, 3, 3]`, `[K]` -> `[B, K, patch * h, patch * w]`."""
    check_map("m", m)
    check_like(m, weight=(weight, (m.shape[1], 1, 3, 3)), bias=(bias, (m.shape[1],)))
    check_patch(patch)
    gap = None if patch in (8, 16, 32) else "the kernels take a patch of 8, 16 or 32"
    if (way := route("modulation_field", m, weight, bias, gap=gap)) in ON_KERNELS:
        return call(forward, autocast(m), weight, bias, patch)
    if way is Route.COMPILED_TILES:
        return tiled("modulation_field", [autocast(m)], [weight, bias], patch)
    return (portable if way is Route.TILES else functional).modulation_field(m, weight, bias, patch)


@custom_op("modulation_field")
def forward(m: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    from ..kernels.field import field_forward

    return field_forward(m, weight, bias, patch)


@custom_op("modulation_field_backward")
def backward(grad: Tensor, m: Tensor, weight: Tensor, bias: Tensor, patch: int, needs: list[bool]) -> list[Tensor]:
    from ..kernels.field_backward import field_backward

    return finished(field_backward(grad, m, weight, patch, needs), [weight, bias])


def derivative(ctx: Any, grad: Tensor) -> Grads:
    return *gradients(backward, ctx.needs_input_grad[:3], grad, *ctx.saved_tensors, ctx.option), None


forward.register_fake(lambda m, weight, bias, patch: new_field(m, patch))
backward.register_fake(lambda grad, m, weight, bias, patch, needs: new_grads([m], [weight, bias], needs))
forward.register_autograd(derivative, setup_context=save_all)
