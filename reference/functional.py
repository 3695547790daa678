"""The paper's formulas as functions of maps `[B, C, H, W]` and weights. Each fused op has its twin here."""

from collections.abc import Callable
from typing import Any, NamedTuple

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


class Biases(NamedTuple):
    """The biases of an MDTA's or a GDFN's three convolutions, in a model that has them."""

    pointwise_bias: Tensor  # [3C] or [2h]
    dwconv_bias: Tensor  # [3C] or [2h]
    project_bias: Tensor  # [C]


NO_BIASES = None, None, None


class GuidedWeights(NamedTuple):
    """The weights of Retinexformer's illumination-guided attention over C channels."""

    q_weight: Tensor  # [C, C], as the next two
    k_weight: Tensor
    v_weight: Tensor
    temperature: Tensor  # [heads, 1, 1]
    project_weight: Tensor  # [C, C]
    project_bias: Tensor  # [C]
    first_taps: Tensor  # [C, 1, 3, 3], as the next: of the position embedding
    second_taps: Tensor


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

    @classmethod
    def of(cls, *tensors: Any) -> "DPPBWeights":
        """From all the tensors in a row. SCC's may be missing, or None."""
        attention = SCCWeights(*tensors[6:]) if len(tensors) > 6 and tensors[6] is not None else None
        return cls(*tensors[:6], attention)  # type: ignore[call-arg]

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


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """LayerNorm over each pixel's channels. With no bias the mean stays in, and with no weight there is no norm."""
    if weight is None:
        return x
    centred = x - x.mean(1, keepdim=True)
    inverse_std = torch.rsqrt(centred.square().mean(1, keepdim=True) + LAYER_NORM_EPS).to(x.dtype)
    if bias is None:
        return x * inverse_std * weight[:, None, None]
    return centred * inverse_std * weight[:, None, None] + bias[:, None, None]


def channel_attention(qkv: Tensor, temperature: Tensor) -> Tensor:
    """Attention between channels, not between positions."""
    heads = temperature.shape[0]
    q, k, v = (rearrange(t, "b (head c) h w -> b head c (h w)", head=heads) for t in qkv.chunk(3, dim=1))
    q = F.normalize(q, dim=-1, eps=L2_NORM_EPS)
    k = F.normalize(k, dim=-1, eps=L2_NORM_EPS)
    attention = torch.softmax(temperature * (q @ k.mT), dim=-1)
    return rearrange(attention @ v, "b head c (h w) -> b (head c) h w", h=qkv.shape[2])


def mdta(x: Tensor, weights: MDTAWeights, biases: Biases | None = None) -> Tensor:
    """Multi-Dconv head transposed attention."""
    first, second, last = biases or NO_BIASES
    qkv = depthwise(F.conv2d(x, weights.qkv_weight, first), weights.dwconv_weight, second)
    return F.conv2d(channel_attention(qkv, weights.temperature), weights.project_weight, last)


def gelu_gate(halves: Tensor) -> Tensor:
    a, b = halves.chunk(2, dim=1)
    return F.gelu(a) * b


def gdfn(x: Tensor, weights: GDFNWeights, biases: Biases | None = None, gated: bool = True) -> Tensor:
    """Gated-Dconv feed-forward network. Retinexformer's is not `gated`: it has a GELU on each side of the depthwise."""
    first, second, last = biases or NO_BIASES
    hidden = F.conv2d(x, weights.project_in_weight, first)
    hidden = depthwise(hidden if gated else F.gelu(hidden), weights.dwconv_weight, second)
    return F.conv2d(gelu_gate(hidden) if gated else F.gelu(hidden), weights.project_out_weight, last)


def layer_norm_mdta(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    weights: MDTAWeights,
    biases: Biases | None = None,
    residual: bool = True,
) -> Tensor:
    """The first half of a denoising block."""
    update = mdta(layer_norm(x, weight, bias), weights, biases)
    return x + update if residual else update


def layer_norm_gdfn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    weights: GDFNWeights,
    biases: Biases | None = None,
    residual: bool = True,
    gated: bool = True,
) -> Tensor:
    """The second half of a denoising block."""
    update = gdfn(layer_norm(x, weight, bias), weights, biases, gated)
    return x + update if residual else update


def guided_attention(x: Tensor, light: Tensor, weights: GuidedWeights) -> Tensor:
    """Retinexformer's (Cai et al., ICCV 2023): `light` weighs v, and k has the place that q has in MDTA."""
    q, k, v = (F.conv2d(x, weight[:, :, None, None]) for weight in weights[:3])
    mixed = channel_attention(torch.cat([k, q, v * light], dim=1), weights.temperature)
    position = depthwise(F.gelu(depthwise(v, weights.first_taps)), weights.second_taps)
    return F.conv2d(mixed, weights.project_weight[:, :, None, None], weights.project_bias) + position


def upsample(m: Tensor, patch: int = PATCH) -> Tensor:
    return F.interpolate(m, scale_factor=patch, mode="bilinear", align_corners=False)


def patchwise_field(m: Tensor) -> Tensor:
    """Token-grid modulation, held constant over each patch."""
    return F.interpolate(m, scale_factor=PATCH, mode="nearest").to(m.dtype)


def modulation_field(m: Tensor, weight: Tensor, bias: Tensor, patch: int = PATCH) -> Tensor:
    """Token-grid modulation to a continuous per-pixel field: DWConv(Up(m))."""
    return depthwise(upsample(m, patch), weight, bias)


def rms_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float = RMS_NORM_EPS) -> Tensor:
    """Mod(RMSNorm(x); scale, shift), with the norm over each pixel's channels."""
    inverse_rms = torch.rsqrt(x.square().mean(1, keepdim=True) + eps).to(x.dtype)
    return scale * (x * inverse_rms) + shift


def gated_residual(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    """The AdaLN-Zero residual step."""
    return x + gate * update


def fold(x: Tensor, patch: int = PATCH) -> Tensor:
    return rearrange(x, "b c (h p) (w q) -> b (p q c) h w", p=patch, q=patch)


def unfold(x: Tensor, patch: int = PATCH) -> Tensor:
    return rearrange(x, "b (p q c) h w -> b c (h p) (w q)", p=patch, q=patch)


def scc_attention(x: Tensor, weights: SCCWeights, patch: int = PATCH) -> Tensor:
    """Spatial-channel compaction: MDTA on one short token for each patch."""
    tokens = F.conv2d(fold(x, patch), weights.compress_weight, weights.compress_bias)
    return unfold(F.conv2d(mdta(tokens, weights.mdta), weights.expand_weight, weights.expand_bias), patch)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """The end of `GELU(conv(x))`, for a convolution that has left out its bias."""
    return F.gelu(x + bias.to(x.dtype)[:, None, None])


def ffn(x: Tensor, fc1_weight: Tensor, fc1_bias: Tensor, fc2_weight: Tensor, fc2_bias: Tensor) -> Tensor:
    """The per-pixel feed-forward network."""
    return F.conv2d(F.gelu(F.conv2d(x, fc1_weight, fc1_bias)), fc2_weight, fc2_bias)


def modulated_step(x: Tensor, branch: Callable[[Tensor], Tensor], scale: Tensor, shift: Tensor, gate: Tensor) -> Tensor:
    """Equation 4 with SCC as the branch, and equation 5 with the FFN."""
    return gated_residual(x, gate, branch(rms_norm_modulate(x, scale, shift)))


def dppb(x: Tensor, m: Tensor, weights: DPPBWeights) -> Tensor:
    """A pixel block, from the modulation `m` on the token grid."""
    field = patchwise_field(m) if weights.smooth_weight is None else modulation_field(m, *weights.smooth)
    chunks, attention = field.split(x.shape[1], dim=1), weights.attention
    if attention is not None:
        x = modulated_step(x, lambda x: scc_attention(x, attention), *chunks[:3])
    return modulated_step(x, lambda x: ffn(x, *weights.ffn), *chunks[-3:])
