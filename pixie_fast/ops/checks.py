"""Checks an op's arguments before any launch. Every error names the argument."""

import torch
from torch import Tensor

from ..reference.functional import MDTAWeights
from ..reference.model import autocast_dtype

AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_tensor(name: str, tensor: Tensor | None, dims: int) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {getattr(tensor, 'dtype', type(tensor))}")
    if tensor.dim() != dims:
        raise ValueError(f"{name} must have {dims} dimensions, got {list(tensor.shape)}")
    return tensor


def check_map(name: str, x: Tensor) -> None:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() == 4) or 0 in x.shape[1:]:
        check_tensor(name, x, 4)
        raise ValueError(f"{name} must be [B, C, H, W] with at least one channel and pixel, got {list(x.shape)}")


def check_like(x: Tensor, **expected: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Each tensor has its shape, and the device and dtype of `x`. Autocast lets dtypes differ."""
    device, dtypes = x.device, (x.dtype,) if autocast_dtype(x) is None else (x.dtype, *AUTOCAST_DTYPES)
    for name, (given, shape) in expected.items():
        if isinstance(given, Tensor) and given.shape == shape and given.dtype in dtypes and given.device == device:
            continue
        tensor = check_tensor(name, given, len(shape))
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the input is on {device}")
        raise TypeError(f"{name} is {tensor.dtype}, but the input is {x.dtype}")


def check_patch(patch: int) -> None:
    if not isinstance(patch, int) or patch < 1:
        raise ValueError(f"patch must be a positive integer, got {patch!r}")


def check_mdta(x: Tensor, weights: MDTAWeights, channels: int, **more: tuple[Tensor, tuple[int, ...]]) -> None:
    heads = check_tensor("temperature", weights.temperature, 3).shape[0]
    if heads == 0 or channels % heads:
        raise ValueError(f"temperature has {heads} heads, which does not divide {channels} channels")
    check_like(
        x,
        **more,
        qkv_weight=(weights.qkv_weight, (3 * channels, channels, 1, 1)),
        dwconv_weight=(weights.dwconv_weight, (3 * channels, 1, 3, 3)),
        temperature=(weights.temperature, (heads, 1, 1)),
        project_weight=(weights.project_weight, (channels, channels, 1, 1)),
    )


def check_whole_patches(x: Tensor, patch: int) -> None:
    if x.shape[2] % patch or x.shape[3] % patch:
        raise ValueError(f"x must have a height and width that are multiples of {patch}, got {list(x.shape)}")
