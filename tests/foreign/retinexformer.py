"""Retinexformer's illumination-guided block (Cai et al., ICCV 2023), on maps `[B, H, W, C]`."""

import torch
import torch.nn.functional as F
from torch import nn


class OnPixels(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def depthwise(channels):
    return nn.Conv2d(channels, channels, 3, padding="same", groups=channels, bias=False)


class GuidedAttention(nn.Module):
    def __init__(self, channels, heads):
        super().__init__()
        self.heads, self.temperature = heads, nn.Parameter(torch.ones(heads, 1, 1))
        self.query, self.key, self.value = (nn.Linear(channels, channels, bias=False) for _ in range(3))
        self.output = nn.Linear(channels, channels)
        self.position = OnPixels(depthwise(channels), nn.GELU(), depthwise(channels))

    def forward(self, x, light):
        q, k, v = self.query(x), self.key(x), self.value(x)
        q, k, lit = (t.flatten(1, 2).mT.unflatten(1, (self.heads, -1)) for t in (q, k, v * light))
        weights = (F.normalize(k, dim=3) @ F.normalize(q, dim=3).mT * self.temperature).softmax(3)
        return self.output((weights @ lit).flatten(1, 2).mT.reshape(x.shape)) + self.position(v)


class Network(nn.Module):
    def __init__(self, channels):
        super().__init__()
        widen, narrow = (
            nn.Conv2d(channels, 4 * channels, 1, bias=False),
            nn.Conv2d(4 * channels, channels, 1, bias=False),
        )
        self.norm, self.layers = (
            nn.LayerNorm(channels),
            OnPixels(widen, nn.GELU(), depthwise(4 * channels), nn.GELU(), narrow),
        )

    def forward(self, x):
        return self.layers(self.norm(x))


class GuidedBlock(nn.Module):
    def __init__(self, channels, heads):
        super().__init__()
        self.attention, self.network = GuidedAttention(channels, heads), Network(channels)

    def forward(self, x, light):
        x = x + self.attention(x, light=light)
        return x + self.network(x)
