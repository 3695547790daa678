"""The paper's formulas as functions of maps `[B, C, H, W]` and weights. Each fused op has its twin here."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

PATCH = 16
LAYER_NORM_EPS = 1e-5
RMS_NORM_EPS = 1e-6
L2_NORM_EPS = 1e-12


class MDTAWeights(NamedTuple):
    """The weights of an MDTA over C channels."""

    qkv_weight: Tensor  # [3C, C, 1, 1]
    dwconv_weight: Tensor  # [3C, 1, 3, 3]
    temperature: Tensor  # [heads, 1, 1]
    project_weight: Tensor  # [C, C, 1, 1]


class GDFNWeights(NamedTuple):
    """The weights of a GDFN over C channels, with h hidden channels."""

    project_in_weight: Tensor  # [2h, C, 1, 1]
    dwconv_weight: Tensor  # [2h, 1, 3, 3]
    project_out_weight: Tensor  # [C, h, 1, 1]


class SCCWeights(NamedTuple):
    """The weights of an SCC attention over D = `attn_dim` channels. A folded patch has N = patch * patch * C."""

    compress_weight: Tensor  # [D, N, 1, 1]
    compress_bias: Tensor  # [D]
    qkv_weight: Tensor  # [3D, D, 1, 1]
    dwconv_weight: Tensor  # [3D, 1, 3, 3]
    temperature: Tensor  # [1, 1, 1]
    project_weight: Tensor  # [D, D, 1, 1]
    expand_weight: Tensor  # [N, D, 1, 1]
    expand_bias: Tensor  # [N]

    @property
    def mdta(self) -> MDTAWeights:
        return MDTAWeights(self.qkv_weight, self.dwconv_weight, self.temperature, self.project_weight)


class DPPBWeights(NamedTuple):
    """The weights of a DPPB over C channels, after its token-grid `modulation`. The field has K = 6C channels."""

    smooth_weight: Tensor | None  # [K, 1, 3, 3]; None holds the field constant over each patch
    smooth_bias: Tensor | None  # [K]
    fc1_weight: Tensor  # [hidden, C, 1, 1]
    fc1_bias: Tensor  # [hidden]
    fc2_weight: Tensor  # [C, hidden, 1, 1]
    fc2_bias: Tensor  # [C]
    attention: SCCWeights | None  # None leaves only the FFN step, and K = 3C

    @property
    def smooth(self) -> tuple[Tensor, Tensor]:
        assert self.smooth_weight is not None and self.smooth_bias is not None
        return self.smooth_weight, self.smooth_bias

    @property
    def ffn(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.fc1_weight, self.fc1_bias, self.fc2_weight, self.fc2_bias


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A zero-padded depthwise 3 x 3 convolution."""
    return F.conv2d(x, weight, bias, padding=1, groups=weight.shape[0])


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """LayerNorm over each pixel's channels."""
    centred = x - x.mean(1, keepdim=True)
    inverse_std = torch.rsqrt(centred.square().mean(1, keepdim=True) + LAYER_NORM_EPS).to(x.dtype)
    return centred * inverse_std * weight[:, None, None] + bias[:, None, None]


def mdta(x: Tensor, weights: MDTAWeights) -> Tensor:
    """Multi-Dconv head transposed attention: attention between channels, not between positions."""
    qkv = depthwise(F.conv2d(x, weights.qkv_weight), weights.dwconv_weight)
    heads = weights.temperature.shape[0]
    q, k, v = (rearrange(t, "b (head c) h w -> b head c (h w)", head=heads) for t in qkv.chunk(3, dim=1))
    q = F.normalize(q, dim=-1, eps=L2_NORM_EPS)
    k = F.normalize(k, dim=-1, eps=L2_NORM_EPS)
    attention = torch.softmax(weights.temperature * (q @ k.mT), dim=-1)
    mixed = rearrange(attention @ v, "b head c (h w) -> b (head c) h w", h=x.shape[2])
    return F.conv2d(mixed, weights.project_weight)


def gdfn(x: Tensor, weights: GDFNWeights) -> Tensor:
    """Gated-Dconv feed-forward network."""
    a, b = depthwise(F.conv2d(x, weights.project_in_weight), weights.dwconv_weight).chunk(2, dim=1)
    return F.conv2d(F.gelu(a) * b, weights.project_out_weight)


def layer_norm_mdta(x: Tensor, weight: Tensor, bias: Tensor, weights: MDTAWeights) -> Tensor:
    """The first half of a denoising block."""
    return x + mdta(layer_norm(x, weight, bias), weights)


def layer_norm_gdfn(x: Tensor, weight: Tensor, bias: Tensor, weights: GDFNWeights) -> Tensor:
    """The second half of a denoising block."""
    return x + gdfn(layer_norm(x, weight, bias), weights)


def modulation_field(m: Tensor, weight: Tensor, bias: Tensor, patch: int = PATCH) -> Tensor:
    """Token-grid modulation to a continuous per-pixel field: DWConv(Up(m))."""
    return depthwise(F.interpolate(m, scale_factor=patch, mode="bilinear", align_corners=False), weight, bias)


def rms_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float = RMS_NORM_EPS) -> Tensor:
    """Mod(RMSNorm(x); scale, shift), with the norm over each pixel's channels."""
    inverse_rms = torch.rsqrt(x.square().mean(1, keepdim=True) + eps).to(x.dtype)
    return scale * (x * inverse_rms) + shift


def gated_residual(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    """The AdaLN-Zero residual step."""
    return x + gate * update


def scc_attention(x: Tensor, weights: SCCWeights, patch: int = PATCH) -> Tensor:
    """Spatial-channel compaction: MDTA on one short token for each patch."""
    folded = rearrange(x, "b c (h p) (w q) -> b (p q c) h w", p=patch, q=patch)
    tokens = F.conv2d(folded, weights.compress_weight, weights.compress_bias)
    expanded = F.conv2d(mdta(tokens, weights.mdta), weights.expand_weight, weights.expand_bias)
    return rearrange(expanded, "b (p q c) h w -> b c (h p) (w q)", p=patch, q=patch)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """The end of `GELU(conv(x))`, for a convolution that has left out its bias."""
    return F.gelu(x + bias.to(x.dtype)[:, None, None])


def ffn(x: Tensor, fc1_weight: Tensor, fc1_bias: Tensor, fc2_weight: Tensor, fc2_bias: Tensor) -> Tensor:
    """The per-pixel feed-forward network."""
    return F.conv2d(F.gelu(F.conv2d(x, fc1_weight, fc1_bias)), fc2_weight, fc2_bias)


def dppb(x: Tensor, m: Tensor, weights: DPPBWeights) -> Tensor:
    """Equations 4 and 5, from the modulation `m` on the token grid."""
    if weights.smooth_weight is None:
        field = F.interpolate(m, scale_factor=PATCH, mode="nearest").to(m.dtype)
    else:
        field = modulation_field(m, *weights.smooth)
    chunks = field.split(x.shape[1], dim=1)
    if weights.attention is not None:
        scale, shift, gate = chunks[:3]
        x = gated_residual(x, gate, scc_attention(rms_norm_modulate(x, scale, shift), weights.attention))
    scale, shift, gate = chunks[-3:]
    return gated_residual(x, gate, ffn(rms_norm_modulate(x, scale, shift), *weights.ffn))
