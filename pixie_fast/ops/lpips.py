"""The kernels' side of LPIPS, whose weights are frozen. `evaluation/perceptual.py` routes, and has the other side."""

from typing import Any

import torch
from torch import Tensor

from ..core.layout import new_map
from .registration import Grads, custom_op, gradients, new_grads, present, save_all

MAX_CHANNELS = 512


@custom_op("lpips_distance")
def distance(a: Tensor, b: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`[B]` in fp32: each image's mean of `weight * (RMSNorm(a) - RMSNorm(b))^2`."""
    from ..kernels.lpips import distance_forward

    return distance_forward(a, b, weight, eps)


@custom_op("lpips_distance_backward")
def backward(grad: Tensor, a: Tensor, b: Tensor, weight: Tensor, eps: float, needs: list[bool]) -> list[Tensor]:
    from ..kernels.lpips import distance_backward

    return present(distance_backward(grad, a, b, weight, eps, needs))


@custom_op("bias_relu")
def bias_relu(x: Tensor, bias: Tensor) -> Tensor:
    from ..kernels.lpips import bias_relu_forward

    return bias_relu_forward(x, bias)


def distance_derivative(ctx: Any, grad: Tensor) -> Grads:
    return *gradients(backward, ctx.needs_input_grad[:2], grad, *ctx.saved_tensors, ctx.option), None, None


def relu_derivative(ctx: Any, grad: Tensor) -> Grads:
    return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0), None


distance.register_fake(lambda a, b, weight, eps: a.new_empty(a.shape[0], dtype=torch.float32))
backward.register_fake(lambda grad, a, b, weight, eps, needs: new_grads([a, b], [], needs))
bias_relu.register_fake(lambda x, bias: new_map(x))
distance.register_autograd(distance_derivative, setup_context=save_all)
bias_relu.register_autograd(relu_derivative, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output))
