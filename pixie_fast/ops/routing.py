"""`route`, the only place that chooses between the Triton kernels, the portable path and the reference's operators."""

import functools
import importlib.util
import os
import shutil
import sys
import sysconfig
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Literal

import torch
from torch import Tensor

from ..core.private import ORDINARY, is_transformed

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DEVICES = ("cuda",)  # which is ROCm's name too
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Route(Enum):
    """On the two compiled routes, code must not branch on a size, nor return a view of a map.

    The first would recompile for a new size, and with dynamic shapes Inductor fails on a view saved for backward.
    """

    KERNELS = auto()
    COMPILED_KERNELS = auto()
    TILES = auto()  # the portable path
    COMPILED_TILES = auto()  # on a CPU, where tiles beat the compiler's own code
    PLAIN = auto()  # the reference's operators, which every transform and tensor subclass knows


ON_KERNELS = (Route.KERNELS, Route.COMPILED_KERNELS)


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


def route(name: str, x: Tensor, *others: Tensor | None, gap: str | None = None) -> Route:
    """How the step `name` runs on these tensors. `gap` says why no kernel covers their shapes, if none does."""
    for tensor in (x, *others):
        if type(tensor) not in ORDINARY:
            return Route.PLAIN
    if is_transformed():
        return Route.PLAIN
    compiling, chosen, device = torch.compiler.is_dynamo_compiling(), _choice.backend, x.device
    if chosen == "triton" or (chosen is None and device.type in KERNEL_DEVICES):
        gap = (find_device_gap if compiling else device_gap)(device) or gap
        if gap is None and x.dtype in KERNEL_DTYPES:
            return Route.COMPILED_KERNELS if compiling else Route.KERNELS
        gap = gap or f"no kernel takes {x.dtype}"
        if chosen == "triton":
            raise NotImplementedError(f"{name} cannot run under backend('triton'): {gap}")
        if not compiling and gap not in _warned:
            _warned.add(gap)
            warnings.warn(f"{name} takes the portable path: {gap}", PortablePathWarning, stacklevel=3)
    if compiling:
        return Route.COMPILED_TILES if x.is_cpu else Route.PLAIN
    return Route.TILES


def is_chosen() -> bool:
    """Whether this thread is inside `backend`."""
    return _choice.backend is not None


def find_toolchain_gap() -> str | None:
    """Triton builds its launcher as a Python extension, with $CC, gcc or clang."""
    if sys.platform != "linux":  # other ports bring their own tools
        return None
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler: install gcc, or name one in CC"
    folders = [sysconfig.get_path("include", "posix_prefix"), *os.environ.get("CPATH", "").split(":")]
    if not any(os.path.isfile(f"{folder}/Python.h") for folder in folders):
        return "Triton needs Python.h: install Python's development headers"
    return None


def find_device_gap(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, if they cannot."""
    if not HAS_TRITON:
        return "Triton is not installed"
    if device.type != "cuda":
        return None if INTERPRETED and device.type == "cpu" else f"the kernels need a GPU, and the input is on {device}"
    if torch.version.hip is None and torch.cuda.get_device_properties(device).major < 8:
        return "the kernels need compute capability 8.0 or newer"
    return TOOLCHAIN_GAP


TOOLCHAIN_GAP = find_toolchain_gap()  # found now, because torch.compile cannot trace the search
device_gap = functools.cache(find_device_gap)


def width_gap(width: int, limit: int, what: str = "channels") -> str | None:
    return f"the kernels take at most {limit} {what}" if width > limit else None
