"""Training samples. Each depends on the seed and its number alone, so a run can resume, or be shared, at any step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..data.pairs import Pair
from . import retakes
from .painting import smoothed, tinted, vary_exposure, with_sky
from .recipe import RETAKES, Recipe

ORDER, SAMPLE, SHUFFLE, WHOLE_PROMPT, VERSION, RETAKE = range(6)  # the streams of random numbers


def crop(pictures: Sequence[np.ndarray], side: int, whole: bool, rng: np.random.Generator) -> np.ndarray:
    """`[N, side, side, C]`. A `whole` scene is shrunk by leaving pixels out, which keeps their noise as it was."""
    height, width = pictures[0].shape[:2]
    extent = min(height, width) if whole else side
    top, left = rng.integers(height - extent + 1), rng.integers(width - extent + 1)
    squares = [x[top : top + extent, left : left + extent] for x in pictures]
    kept = np.arange(side) * extent // side
    return np.stack([x[np.ix_(kept, kept)] for x in squares] if whole else squares)


class Samples(Dataset[tuple[Tensor, Tensor]]):
    """Every pair comes once in an epoch, cropped, and in one of the eight rotations and flips."""

    def __init__(self, pairs: Sequence[Pair], recipe: Recipe) -> None:
        self.pairs, self.recipe = pairs, recipe
        self.versions = 1 + len(RETAKES) * recipe.retakes  # of each pair: itself, then its retakes

    def stream(self, name: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self.recipe.seed, name, number])

    def index(self, number: int) -> int:
        """Of this sample's pair."""
        epoch, place = divmod(number, len(self.pairs))
        return int(self.stream(ORDER, epoch).permutation(len(self.pairs))[place])

    def source(self, number: int) -> int:
        """Numbers the whole picture that this sample is cut from, among the versions of all pairs."""
        rng, shares = self.stream(VERSION, number), np.cumsum([getattr(self.recipe, kind) for kind in RETAKES])
        kind = int(np.searchsorted(shares, rng.random(), side="right"))
        version = 1 + kind + len(shares) * int(rng.integers(self.recipe.retakes)) if kind < len(shares) else 0
        return self.index(number) * self.versions + version

    def pictures(self, source: int) -> Sequence[np.ndarray]:
        index, version = divmod(source, self.versions)
        pictures = self.pairs[index].read()
        if not version:
            return pictures
        kind = RETAKES[(version - 1) % len(RETAKES)]
        return retakes.retake(kind, pictures, 2 * self.recipe.crop, self.stream(RETAKE, source))

    def view(self, pictures: Sequence[np.ndarray], number: int) -> tuple[Tensor, np.random.Generator]:
        """This sample's crop and turn of each picture, `[N, C, side, side]`, and the rest of its random numbers."""
        rng = self.stream(SAMPLE, number)
        seen = crop(pictures, self.recipe.crop, rng.random() < self.recipe.whole_scenes, rng)
        seen = np.rot90(seen[:, :, :: rng.choice([1, -1])], int(rng.integers(4)), axes=(1, 2))
        return torch.from_numpy(seen.transpose(0, 3, 1, 2).copy()), rng

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor]:
        return self.made_from(self.pictures(self.source(number)), number)

    def made_from(self, pictures: Sequence[np.ndarray], number: int) -> tuple[Tensor, Tensor]:
        recipe, (both, rng) = self.recipe, self.view(pictures, number)
        for share, change in ((recipe.smooth_scenes, smoothed), (recipe.tints, tinted), (recipe.skies, with_sky)):
            if share and rng.random() < share:  # a share of 0 draws no number
                both = change(both, rng)
        low, target = both
        return vary_exposure(low, target, rng) if rng.random() < recipe.vary_exposure else (low, target)


def shares(steps: range, batch: int, rank: int, processes: int) -> list[list[int]]:
    """The numbers of this process's samples in each step."""
    return [list(range(step * batch + rank, (step + 1) * batch, processes)) for step in steps]
