"""The ops in torch operators, for any device, with gradients from autograd. Like the kernels, they sum in fp32."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from einops import rearrange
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


def modulation_field(m: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    return functional.modulation_field(channels_last(m), weight, bias, patch)


def rms_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    wide = widen(x)
    normed = wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + eps)
    return torch.addcmul(shift, scale, normed.to(x.dtype))


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 1 x 1 convolution as one matrix product, which also adds the bias. The result is channels-last."""
    return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    pixels = x.permute(0, 2, 3, 1).to(torch.promote_types(x.dtype, weight.dtype))
    weight, bias = weight.to(pixels.dtype), bias.to(pixels.dtype)
    return F.layer_norm(pixels, weight.shape, weight, bias, LAYER_NORM_EPS).permute(0, 3, 1, 2)


def layer_norm_mdta(x: Tensor, weight: Tensor, bias: Tensor, weights: MDTAWeights) -> Tensor:
    return x + mdta(layer_norm(x, weight, bias), weights)


def layer_norm_gdfn(x: Tensor, weight: Tensor, bias: Tensor, weights: GDFNWeights) -> Tensor:
    return x + functional.gdfn(layer_norm(x, weight, bias), weights)


def mdta(x: Tensor, weights: MDTAWeights) -> Tensor:
    """Divides `q k^T` by the norms, not q and k, and multiplies the projection into the attention matrix."""
    heads = weights.temperature.shape[0]
    qkv = functional.depthwise(F.conv2d(channels_last(x), weights.qkv_weight), weights.dwconv_weight)
    q, k, v = rearrange(qkv, "b c h w -> b (h w) c").chunk(3, dim=-1)
    with without_autocast(x):
        q, k = (rearrange(widen(t), "b n (head c) -> b head n c", head=heads) for t in (q, k))
        q_norm, k_norm = (t.square().sum(2, keepdim=True).clamp_min(L2_NORM_EPS**2).sqrt() for t in (q, k))
        attention = torch.softmax(weights.temperature * (q.mT @ k / q_norm.mT / k_norm), dim=-1)
        project = rearrange(widen(weights.project_weight), "o (head c) 1 1 -> head o c", head=heads)
        mix = rearrange(project @ attention, "b head o c -> b (head c) o").to(v.dtype)
    return rearrange(v @ mix, "b (h w) c -> b c h w", h=x.shape[2])


def scc_attention(x: Tensor, weights: SCCWeights, patch: int) -> Tensor:
    """`compress` with its fold is a strided convolution."""
    kernel = rearrange(weights.compress_weight, "d (p q c) 1 1 -> d c p q", p=patch, q=patch)
    tokens = F.conv2d(channels_last(x), kernel, weights.compress_bias, stride=patch)
    mixed = rearrange(mdta(tokens, weights.mdta), "b d h w -> b h w d")
    expanded = F.linear(mixed, weights.expand_weight.flatten(1), weights.expand_bias)
    return rearrange(expanded, "b h w (p q c) -> b (h p) (w q) c", p=patch, q=patch).permute(0, 3, 1, 2)
