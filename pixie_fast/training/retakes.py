"""A pair as people would have photographed it: with a phone, at night, or in good light."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from . import camera, painting
from .painting import clouds, colour
from .recipe import RETAKES

MOST_ZOOM = 3.5
NIGHT = 0.3  # a night scene's target keeps this power of its lighting, so that it is still night

Rng = np.random.Generator


def crushed(x: Tensor, black: float) -> Tensor:
    return ((x - black) / (1 - black)).clamp(0, 1)


def graded(scene: Tensor, rng: Rng) -> Tensor:
    """Deeper blacks and stronger colours than paired sets have, at the same mean."""
    grey = camera.grey(scene)
    vivid = crushed(
        grey.lerp(scene, rng.uniform(0.8, 1.6)), rng.uniform(0, 1.1) * float(grey.quantile(0.05).clamp(max=0.3))
    )
    return (vivid * (scene.mean() / vivid.mean().clamp_min(1e-3))).clamp(0, 1)


def by_phone(low: Tensor, target: Tensor, side: int, rng: Rng) -> tuple[Tensor, Tensor]:
    """The input as a JPEG. Half are processed too: with less noise, as from a burst, and with clipped blacks."""
    if processed := rng.random() < 0.5:
        if rng.random() < 0.6:
            noiseless = target * camera.blurred(low, 2) / camera.blurred(target, 2).clamp_min(0.01)
            low = low.lerp(noiseless, rng.uniform(0.3, 1))
        if rng.random() < 0.3:
            share = rng.uniform(0, 0.2)
            low, target = (crushed(x, share * float(x.mean())) for x in (low, target))
    return camera.developed(low, side, processed, rng), camera.resized(target, side)


def lamps(side: int, rng: Rng) -> Tensor:
    """Their clipped cores and their glow."""
    place, light = torch.arange(side), torch.zeros(3, side, side)
    for _ in range(rng.integers(9)):
        row, column, radius = *rng.uniform(0, side, 2), side / 400 * 10 ** rng.uniform(0, 1)
        distance = ((place[:, None] - row) ** 2 + (place - column) ** 2) / radius**2
        light += colour(0.3, rng) * (4 * torch.exp(-distance) + rng.uniform(0, 0.5) / (1 + distance / 4))
    return light


def at_night(low: Tensor, target: Tensor, side: int, rng: Rng) -> tuple[Tensor, Tensor]:
    """The target in pools of coloured light, under a dark or a bright sky."""
    scene, shape = graded(target, rng), target.shape[1:]
    pools, ambient = painting.lit_regions(scene, rng.uniform(-2, -0.3), rng), 10 ** rng.uniform(-1.3, -0.5)
    lamp = colour(0.35, rng).sort(0, descending=True).values if rng.random() < 0.6 else colour(0.35, rng)  # mostly warm
    tint = colour(0.6, rng).lerp(lamp, pools)
    scene = (scene * tint / camera.grey(tint)).clamp(0, 1)
    light = ambient + pools * (1 - ambient)
    dark = rng.uniform(0, 0.6) ** 2 * colour(0.3, rng) * (1 + rng.uniform(0, 0.4) * clouds(4, shape, rng)).clamp_min(0)
    sky, is_black = rng.choice(["dark", "bright", "none"], p=[0.53, 0.17, 0.3]), rng.random() < 0.3
    if sky == "dark":
        above = painting.above_horizon(shape, rng)
        scene, light = torch.where(above, 0 if is_black else dark, scene), torch.where(above, ambient, light)
    pair = torch.stack([scene * light, scene * light**NIGHT])
    pair = painting.with_sky(pair, rng) if sky == "bright" else (pair + lamps(shape[0], rng)).clamp(0, 1)
    taken = torch.where(pair[0] > 0, camera.noisy(pair[0], rng), 0) if is_black else camera.noisy(pair[0], rng)
    return camera.developed(taken, side, True, rng), camera.resized(pair[1], side)


def in_good_light(low: Tensor, target: Tensor, side: int, rng: Rng) -> tuple[Tensor, Tensor]:
    """The target, as its own input."""
    if rng.random() < 0.4:
        return (same := camera.resized(target, side)), same
    scene = graded(target, rng)[None] * colour(0.75, rng) * rng.uniform(0.9, 1.3)
    scene = painting.with_sky(scene, rng) if rng.random() < 0.3 else scene
    return (same := camera.developed(camera.noisy(scene[0], rng), side, True, rng)), same


def even_sky(low: Tensor, target: Tensor, side: int, rng: Rng) -> tuple[Tensor, Tensor]:
    """Nothing but a dark gradient, or black. It has no noise, with which it would look like a wall in a dark room."""
    level = 0 if rng.random() < 0.2 else rng.uniform(0, 0.15)
    sky = level * colour(0.6, rng) * (1 + rng.uniform(0.1, 0.7) * clouds(3, (side, side), rng)).clamp(0, 2.2)
    return camera.from_image(camera.as_image(sky)) if rng.random() < 0.5 else sky, 3 * sky


KINDS = dict(zip(RETAKES, (by_phone, at_night, in_good_light, even_sky), strict=True))


def retake(kind: str, pictures: Sequence[np.ndarray], most: int, rng: Rng) -> list[np.ndarray]:
    """A square of at most `most` pixels a side, `[H, W, 3]`. Three in ten show a smaller part, enlarged."""
    height, width = pictures[0].shape[:2]
    side = min(most, height, width)
    extent = max(8, round(side / MOST_ZOOM ** rng.random())) if rng.random() < 0.3 else side
    top, left = rng.integers(height - extent + 1), rng.integers(width - extent + 1)
    low, target = (torch.from_numpy(x[top : top + extent, left : left + extent]).permute(2, 0, 1) for x in pictures)
    return [x.permute(1, 2, 0).contiguous().numpy() for x in KINDS[kind](low, target, side, rng)]
