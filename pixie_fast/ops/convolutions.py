"""Two of the model's steps whose forward is cuDNN's and whose backward is a kernel. The model routes them itself."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import channels_last, new_map
from . import activation
from .registration import Grads, call, custom_op, finished, gradients, new_grads, save_all


class Down(torch.autograd.Function):
    """`x` itself, and its 4 x 4 convolution of stride 2. Backward adds their gradients as it computes the second."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        return x, F.conv2d(x, weight, stride=2, padding=1)

    @staticmethod
    def backward(ctx: Any, other: Tensor, grad: Tensor) -> Grads:
        x, weight = ctx.saved_tensors
        d_weight = None
        if ctx.needs_input_grad[1]:
            geometry = (2, 2), (1, 1), (1, 1), False, (0, 0), 1
            d_weight = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, (False, True, False))[1]
        return call(down_backward, grad, weight, other), d_weight


@custom_op("down_backward")
def down_backward(grad: Tensor, weight: Tensor, other: Tensor) -> Tensor:
    from ..kernels import conv_backward

    return conv_backward.down_backward(grad, weight, other)


@custom_op("gelu_conv")
def gelu_conv(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`bias_gelu(x, shift)`, which is not saved, then a 3 x 3 convolution with few outputs."""
    return channels_last(F.conv2d(activation.forward.function(x, shift), weight, bias, padding=1))


@custom_op("gelu_conv_backward")
def gelu_conv_backward(
    grad: Tensor, x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, needs: list[bool]
) -> list[Tensor]:
    from ..kernels import conv_backward

    return finished(conv_backward.gelu_conv_backward(grad, x, shift, weight, needs), [shift, weight, bias])


def derivative(ctx: Any, grad: Tensor) -> Grads:
    return gradients(gelu_conv_backward, ctx.needs_input_grad, grad, *ctx.saved_tensors)


down_backward.register_fake(lambda grad, weight, other: new_map(other))
gelu_conv.register_fake(lambda x, shift, weight, bias: new_map(x, x.shape[0], weight.shape[0], *x.shape[2:]))
gelu_conv_backward.register_fake(lambda grad, x, *rest: new_grads([x], rest[:3], rest[3]))
gelu_conv.register_autograd(derivative, setup_context=save_all)
