"""Keeps the portable path's tiles under torch.compile on a CPU, where they beat the compiler's own code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.layout import channels_last
from ..reference.model import autocast_dtype
from .registry import Grads, Op, Tensors

AUTOCASTS = (None, torch.bfloat16, torch.float16)


def keeps_tiles(x: Tensor) -> bool:
    """An exported program gets plain operators, so that it runs without this package."""
    exporting = torch.compiler._is_exporting_flag  # torch 2.11's compiler takes `is_exporting()` to be always true
    return torch.compiler.is_compiling() and not exporting and x.is_cpu


class Tiled(Op):
    """A portable op as one opaque call. Its backward runs it again, under autograd."""

    @staticmethod
    def portable(inputs: Tensors, options: Sequence[Any]) -> Tensor:
        raise NotImplementedError

    @classmethod
    def apply(cls, inputs: Tensors, *options: Any) -> Tensor:
        """Compiled code runs without autocast, so its state goes along as the first option."""
        return cls.call(list(inputs), [AUTOCASTS.index(autocast_dtype(inputs[0])), *options])[0]

    @classmethod
    def forward(cls, inputs: Tensors, options: Sequence[Any]) -> Tensors:
        dtype = AUTOCASTS[options[0]]
        with torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False):
            return [channels_last(cls.portable(inputs, options[1:]))]

    @classmethod
    def backward(cls, grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        with torch.inference_mode(False):  # unlike `enable_grad`, this brings autograd back inside an op
            inputs = [x.detach().requires_grad_(need) for x, need in zip(saved, needs, strict=True)]
            found = iter(
                torch.autograd.grad(cls.forward(inputs, options), [x for x in inputs if x.requires_grad], grad)
            )
        return [cls.fake_grad(i, saved[i]).copy_(next(found)) if need else None for i, need in enumerate(needs)]
