"""Enhances the frames of a clip or an animation in turn, without flicker.

From frame to frame, noise moves the model's idea of how much light to add. So the light added to each cell of a coarse
grid is averaged over time, for as long as the input in that cell stands still. No detail passes between frames.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..data.pixels import colours, full_scale
from .engine import Engine

CELLS, SMALLEST_CELL = 16, 16  # along the shorter side; in pixels
RATE, MOST_STEP = 0.1, 0.1 / 255  # a still cell's light closes this share of its gap in a frame, up to this much
# A cell is still while its mean stays within the noise, which is less in a large cell, plus a share of that mean.
# At twice as far it has changed, and takes the new light at once.
NOISE, SHARE = 0.75 / 255, 0.03
DRIFT = 0.01  # the rate at which the mean to compare with follows the input: slowly, so that a fade counts as change
CUT = 0.4  # when this share of the cells has changed, nothing is carried over


@dataclass
class Steady:
    engine: Engine
    white: int
    turns: int = 0  # anticlockwise, by which the frames become upright for the model
    seen: Tensor | None = None  # each cell's input and added light, over time
    added: Tensor | None = None

    def __call__(self, frame: NDArray) -> NDArray:
        """`[H, W, C]` of integers. It is rounded once, after the correction."""
        stored = torch.from_numpy(frame)
        low = stored.to(self.engine.device).float().div_(self.white).clamp_(max=1)
        low = low.rot90(self.turns).movedim(-1, 0)[None]
        lit, count = self.engine(low), colours(frame.shape[2])
        visible = (low[:, count:] > 0).float() if count < frame.shape[2] else None
        correction = self.correction(low[:, :count], lit[:, :count], visible)
        lit[:, :count] += correction if visible is None else correction * visible
        lit = lit[0].movedim(0, -1).rot90(-self.turns).clamp_(0, 1).mul_(self.white).round_()
        return lit.contiguous().to(stored.dtype).cpu().numpy()

    def correction(self, low: Tensor, lit: Tensor, visible: Tensor | None) -> Tensor:
        side = max(min(low.shape[2:]) // CELLS, SMALLEST_CELL)
        grid = (max(low.shape[2] // side, 1), max(low.shape[3] // side, 1))
        seen, after = (F.adaptive_avg_pool2d(x if visible is None else x * visible, grid) for x in (low, lit))
        added = after - seen
        if self.seen is None or self.added is None:
            self.seen, self.added = seen, added
        enough = NOISE * max(SMALLEST_CELL / side, 0.5) + SHARE * seen.mean(1, keepdim=True)
        still = (2 - (seen - self.seen).abs().mean(1, keepdim=True) / enough).clamp(0, 1)
        weight = (seen + self.seen).mean(1, keepdim=True).sqrt()  # black bars are the same in every scene
        still *= (still * weight).sum() >= (1 - CUT) * weight.sum()
        self.seen = seen.lerp(self.seen.lerp(seen, DRIFT), still)
        self.added = added.lerp(self.added + (RATE * (added - self.added)).clamp(-MOST_STEP, MOST_STEP), still)
        return F.interpolate(self.added - added, low.shape[2:], mode="bilinear")


def steadied(engine: Engine, frames: NDArray) -> NDArray:
    """An animation, `[N, H, W, C]`."""
    steady = Steady(replace(engine, coarse=frames.dtype == np.uint8), full_scale(frames.dtype))
    result = np.empty_like(frames)
    for index, frame in enumerate(frames):
        result[index] = steady(frame)
    return result
