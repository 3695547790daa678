"""Small layers on channels-last maps, each in the form for which torch has its fastest CPU code."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import as_map, as_pixels
from ..core.precision import autocast, widen
from ..reference import functional
from ..reference.functional import LAYER_NORM_EPS

LEAST_FOR_ONEDNN = 20480  # torch's threshold. Under it, a dilated convolution is up to a hundred times slower


def is_on_cpu(x: Tensor) -> bool:
    """A fake tensor is nowhere."""
    return x.is_cpu and type(x) is Tensor


@functools.cache
def has_slow_products() -> bool:
    """torch gives matrix products to MKL, which uses half of each vector on AMD's processors with AVX-512."""
    capabilities = torch.cpu.get_capabilities()
    return "AMD" in capabilities.get("cpu_name", "") and bool(capabilities.get("avx512_f"))


def as_kernel(matrix: Tensor, size: int) -> Tensor:
    """`[outputs, size * size * inputs]` as a channels-last convolution weight."""
    return as_map(matrix.unflatten(1, (size, size, -1)))


def prepared(weight: Tensor) -> Tensor:
    """A convolution's weight or bias as every tile will use it."""
    return autocast(weight).to(memory_format=torch.channels_last) if weight.dim() == 4 else autocast(weight)


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, groups: int = 1) -> Tensor:
    """A 1 x 1 convolution. On one thread torch leaves it to a slower BLAS unless it is dilated, to no effect."""
    alone = x.is_cpu and torch.get_num_threads() == 1 and x.numel() > LEAST_FOR_ONEDNN
    dilation = 2 if alone and torch.backends.mkldnn.is_available() and weight.dtype == torch.float32 else 1
    return F.conv2d(x.to(weight.dtype), weight, bias, dilation=dilation, groups=groups)


class AddProduct(torch.autograd.Function):
    """`addcmul`, whose own backward spends two more passes on multiplying by one."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        _, needs_a, needs_b = ctx.needs_input_grad
        ctx.save_for_backward(b if needs_a else None, a if needs_b else None)
        return torch.addcmul(total, a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *(None if other is None else grad * other for other in ctx.saved_tensors)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return AddProduct.apply(total, a, b) if torch.is_grad_enabled() else torch.addcmul(total, a, b)


def gelu_(x: Tensor) -> Tensor:
    """It may overwrite `x`. oneDNN's GELU takes only tensors that are contiguous as they stand."""
    return as_map(F.gelu(as_pixels(x)) if x.requires_grad else torch.ops.aten.gelu_(as_pixels(x)))


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu_(x + bias.to(x.dtype)[:, None, None])


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """In fp32: on a CPU, torch sums a 16-bit norm's weight gradients in 16 bits."""
    if weight is None:
        return x
    pixels, weight = widen(as_pixels(x)), widen(weight)
    if bias is not None:
        return as_map(F.layer_norm(pixels, weight.shape, weight, widen(bias), LAYER_NORM_EPS))
    if pixels.requires_grad and torch.is_grad_enabled():
        return functional.layer_norm(as_map(pixels), weight, None)
    normed, mean, inverse_std = torch.native_layer_norm(pixels, weight.shape, weight, None, LAYER_NORM_EPS)
    return as_map(normed.addcmul_(mean * inverse_std, weight))  # torch gives these statistics no gradient
