"""What the ops of a denoising block's two halves share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.halves import Half
from ..core.layout import new_map
from ..core.precision import autocast, autocast_matrices, residual_stream
from .checks import check_like
from .registration import Grads, finished, gradients
from .tiled import tiled

MAX_CHANNELS = 1024


def check_frame(x: Tensor, half: Half) -> None:
    """The norm and the biases."""
    if half.weight is None and half.bias is not None:
        raise ValueError("weight must be given where bias is")
    expected = {name: (v, x.shape[1:2]) for name, v in (("weight", half.weight), ("bias", half.bias)) if v is not None}
    if half.biases is not None:
        shapes = half.weights[0].shape[:1], half.weights[0].shape[:1], x.shape[1:2]
        expected |= dict(zip(half.biases._fields, zip(half.biases, shapes, strict=True), strict=True))
    check_like(x, **expected)


def for_kernels(x: Tensor, half: Half) -> list[Any]:
    """A custom op's arguments. The first two convolutions' biases go with the depthwise weight, as two more taps."""
    pointwise, depthwise, *rest = autocast_matrices(x, half.weights)
    first, second, last = half.tensors[-3:]
    if half.biases is not None:
        depthwise = torch.cat([depthwise.flatten(1), second[:, None], first[:, None]], dim=1)
    return [residual_stream(x), half.weight, half.bias, pointwise, depthwise, *rest, last, half.residual]


def new_result(x: Tensor, weight: Any, bias: Any, pointwise: Tensor, *rest: Any) -> Tensor:
    return new_map(x if rest[-1] else pointwise, *x.shape)


def all_finished(grads: Grads, grad: Tensor, weights: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
    """`finished`, with the gradient of the last bias."""
    return finished((*grads, grad.sum((0, 2, 3), dtype=torch.float32)[None] if needs[-1] else None), weights)


def derivative_by(backward: Any) -> Callable[..., Grads]:
    def derivative(ctx: Any, grad: Tensor, *_: None) -> Grads:
        return *gradients(backward, ctx.needs_input_grad[:-1], grad, *ctx.saved_tensors, ctx.option), None

    return derivative


def in_compiled_tiles(name: str, x: Tensor, half: Half) -> Tensor:
    if half.residual:
        return tiled(name, [residual_stream(x)], half.tensors)
    return autocast(tiled(f"{name} alone", [residual_stream(x)], half.tensors))
