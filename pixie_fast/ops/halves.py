"""What the ops of a denoising block's two halves share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.halves import Half
from ..core.layout import new_map
from ..core.precision import autocast, autocast_matrices, residual_stream
from ..reference.functional import Biases
from .registration import Grads, finished, gradients
from .tiled import tiled

MAX_CHANNELS = 1024


def frame_shapes(x: Tensor, half: Half) -> dict[str, Any]:
    """What `check_like` is to expect of the norm and the biases."""
    expected: dict[str, Any] = {}
    channels = x.shape[1:2]
    if half.bias is not None:
        expected["bias"] = half.bias, channels
    if half.weight is not None or half.bias is not None:
        expected["weight"] = half.weight, channels
    if half.biases is not None:
        shapes = half.weights[0].shape[:1], half.weights[0].shape[:1], channels
        expected |= dict(zip(Biases._fields, zip(half.biases, shapes, strict=True), strict=True))
    return expected


def for_kernels(x: Tensor, half: Half) -> list[Any]:
    """A custom op's arguments. The first two convolutions' biases go with the depthwise weight, as two more taps."""
    pointwise, depthwise, *rest = autocast_matrices(x, half.weights)
    last = None
    if half.biases is not None:
        first, second, last = half.biases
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
