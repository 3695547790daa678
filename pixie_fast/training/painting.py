"""Changes to a pair, `[2, 3, H, W]`, that add what paired sets lack."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def smoothed(pair: Tensor, rng: np.random.Generator) -> Tensor:
    """Gradients between the mean colours of the four quarters. Paired sets have no even surface without noise."""
    return F.interpolate(F.adaptive_avg_pool2d(pair, 2), pair.shape[2:], mode="bilinear", align_corners=True)


def clouds(most_cells: int, shape: Sequence[int], rng: np.random.Generator) -> Tensor:
    """`[1, *shape]` of smooth noise, with a standard deviation near 1."""
    cells = rng.integers(1, most_cells + 1)
    noise = torch.from_numpy(rng.standard_normal((1, 1, cells, cells), dtype=np.float32))
    return F.interpolate(noise, tuple(shape), mode="bicubic")[0]


def colour(least: float, rng: np.random.Generator) -> Tensor:
    """`[3, 1, 1]`, whose largest channel is 1."""
    channels = torch.from_numpy(rng.uniform(least, 1, (3, 1, 1))).float()
    return channels / channels.max()


def tinted(pair: Tensor, rng: np.random.Generator) -> Tensor:
    """The same scene under a coloured lamp. Paired sets are white-balanced, so a model learns to distrust colour."""
    return pair * colour(0.3, rng)


def above_horizon(shape: Sequence[int], rng: np.random.Generator) -> Tensor:
    """`[1, *shape]`: one side of a square, up to a wavy line."""
    horizon = rng.uniform(0.15, 0.6) + rng.uniform(0, 0.15) * clouds(8, shape, rng)
    return (torch.linspace(0, 1, shape[0])[:, None] < horizon).rot90(int(rng.integers(4)), (1, 2))


def lit_regions(scene: Tensor, offset: float, rng: np.random.Generator) -> Tensor:
    """`[1, H, W]` from 0 to 1. With an `offset` below 0, less than half is lit."""
    regions = clouds(4, scene.shape[1:], rng) + offset
    grey = F.avg_pool2d(scene.mean(0, keepdim=True), 5, 1, 2, count_include_pad=False)
    bright = (grey - grey.mean()) / (grey.std() + 0.02)  # skies and lamps are the bright parts of their targets too
    return torch.sigmoid(rng.uniform(1, 6) * (regions + rng.uniform(0, 2) * bright))


def with_sky(pair: Tensor, rng: np.random.Generator) -> Tensor:
    """Paints the same bright, even area over one side of both pictures: what is lit already must stay as it is."""
    shape = pair.shape[2:]
    sky = (rng.uniform(0.5, 1) * colour(0.5, rng) * (1 + rng.uniform(0, 0.1) * clouds(6, shape, rng))).clamp(0, 1)
    return torch.where(above_horizon(shape, rng), sky, pair)


def vary_exposure(low: Tensor, target: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Lights all of the input, or random regions of it, up to as well as the target.

    Paired sets are dark all over, so a model that has seen nothing else blows out whatever is already bright.
    """
    return torch.lerp(low, target, lit_regions(target, 0, rng)), target
