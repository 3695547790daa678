"""A convolution's bias and the GELU after it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import portable
from .checks import check_like, check_map
from .dispatch import use_triton
from .registry import Grads, Op, Tensors


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """`GELU(x + bias)`, in the dtype of `x`. `bias` is `[C]`."""
    check_map("x", x)
    check_like(x, bias=(bias, x.shape[1:2]))
    if use_triton("bias_gelu", x):
        return BiasGELU.call([x, bias], [])[0]
    return portable.bias_gelu(x, bias)


class BiasGELU(Op, name="bias_gelu"):
    @staticmethod
    def forward(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.bias_gelu import bias_gelu_forward

        return [bias_gelu_forward(*inputs)]

    @staticmethod
    def backward(grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        from ..kernels.bias_gelu import bias_gelu_backward

        return bias_gelu_backward(grad, saved[0], saved[1], needs)
