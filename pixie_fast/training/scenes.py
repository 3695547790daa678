"""Checks the pairs, and holds some scenes out for validation. Data sets repeat a scene at several exposures."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..data import pairs
from ..data.pairs import Pair
from ..data.pixels import Pixels
from .recipe import Recipe

SAME_SCENE = 0.9  # the correlation between two targets' thumbnails
MOST_SCENES = 32  # more would only slow validation


class Data(NamedTuple):
    training: list[Pair]
    validation: list[Pair]
    fingerprint: str  # of the names and pixels
    shortest_side: int
    usual_pixels: int


def thumbnail(target: Pixels) -> np.ndarray:
    """A unit vector that does not change with exposure."""
    small = F.adaptive_avg_pool2d(torch.from_numpy(target).permute(2, 0, 1), 16).mean(0).flatten()
    return F.normalize(small - small.mean(), dim=0).numpy()


def scenes(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each picture, shared by those that a chain of like ones joins. They count up from the first."""
    stacked, first = np.stack(thumbnails), np.arange(len(thumbnails))
    for index, is_alike in enumerate(stacked @ stacked.T > SAME_SCENE):
        joined = np.append(first[is_alike], first[index])
        first[np.isin(first, joined)] = joined.min()
    return np.unique(first, return_inverse=True)[1]


def prepare(found: Sequence[Pair], recipe: Recipe, whole: bool = True) -> Data:
    """Without `whole`, a file of which only a part can be read is used all the same."""

    def summarise(pair: Pair) -> tuple[np.ndarray, bytes, tuple[int, ...]]:
        if whole:
            pairs.check_whole(pair.low, pair.target)
        low, target = pair.read()
        if min(low.shape[:2]) < recipe.crop:
            raise ValueError(f"{pair.low} is {pairs.size(low)}, smaller than the crop of {recipe.crop}")
        sample = pair.name.encode(errors="replace") + low[::32, ::32].tobytes() + target[::32, ::32].tobytes()
        return thumbnail(target), sample, low.shape[:2]

    thumbnails, samples, sizes = zip(*pairs.survey(found, summarise), strict=True)
    scene = scenes(thumbnails)
    if recipe.keep_best and not scene.any():  # as from a fixed camera
        scene = np.arange(len(found))
    count = scene.max() + 1
    held = min(int(np.ceil(recipe.holdout * count)), MOST_SCENES, count - 1)
    is_held = np.isin(scene, np.random.default_rng(0).permutation(count)[:held])  # the same for every seed
    training, validation = ([found[i] for i in np.flatnonzero(part).tolist()] for part in (~is_held, is_held))
    fingerprint = hashlib.sha256(b"".join(samples)).hexdigest()[:16]
    return Data(training, validation, fingerprint, int(np.min(sizes)), int(np.median(np.prod(sizes, 1))))
