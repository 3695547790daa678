"""The Restormer-style block of the cross-scale denoising stream (section 3.1)."""

import torch
from torch import Tensor, nn

from . import functional
from .layers import conv, dwconv


class LayerNorm(nn.Module):
    """LayerNorm over each pixel's channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight, self.bias)


class MDTA(nn.Module):
    """Multi-Dconv head transposed attention."""

    def __init__(self, channels: int, heads: int = 1) -> None:
        super().__init__()
        if heads < 1 or channels % heads:
            raise ValueError(f"heads must divide channels, got {heads} heads for {channels} channels")
        self.qkv = conv(channels, 3 * channels, 1)
        self.qkv_dwconv = dwconv(3 * channels)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.project_out = conv(channels, channels, 1)

    @property
    def weights(self) -> functional.MDTAWeights:
        return functional.MDTAWeights(
            self.qkv.weight, self.qkv_dwconv.weight, self.temperature, self.project_out.weight
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.project_out(functional.channel_attention(self.qkv_dwconv(self.qkv(x)), self.temperature))


class GDFN(nn.Module):
    """Gated-Dconv feed-forward network."""

    def __init__(self, channels: int, expansion: float = 2.66) -> None:
        super().__init__()
        hidden = int(expansion * channels)
        self.project_in = conv(channels, 2 * hidden, 1)
        self.dwconv = dwconv(2 * hidden)
        self.project_out = conv(hidden, channels, 1)

    @property
    def weights(self) -> functional.GDFNWeights:
        return functional.GDFNWeights(self.project_in.weight, self.dwconv.weight, self.project_out.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.project_out(functional.gelu_gate(self.dwconv(self.project_in(x))))


class LayerNormMDTA(nn.Module):
    """`x + attn(norm(x))`: the first half of a denoising block, for other models."""

    def __init__(self, channels: int, heads: int = 1) -> None:
        super().__init__()
        self.norm = LayerNorm(channels)
        self.attn = MDTA(channels, heads)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.attn(self.norm(x))


class LayerNormGDFN(nn.Module):
    """`x + ffn(norm(x))`: the second half of a denoising block, for other models."""

    def __init__(self, channels: int, expansion: float = 2.66) -> None:
        super().__init__()
        self.norm = LayerNorm(channels)
        self.ffn = GDFN(channels, expansion)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.ffn(self.norm(x))


class DenoisingBlock(nn.Module):
    """MDTA, then GDFN, each behind a LayerNorm and inside a residual."""

    def __init__(self, channels: int, heads: int = 1, expansion: float = 2.66) -> None:
        super().__init__()
        self.norm1 = LayerNorm(channels)
        self.attn = MDTA(channels, heads)
        self.norm2 = LayerNorm(channels)
        self.ffn = GDFN(channels, expansion)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.ffn(self.norm2(x))
