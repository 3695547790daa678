"""The host side that all kernels share: definition, settings, launch and precision."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch import Tensor

from .. import configs, tuned

Grads = tuple[Tensor | None, ...]  # those of weights are partial sums, until they are `summed`

MOST_PROGRAMS = 1 << 14  # that may share a map's tiles between them

_rehearsals: list[set[configs.Key]] = []


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, never specialised on a parameter annotated `int`: a new batch or image size compiles nothing."""
    sizes = [name for name, kind in inspect.get_annotations(function).items() if kind is int]
    return triton.jit(function, do_not_specialize=sizes)


def target_of(device: torch.device) -> str:
    """A GPU's instruction set, such as `sm_90` or `gfx942`."""
    gpu = torch.cuda.get_device_properties(device)
    return gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def family_of(target: str) -> str:
    """Hopper's tensor cores read weights from shared memory, not registers. RDNA's warps are half as wide as CDNA's."""
    if target.startswith("gfx"):
        return "cdna" if target.startswith("gfx9") else "rdna"
    return "hopper" if target == "sm_90" else "ampere"


@functools.cache
def family(device: torch.device) -> str:
    """Which launch settings suit the device."""
    return family_of(target_of(device)) if device.type == "cuda" else "interpreter"


@functools.cache
def key_of(name: str, dtype: torch.dtype, width: int) -> configs.Key:
    width = in_parts(width) if in_parts(width) in configs.THIRDS else block(width, configs.WIDTHS[-1])
    return configs.Key(name, str(dtype).removeprefix("torch."), width)


def settings(name: str, like: Tensor, width: int = 1) -> dict[str, Any]:
    """The launch settings of `name` in configs.py, for the device and dtype of `like` and `width` channels."""
    key, device = key_of(name, like.dtype, width), like.device
    if _rehearsals:
        _rehearsals[-1].add(key)
    return configs.defaults(key, family(device)) | tuned.of(device).get(key, {})


@contextmanager
def rehearsal() -> Iterator[set[configs.Key]]:
    """Inside, in every thread, a launch only compiles. It lists the keys whose settings were read."""
    _rehearsals.append(set())
    try:
        yield _rehearsals[-1]
    finally:
        _rehearsals.pop()


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, programs: int = 0, **options: Any) -> None:
    """Runs `kernel` on the device of its first argument. Only axis 0 of `grid` may pass 65,535.

    `programs`, of the settings, has already shaped the grid.
    """
    if 0 in grid:
        return
    if options.get("maxnreg") == 0:
        del options["maxnreg"]
    first = args[0][0] if type(args[0]) is tuple else args[0]
    if first.is_cuda and first.get_device() != torch.accelerator.current_device_index():
        with torch.cuda.device_of(first):
            launch(kernel, grid, *args, **options)
    elif _rehearsals:
        kernel.warmup(*args, grid=grid, **options)
    else:
        kernel[grid](*args, **options)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


@functools.cache
def block(size: int, largest: int = 1 << 20, smallest: int = 16) -> int:
    """The power of two that holds `size`, within bounds. A dot needs at least 16."""
    return max(smallest, min(largest, 1 << (size - 1).bit_length()))


@functools.cache
def in_parts(size: int) -> int:
    """`block`, or three quarters of it where that holds `size` in parts that a dot can take (thirds.py)."""
    return 3 * block(size) // 4 if 32 < size <= 3 * block(size) // 4 else block(size)


def splits(tiles: int, programs_each: int, config: dict[str, Any]) -> int:
    """How many ways to split `tiles` so that the launch has about the programs that `config` asks for."""
    return max(1, min(tiles, min(config["programs"], MOST_PROGRAMS) // max(1, programs_each)))


def precision(x: Tensor) -> str:
    """How fp32 dots run in an op on `x`: as cuDNN's convolutions do, and in a 16-bit op always on tensor cores."""
    allowed = x.dtype != torch.float32 or torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return "tf32" if allowed and family(x.device) in ("hopper", "ampere") else "ieee"


def dense(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.contiguous() for x in tensors]


def new_sums(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised fp32 buffer."""
    return like.new_empty(shape, dtype=torch.float32)
