"""The layout of maps: channels-last."""

import torch
from torch import Tensor


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


def as_pixels(x: Tensor) -> Tensor:
    """`[B, C, H, W]` as `[B, H, W, C]`."""
    return x.permute(0, 2, 3, 1)


def as_map(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)


def new_map(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised channels-last map, by default of the shape of `like`."""
    return torch.empty(shape or like.shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def new_field(m: Tensor, patch: int) -> Tensor:
    return new_map(m, m.shape[0], m.shape[1], m.shape[2] * patch, m.shape[3] * patch)
