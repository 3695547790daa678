"""Training samples. Each depends on the seed and its number alone, so a run can resume, or be shared, at any step."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from ..data.pairs import Pair
from .recipe import Recipe

ORDER, SAMPLE, SHUFFLE, WHOLE_PROMPT = range(4)  # the streams of random numbers


def crop(pictures: Sequence[np.ndarray], side: int, whole: bool, rng: np.random.Generator) -> np.ndarray:
    """`[N, side, side, C]`. A `whole` scene is shrunk by leaving pixels out, which keeps their noise as it was."""
    height, width = pictures[0].shape[:2]
    extent = min(height, width) if whole else side
    top, left = rng.integers(height - extent + 1), rng.integers(width - extent + 1)
    squares = [x[top : top + extent, left : left + extent] for x in pictures]
    kept = np.arange(side) * extent // side
    return np.stack([x[np.ix_(kept, kept)] for x in squares] if whole else squares)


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


def with_sky(pair: Tensor, rng: np.random.Generator) -> Tensor:
    """Paints the same bright, even area over one side of both pictures: what is lit already must stay as it is."""
    shape = pair.shape[2:]
    sky = (rng.uniform(0.5, 1) * colour(0.5, rng) * (1 + rng.uniform(0, 0.1) * clouds(6, shape, rng))).clamp(0, 1)
    horizon = rng.uniform(0.15, 0.6) + rng.uniform(0, 0.15) * clouds(8, shape, rng)
    above = torch.linspace(0, 1, shape[0])[:, None] < horizon
    return torch.where(above.rot90(int(rng.integers(4)), (1, 2)), sky, pair)


def vary_exposure(low: Tensor, target: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Lights all of the input, or random regions of it, up to as well as the target.

    Paired sets are dark all over, so a model that has seen nothing else blows out whatever is already bright.
    """
    regions = clouds(4, low.shape[1:], rng)
    grey = F.avg_pool2d(target.mean(0, keepdim=True), 5, 1, 2, count_include_pad=False)
    bright = (grey - grey.mean()) / (grey.std() + 0.02)  # skies and lamps are the bright parts of their targets too
    light = torch.sigmoid(rng.uniform(1, 6) * (regions + rng.uniform(0, 2) * bright))
    return torch.lerp(low, target, light), target


class Samples(Dataset[tuple[Tensor, Tensor]]):
    """Every pair comes once in an epoch, cropped, and in one of the eight rotations and flips."""

    def __init__(self, pairs: Sequence[Pair], recipe: Recipe) -> None:
        self.pairs, self.recipe = pairs, recipe

    def stream(self, name: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self.recipe.seed, name, number])

    def index(self, number: int) -> int:
        """Of this sample's pair."""
        epoch, place = divmod(number, len(self.pairs))
        return int(self.stream(ORDER, epoch).permutation(len(self.pairs))[place])

    def view(self, pictures: Sequence[np.ndarray], number: int) -> tuple[Tensor, np.random.Generator]:
        """This sample's crop and turn of each picture, `[N, C, side, side]`, and the rest of its random numbers."""
        rng = self.stream(SAMPLE, number)
        seen = crop(pictures, self.recipe.crop, rng.random() < self.recipe.whole_scenes, rng)
        seen = np.rot90(seen[:, :, :: rng.choice([1, -1])], int(rng.integers(4)), axes=(1, 2))
        return torch.from_numpy(seen.transpose(0, 3, 1, 2).copy()), rng

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor]:
        return self.made_from(self.pairs[self.index(number)].read(), number)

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
