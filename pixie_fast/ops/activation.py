"""A convolution's bias and the GELU after it."""

from typing import Any

from torch import Tensor

from .. import portable
from ..core.layout import new_map
from ..reference import functional
from .checks import check_like, check_map
from .registration import Grads, call, custom_op, finished, gradients, new_grads, save_all
from .routing import ON_KERNELS, Route, route


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """`GELU(x + bias)`, in the dtype of `x`. `bias` is `[C]`."""
    check_map("x", x)
    check_like(x, bias=(bias, x.shape[1:2]))
    if (way := route("bias_gelu", x, bias)) in ON_KERNELS:
        return call(forward, x, bias)
    return (portable if way is Route.TILES else functional).bias_gelu(x, bias)


@custom_op("bias_gelu")
def forward(x: Tensor, bias: Tensor) -> Tensor:
    from ..kernels.bias_gelu import bias_gelu_forward

    return bias_gelu_forward(x, bias)


@custom_op("bias_gelu_backward")
def backward(grad: Tensor, x: Tensor, bias: Tensor, needs: list[bool]) -> list[Tensor]:
    from ..kernels.bias_gelu import bias_gelu_backward

    return finished(bias_gelu_backward(grad, x, bias, needs), [bias])


def derivative(ctx: Any, grad: Tensor) -> Grads:
    return gradients(backward, ctx.needs_input_grad, grad, *ctx.saved_tensors)


forward.register_fake(lambda x, bias: new_map(x))
backward.register_fake(lambda grad, x, bias, needs: new_grads([x], [bias], needs))
forward.register_autograd(derivative, setup_context=save_all)
