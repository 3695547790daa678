"""Where the commands run, and in what precision."""

import os

import torch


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
