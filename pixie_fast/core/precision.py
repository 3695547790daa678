"""Which dtype a step runs in. The ops cast their arguments once, as autocast would, and then run without it."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..reference.model import autocast_dtype


def autocast(x: Tensor) -> Tensor:
    """`x` as a convolution would see it. An op's dots run in the dtype of the tensors that pass through here."""
    return x if (dtype := autocast_dtype(x)) is None else x.to(dtype)


def residual_stream(x: Tensor) -> Tensor:
    """`x` in the dtype that `x + convolution(x)` has."""
    return x if (dtype := autocast_dtype(x)) is None else x.to(torch.promote_types(x.dtype, dtype))


def autocast_matrices(x: Tensor, weights: Sequence[Any]) -> Sequence[Any]:
    """Casts the 1 x 1 convolutions' weights. Kernels read the small ones in any dtype, which saves a launch each."""
    if (dtype := autocast_dtype(x)) is None:
        return weights
    return [w.to(dtype) if w is not None and w.dim() == 4 and w.shape[2] == 1 else w for w in weights]


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> AbstractContextManager:
    return nullcontext() if autocast_dtype(x) is None else torch.autocast(x.device.type, enabled=False)


class WithoutTF32(ContextDecorator):
    """Makes a GPU's fp32 as exact as a CPU's. torch's setting is global, so the last thread to leave restores it."""

    def __init__(self) -> None:
        self.lock, self.inside = threading.Lock(), 0
        self.changed: list[Any] = []

    def __enter__(self) -> None:
        with self.lock:
            if not self.inside:
                settings: Any = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
                self.changed = [x for x in settings if x.fp32_precision == "tf32"]
                for setting in self.changed:
                    setting.fp32_precision = "ieee"
            self.inside += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.inside -= 1
            for setting in () if self.inside else self.changed:
                setting.fp32_precision = "tf32"


without_tf32 = WithoutTF32()
