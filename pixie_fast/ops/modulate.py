"""RMSNorm with AdaLN-Zero modulation, and its gated residual. Results and gradients keep their input's layout."""

from typing import Any

from torch import Tensor

from .. import portable
from ..reference import functional
from ..reference.functional import RMS_NORM_EPS
from .checks import check_like, check_map
from .registration import Grads, call, custom_op, gradients, present, save_all
from .routing import ON_KERNELS, Route, route, width_gap

MAX_CHANNELS = 4096


def rms_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float = RMS_NORM_EPS) -> Tensor:
    """`scale * RMSNorm(x) + shift`, with the norm over each pixel's channels. All three are `[B, C, H, W]`."""
    check_map("x", x)
    check_like(x, scale=(scale, x.shape), shift=(shift, x.shape))
    if (way := route("rms_norm_modulate", x, scale, shift, gap=width_gap(x.shape[1], MAX_CHANNELS))) in ON_KERNELS:
        return call(modulate_forward, x, scale, shift, float(eps))
    return (portable if way is Route.TILES else functional).rms_norm_modulate(x, scale, shift, eps)


def gated_residual(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    """`x + gate * update`. All three are `[B, C, H, W]`."""
    check_map("x", x)
    check_like(x, gate=(gate, x.shape), update=(update, x.shape))
    if (way := route("gated_residual", x, gate, update, gap=width_gap(x.shape[1], MAX_CHANNELS))) in ON_KERNELS:
        return call(residual_forward, x, gate, update)
    return (portable.add_product if way is Route.TILES else functional.gated_residual)(x, gate, update)


@custom_op("rms_norm_modulate")
def modulate_forward(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    from ..kernels.modulate import rms_norm_modulate_forward

    return rms_norm_modulate_forward(x, scale, shift, eps)


@custom_op("rms_norm_modulate_backward")
def modulate_backward(grad: Tensor, x: Tensor, scale: Tensor, eps: float, needs: list[bool]) -> list[Tensor]:
    from ..kernels.modulate import rms_norm_modulate_backward

    return present(rms_norm_modulate_backward(grad, x, scale, eps, needs))


@custom_op("gated_residual")
def residual_forward(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    from ..kernels.modulate import gated_residual_forward

    return gated_residual_forward(x, gate, update)


@custom_op("gated_residual_backward")
def residual_backward(grad: Tensor, gate: Tensor, update: Tensor, needs: list[bool]) -> list[Tensor]:
    from ..kernels.modulate import gated_residual_backward

    return present(gated_residual_backward(grad, gate, update, needs))


def fake_forward(x: Tensor, first: Tensor, second: Tensor, eps: float = 0) -> Tensor:
    from ..kernels.modulate import new_result

    return new_result(x, first, second)


def fake_backward(grad: Tensor, first: Tensor, second: Tensor, *rest: Any) -> list[Tensor]:
    return [fake_forward(x, x, x) for x, need in zip((first, second), rest[-1], strict=True) if need]


def modulate_derivative(ctx: Any, grad: Tensor) -> Grads:
    return *gradients(modulate_backward, ctx.needs_input_grad[:2], grad, *ctx.saved_tensors, ctx.option), grad, None


def residual_derivative(ctx: Any, grad: Tensor) -> Grads:
    return grad, *gradients(residual_backward, ctx.needs_input_grad[1:], grad, *ctx.saved_tensors)


for forward, backward in ((modulate_forward, modulate_backward), (residual_forward, residual_backward)):
    forward.register_fake(fake_forward)
    backward.register_fake(fake_backward)
# The term that is only added is not saved: its gradient is the result's.
modulate_forward.register_autograd(
    modulate_derivative, setup_context=lambda ctx, inputs, output: save_all(ctx, (*inputs[:2], inputs[3]), output)
)
residual_forward.register_autograd(
    residual_derivative, setup_context=lambda ctx, inputs, output: save_all(ctx, inputs[1:], output)
)
