"""Checks an op's arguments before any launch. Every error names the argument."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..reference.functional import PATCH, DPPBWeights, GDFNWeights, MDTAWeights, SCCWeights
from ..reference.model import autocast_dtype


def check_tensor(name: str, tensor: Tensor | None, dims: int) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {getattr(tensor, 'dtype', type(tensor))}")
    if tensor.dim() != dims:
        raise ValueError(f"{name} must have {dims} dimensions, got {list(tensor.shape)}")
    return tensor


def check_map(name: str, x: Tensor) -> None:
    check_tensor(name, x, 4)
    if x.shape[1] == 0 or x.shape[2] == 0 or x.shape[3] == 0:
        raise ValueError(f"{name} must be [B, C, H, W] with at least one channel and pixel, got {list(x.shape)}")


def check_like(x: Tensor, **expected: tuple[Tensor | None, Sequence[int]]) -> None:
    """Each tensor has its shape, and the device and dtype of `x`. Autocast lets dtypes differ."""
    for name, (given, shape) in expected.items():
        tensor = check_tensor(name, given, len(shape))
        if tensor.shape != tuple(shape):
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but the input is on {x.device}")
        if tensor.dtype != x.dtype and (autocast_dtype(x) is None or tensor.dtype == torch.float64):
            raise TypeError(f"{name} is {tensor.dtype}, but the input is {x.dtype}")


def check_patch(patch: int) -> None:
    if not isinstance(patch, int) or patch < 1:
        raise ValueError(f"patch must be a positive integer, got {patch!r}")


def check_mdta(x: Tensor, weights: MDTAWeights, channels: int) -> None:
    check_tensor("temperature", weights.temperature, 3)
    heads = weights.temperature.shape[0]
    if heads == 0 or channels % heads:
        raise ValueError(f"temperature has {heads} heads, which does not divide {channels} channels")
    check_like(
        x,
        qkv_weight=(weights.qkv_weight, (3 * channels, channels, 1, 1)),
        dwconv_weight=(weights.dwconv_weight, (3 * channels, 1, 3, 3)),
        temperature=(weights.temperature, (heads, 1, 1)),
        project_weight=(weights.project_weight, (channels, channels, 1, 1)),
    )


def check_gdfn(x: Tensor, weights: GDFNWeights) -> None:
    channels, hidden = x.shape[1], check_tensor("project_out_weight", weights.project_out_weight, 4).shape[1]
    check_like(
        x,
        project_in_weight=(weights.project_in_weight, (2 * hidden, channels, 1, 1)),
        dwconv_weight=(weights.dwconv_weight, (2 * hidden, 1, 3, 3)),
        project_out_weight=(weights.project_out_weight, (channels, hidden, 1, 1)),
    )


def check_whole_patches(x: Tensor, patch: int) -> None:
    if x.shape[2] % patch or x.shape[3] % patch:
        raise ValueError(f"x must have a height and width that are multiples of {patch}, got {list(x.shape)}")


def check_scc(x: Tensor, weights: SCCWeights, patch: int) -> None:
    check_whole_patches(x, patch)
    check_tensor("compress_weight", weights.compress_weight, 4)
    dim, folded = weights.compress_weight.shape[0], patch * patch * x.shape[1]
    check_like(
        x,
        compress_weight=(weights.compress_weight, (dim, folded, 1, 1)),
        compress_bias=(weights.compress_bias, (dim,)),
        expand_weight=(weights.expand_weight, (folded, dim, 1, 1)),
        expand_bias=(weights.expand_bias, (folded,)),
    )
    check_mdta(x, weights.mdta, dim)


def check_dppb(x: Tensor, m: Tensor, weights: DPPBWeights) -> None:
    check_whole_patches(x, PATCH)
    batch, channels, height, width = x.shape
    field = (3 if weights.attention is None else 6) * channels
    hidden = check_tensor("fc1_weight", weights.fc1_weight, 4).shape[0]
    check_like(
        x,
        m=(m, (batch, field, height // PATCH, width // PATCH)),
        fc1_weight=(weights.fc1_weight, (hidden, channels, 1, 1)),
        fc1_bias=(weights.fc1_bias, (hidden,)),
        fc2_weight=(weights.fc2_weight, (channels, hidden, 1, 1)),
        fc2_bias=(weights.fc2_bias, (channels,)),
    )
    if weights.smooth_weight is not None or weights.smooth_bias is not None:
        check_like(
            x, smooth_weight=(weights.smooth_weight, (field, 1, 3, 3)), smooth_bias=(weights.smooth_bias, (field,))
        )
    if weights.attention is not None:
        check_scc(x, weights.attention, PATCH)
