"""The host side that all kernels share: definition, launch and precision."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

Grads = tuple[Tensor | None, ...]

# Programs that share a long sum. It is a constant, so the order of the sum does not depend on the device's size.
SUM_PROGRAMS = 512

# Added to every launch.
FAMILY_SETTINGS: dict[str, dict[str, int]] = {
    "hopper": {"maxnreg": 255},  # without a stated limit, ptxas spills a few registers to reach a round number
    "nvidia": {"maxnreg": 255},
    "amd": {"num_warps": 4, "matrix_instr_nonkdim": 16},  # its warps are twice as wide; four may use every register
    "interpreter": {},
}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, never specialised on a parameter annotated `int`: a new batch or image size compiles nothing."""
    sizes = [name for name, kind in inspect.get_annotations(function).items() if kind is int]
    return triton.jit(function, do_not_specialize=sizes)


@functools.cache
def family(device: torch.device) -> str:
    """Which launch settings suit the device. Hopper's tensor cores read weights from shared memory, not registers."""
    if device.type != "cuda":
        return "interpreter"
    return "amd" if torch.version.hip else "hopper" if torch.cuda.get_device_capability(device)[0] == 9 else "nvidia"


def is_amd(x: Tensor) -> bool:
    return family(x.device) == "amd"


def has_large_tiles(x: Tensor) -> bool:
    return family(x.device) == "hopper" and x.element_size() == 2


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
    """Runs `kernel` on the device of its first argument. Only axis 0 of `grid` may pass 65,535."""
    if 0 not in grid:
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **settings | FAMILY_SETTINGS[family(args[0].device)])


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def block(size: int, largest: int = 1 << 20, smallest: int = 16) -> int:
    """The power of two that holds `size`, within bounds. A dot needs at least 16."""
    return max(smallest, min(largest, 1 << (size - 1).bit_length()))


def splits(tiles: int, programs_each: int) -> int:
    """How many ways to split a sum over `tiles` so that the launch fills a device."""
    return max(1, min(tiles, SUM_PROGRAMS // max(1, programs_each)))


def precision(x: Tensor) -> str:
    """How fp32 dots run in an op on `x`: as cuDNN's convolutions do, and in a 16-bit op always on tensor cores."""
    allowed = x.dtype != torch.float32 or torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return "tf32" if allowed and family(x.device) in ("hopper", "nvidia") else "ieee"


def dense(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.contiguous() for x in tensors)


def new_sums(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised fp32 buffer."""
    return like.new_empty(shape, dtype=torch.float32)
