"""Restormer (Zamir et al., CVPR 2022), written anew, as a model that `fuse` has never seen.

It shares no code with pixie_fast. Like most models of its family, it is plain PyTorch on `[B, C, H, W]`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ChannelNorm(nn.Module):
    """Bias-free, it divides by the deviation about the mean, and leaves the mean in."""

    eps = 1e-5

    def __init__(self, channels: int, bias_free: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = None if bias_free else nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        deviation = (x.var(1, correction=0, keepdim=True) + self.eps).sqrt()
        if self.bias is None:
            return x / deviation * self.weight[:, None, None]
        return (x - x.mean(1, keepdim=True)) / deviation * self.weight[:, None, None] + self.bias[:, None, None]


def local_features(inputs: int, outputs: int, bias: bool) -> nn.Module:
    depthwise = nn.Conv2d(outputs, outputs, 3, padding=1, groups=outputs, bias=bias)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=bias), depthwise)


class TransposedAttention(nn.Module):
    """Equation 1."""

    def __init__(self, channels: int, heads: int, bias: bool) -> None:
        super().__init__()
        self.heads, self.temperature = heads, nn.Parameter(torch.ones(heads, 1, 1))
        self.features = local_features(channels, 3 * channels, bias)
        self.output = nn.Conv2d(channels, channels, 1, bias=bias)

    def weigh(self, q: Tensor, k: Tensor) -> Tensor:
        return (F.normalize(q, dim=3) @ F.normalize(k, dim=3).mT * self.temperature).softmax(3)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.flatten(2).unflatten(1, (self.heads, -1)) for part in self.features(x).chunk(3, 1))
        return self.output((self.weigh(q, k) @ v).reshape(x.shape))


class GatedNetwork(nn.Module):
    """Equation 2."""

    def __init__(self, channels: int, bias: bool) -> None:
        super().__init__()
        hidden = int(2.66 * channels)
        self.features = local_features(channels, 2 * hidden, bias)
        self.output = nn.Conv2d(hidden, channels, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.features(x).chunk(2, 1)
        return self.output(F.gelu(gate) * value)


class Block(nn.Module):
    def __init__(self, channels: int, heads: int = 1, bias_free: bool = True, bias: bool = False) -> None:
        super().__init__()
        self.first_norm, self.attention = ChannelNorm(channels, bias_free), TransposedAttention(channels, heads, bias)
        self.second_norm, self.network = ChannelNorm(channels, bias_free), GatedNetwork(channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first_norm(x))
        return x + self.network(self.second_norm(x))


class Restormer(nn.Module):
    """Figure 2. The sides of an image are multiples of 8."""

    def __init__(self, width: int = 48, depths: Sequence[int] = (4, 6, 6, 8), **options: bool) -> None:
        super().__init__()

        def stage(level: int, channels: int) -> nn.Module:
            return nn.Sequential(*(Block(channels, 2**level, **options) for _ in range(depths[level])))

        def conv(inputs: int, outputs: int, size: int = 3) -> nn.Module:
            return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)

        widths = [width << level for level in range(4)]
        self.stem = conv(3, width)
        self.encoder = nn.ModuleList(stage(level, c) for level, c in enumerate(widths))
        self.down = nn.ModuleList(nn.Sequential(conv(c, c // 2), nn.PixelUnshuffle(2)) for c in widths[:3])
        self.up = nn.ModuleList(nn.Sequential(conv(2 * c, 4 * c), nn.PixelShuffle(2)) for c in widths[:3])
        self.halve = nn.ModuleList([nn.Identity(), *(conv(2 * c, c, 1) for c in widths[1:3])])
        self.decoder = nn.ModuleList(stage(level, max(c, 2 * width)) for level, c in enumerate(widths[:3]))
        self.refinement, self.head = stage(0, 2 * width), conv(2 * width, 3)

    def forward(self, image: Tensor) -> Tensor:
        x, skips = self.encoder[0](self.stem(image)), []
        for level in range(3):
            skips.append(x)
            x = self.encoder[level + 1](self.down[level](x))
        for level in (2, 1, 0):
            x = self.decoder[level](self.halve[level](torch.cat([self.up[level](x), skips.pop()], 1)))
        return image + self.head(self.refinement(x))
