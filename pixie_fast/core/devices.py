"""Where the commands run, in what precision, and how pictures get there."""

import functools
import os

import torch
from torch import Tensor


def choose(name: str | torch.device | None = None) -> torch.device:
    """By default the accelerator, if there is one; under torchrun, this process's own."""
    if name is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        name = "cpu" if accelerator is None else accelerator.type
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}") from error
    return device


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@functools.cache
def copy_stream(gpu: torch.device, to_gpu: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


def moved(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)` of a complete tensor. To or from a GPU, the copy overlaps the work of other threads."""
    if {x.device.type, device.type} != {"cpu", "cuda"}:
        return x.to(device)
    with torch.cuda.stream(copy_stream(device if x.is_cpu else x.device, x.is_cpu)):
        copy = x.to(device)
    if copy.is_cuda:
        copy.record_stream(torch.cuda.current_stream(device))
    return copy
