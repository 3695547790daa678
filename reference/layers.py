"""The model's convolutions. All keep their input's size, and have no bias unless asked."""

from torch import nn


def conv(inputs: int, outputs: int, size: int, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)


def dwconv(channels: int, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=bias)
