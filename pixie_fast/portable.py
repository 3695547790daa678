"""The ops in torch operators, for any device, with gradients from autograd. Like the kernels, they sum in fp32."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import functional
from .reference.functional import L2_NORM_EPS, LAYER_NORM_EPS, GDFNWeights, MDTAWeights, SCCWeights
from .reference.model import autocast_dtype


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> AbstractContextManager:
    return nullcontext() if autocast_dtype(x) is None else torch.autocast(x.device.type, enabled=False)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def as_kernel(matrix: Tensor, size: int) -> Tensor:
    """`[outputs, size * size * inputs]` as a channels-last convolution weight."""
    return matrix.unflatten(1, (size, size, -1)).permute(0, 3, 1, 2)


def modulation_field(m: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    return functional.modulation_field(channels_last(m), weight.to(memory_format=torch.channels_last), bias, patch)


def rms_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    wide = widen(x)
    normed = wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + eps)
    return torch.addcmul(shift, scale, normed.to(x.dtype))


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 1 x 1 convolution as one matrix product, which also adds the bias. The result is channels-last."""
    if torch.compiler.is_compiling():  # see the note on views in folds.py
        return F.conv2d(channels_last(x), weight, bias)
    return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """In fp32: on a CPU, torch sums a 16-bit norm's weight gradients in 16 bits."""
    normed = F.layer_norm(widen(x.permute(0, 2, 3, 1)), weight.shape, widen(weight), widen(bias), LAYER_NORM_EPS)
    return normed.to(x.dtype).permute(0, 3, 1, 2)


def layer_norm_mdta(x: Tensor, weight: Tensor, bias: Tensor, weights: MDTAWeights) -> Tensor:
    return x + mdta(layer_norm(x, weight, bias), weights)


def layer_norm_gdfn(x: Tensor, weight: Tensor, bias: Tensor, weights: GDFNWeights) -> Tensor:
    return x + functional.gdfn(layer_norm(x, weight, bias), weights)


def mdta(x: Tensor, weights: MDTAWeights) -> Tensor:
    """Divides `q k^T` by the norms, not q and k, and multiplies the projection into the attention matrix."""
    heads = weights.temperature.shape[0]
    qkv = functional.depthwise(F.conv2d(channels_last(x), weights.qkv_weight), weights.dwconv_weight)
    q, k, v = qkv.flatten(2).mT.chunk(3, dim=-1)  # [B, pixels, C]
    with without_autocast(x):
        q, k = (widen(t).unflatten(2, (heads, -1)).transpose(1, 2) for t in (q, k))
        q_norm, k_norm = (t.square().sum(2, keepdim=True).clamp_min(L2_NORM_EPS**2).sqrt() for t in (q, k))
        attention = torch.softmax(weights.temperature * (q.mT @ k / q_norm.mT / k_norm), dim=-1)
        project = widen(weights.project_weight).flatten(1).T.unflatten(0, (heads, -1))
        mix = (attention.mT @ project).flatten(1, 2).to(v.dtype)
    return (v @ mix).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


def scc_attention(x: Tensor, weights: SCCWeights, patch: int) -> Tensor:
    """`compress` with its fold is a strided convolution."""
    kernel = as_kernel(weights.compress_weight.flatten(1), patch)
    tokens = F.conv2d(channels_last(x), kernel, weights.compress_bias, stride=patch)
    expanded = pointwise(mdta(tokens, weights.mdta), weights.expand_weight, weights.expand_bias)
    rows = expanded.permute(0, 2, 3, 1).unflatten(3, (patch, -1)).transpose(2, 3)  # [B, h, patch, w, patch * C]
    return rows.reshape(x.shape[0], *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)
