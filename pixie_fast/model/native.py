"""A photo that is far larger than those that the weights were trained on.

At full size the model sees only a small part of each object, and misjudges light and colour. So those come from a copy
of the native size, and the detail from the photo itself.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from ..reference.model import pad, padded_size
from .pixie import PixIE

FAR = 3  # times the native side
WINDOW, FLAT = 5, 0.05  # a gain is fitted over this many pixels of the copy, where they vary by more than this


def enhanced(model: PixIE, low: Tensor) -> Tensor:
    """The model's output, `[B, 3, H, W]` in fp32 and unclamped."""
    native, (height, width), dtype = (
        getattr(model, "native_pixels", None),
        low.shape[2:],
        next(model.parameters()).dtype,
    )
    if native is None or height * width <= FAR**2 * native or not len(low):
        return model(low.to(dtype)).float()
    shrink = math.sqrt(native / (height * width))
    small = shrunk(low, (math.ceil(height * shrink), math.ceil(width * shrink))).to(dtype)
    tokens = None if model.encoder is None else model.encoder(pad(small))
    light = model(small, tokens).float()
    return relit_(model(low.to(dtype), None if tokens is None else spread(tokens, small, low)).float(), light)


def shrunk(x: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(x.float(), size, mode="bilinear", antialias=True)


def spread(tokens: Tensor, small: Tensor, large: Tensor) -> Tensor:
    """The tokens of the padded `small` that cover as much of the scene as the padded `large` does."""
    shares = [
        [side / padded for side, padded in zip(x.shape[2:], padded_size(*x.shape[2:]), strict=True)]
        for x in (small, large)
    ]
    rows, columns = (max(1, round(cells * a / b)) for cells, a, b in zip(tokens.shape[2:], *shares, strict=True))
    return tokens[:, :, :rows, :columns]


def relit_(detailed: Tensor, light: Tensor) -> Tensor:
    """Changes `detailed` so that it shrinks to `light`. A local gain does most of it, and draws no halo."""

    def mean(x: Tensor) -> Tensor:
        return F.avg_pool2d(x, WINDOW, 1, WINDOW // 2, count_include_pad=False)

    def enlarged(x: Tensor) -> Tensor:
        return F.interpolate(x, detailed.shape[2:], mode="bilinear")

    seen = shrunk(detailed, light.shape[2:])
    gap = light - seen
    gain = mean((mean(seen * gap) - mean(seen) * mean(gap)) / (mean(seen * seen) - mean(seen) ** 2 + FLAT**2))
    return detailed.mul_(enlarged(1 + gain)).add_(enlarged(gap - gain * seen))
