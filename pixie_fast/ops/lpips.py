"""The kernels' side of LPIPS, whose weights are frozen. `evaluation/perceptual.py` routes, and has the other side."""

from typing import Any

import torch
from torch import Tensor

from ..core.layout import new_map
from .registration import Grads, call, custom_op, gradients, new_grads, present, save_all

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


@custom_op("bias_relu_pool")
def bias_relu_pool(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """`bias_relu`, and the largest of each 2 x 2 of it."""
    from ..kernels.lpips import pool_forward

    return pool_forward(x, bias)


@custom_op("bias_relu_pool_backward")
def pool_backward(grad: Tensor, d_pooled: Tensor, out: Tensor) -> Tensor:
    from ..kernels import lpips

    return lpips.pool_backward(grad, d_pooled, out)


def distance_derivative(ctx: Any, grad: Tensor) -> Grads:
    return *gradients(backward, ctx.needs_input_grad[:2], grad, *ctx.saved_tensors, ctx.option), None, None


def relu_derivative(ctx: Any, grad: Tensor) -> Grads:
    return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0), None


distance.register_fake(lambda a, b, weight, eps: a.new_empty(a.shape[0], dtype=torch.float32))
backward.register_fake(lambda grad, a, b, weight, eps, needs: new_grads([a, b], [], needs))
bias_relu.register_fake(lambda x, bias: new_map(x))
bias_relu_pool.register_fake(lambda x, bias: (new_map(x), new_map(x, *x.shape[:2], x.shape[2] // 2, x.shape[3] // 2)))
pool_backward.register_fake(lambda grad, d_pooled, out: new_map(out))
distance.register_autograd(distance_derivative, setup_context=save_all)
bias_relu.register_autograd(relu_derivative, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output))
bias_relu_pool.register_autograd(
    lambda ctx, *grads: (call(pool_backward, *grads, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[0]),
)
