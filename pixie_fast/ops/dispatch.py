"""Chooses between the Triton kernels and the portable path."""

import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class PortablePathWarning(UserWarning):
    """No kernel covers an op on a GPU, so it runs in torch operators."""


class _Choice(threading.local):  # torch.compile can trace and guard this, unlike a ContextVar
    def __init__(self) -> None:
        self.backend: str | None = None


_choice = _Choice()
_warned: set[str] = set()


@contextmanager
def backend(name: Literal["triton", "torch"]) -> Iterator[None]:
    """Runs this thread's ops on the Triton kernels or on the portable path.

    By default they run on Triton on CUDA and ROCm, and in torch operators elsewhere. Under "triton", an op that no
    kernel covers raises. Backward always runs on the backend that its forward used.
    """
    if name not in ("triton", "torch"):
        raise ValueError(f"backend must be 'triton' or 'torch', got {name!r}")
    previous, _choice.backend = _choice.backend, name
    try:
        yield
    finally:
        _choice.backend = previous


def prefers_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def wants_triton(x: Tensor) -> bool:
    """Whether ops on `x` go to the kernels where these cover them."""
    if _choice.backend is None:
        return prefers_triton(x.device)
    return _choice.backend == "triton"


def device_gap(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, if they cannot."""
    if not HAS_TRITON:
        return "Triton is not installed"
    if device.type != "cuda":
        return None if INTERPRETED and device.type == "cpu" else f"the kernels need a GPU, and the input is on {device}"
    if torch.version.hip is None and torch.cuda.get_device_properties(device).major < 8:
        return "the kernels need compute capability 8.0 or newer"
    return None


def width_gap(width: int, limit: int, what: str = "channels") -> str | None:
    return f"the kernels take at most {limit} {what}" if width > limit else None


def use_triton(op: str, x: Tensor, shape_gap: str | None = None) -> bool:
    """Whether `op` runs on Triton. `shape_gap` says why no kernel covers this shape, if none does."""
    if not wants_triton(x):
        return False
    gap = device_gap(x.device) or shape_gap or (None if x.dtype in KERNEL_DTYPES else f"no kernel takes {x.dtype}")
    if gap is None:
        return True
    if _choice.backend == "triton":
        raise NotImplementedError(f"{op} cannot run under backend('triton'): {gap}")
    if not torch.compiler.is_compiling() and (message := f"{op} takes the portable path: {gap}") not in _warned:
        _warned.add(message)
        warnings.warn(message, PortablePathWarning, stacklevel=3)
    return False
