"""The model's convolutions. All keep their input's size, and have no bias unless asked."""

from torch import Tensor, nn


def conv(inputs: int, outputs: int, size: int, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)


def dwconv(channels: int, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=bias)


def weight_and_bias(layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
    assert layer.bias is not None
    return layer.weight, layer.bias
