"""Which dtype a step runs in. The ops cast their arguments once, as autocast would, and then run without it."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .reference.model import autocast_dtype


def autocast(x: Tensor) -> Tensor:
    """`x` as a convolution would see it. An op's dots run in the dtype of the tensors that pass through here."""
    return x.to(autocast_dtype(x) or x.dtype)


def residual_stream(x: Tensor) -> Tensor:
    """`x` in the dtype that `x + convolution(x)` has."""
    return x.to(torch.promote_types(x.dtype, autocast_dtype(x) or x.dtype))


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> AbstractContextManager:
    return nullcontext() if autocast_dtype(x) is None else torch.autocast(x.device.type, enabled=False)
