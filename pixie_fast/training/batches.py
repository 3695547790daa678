"""What the loader's workers make of a step's samples: the crops, and which tokens prompt each."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from ..reference import Encoder
from ..reference.functional import PATCH
from ..reference.model import pad, padded_size
from .samples import SHUFFLE, WHOLE_PROMPT, Samples

Tensors = dict[str, Tensor]


class Whole(NamedTuple):
    """The picture that prompts a sample."""

    source: int
    pixels: Tensor | None  # None if its tokens are kept


class Batch(NamedTuple):
    """`tensors` has `low` and `target`, and if the recipe needs them, `order` and `is_whole`.

    `order`, `[B, rows, columns]`, numbers the token for each patch, among the crop's own or the whole picture's.
    """

    tensors: Tensors
    wholes: Sequence[Whole | None] = ()


class Batches(Dataset[Batch]):
    """A batch for each list of sample numbers."""

    def __init__(self, samples: Samples, encoder: Encoder | None) -> None:
        self.samples, recipe = samples, samples.recipe
        self.grid: Callable[[int, int], tuple[int, int]] | None = None
        if encoder is not None and (recipe.whole_prompts or recipe.shuffle_prompts):  # workers do not get its weights
            self.grid = partial(type(encoder).grid, SimpleNamespace(max_tokens=encoder.max_tokens))  # type: ignore[arg-type]
        self.is_kept = torch.zeros(
            len(samples.pairs) * samples.versions, dtype=torch.bool
        )  # set by whoever keeps tokens
        if recipe.whole_prompts:
            self.is_kept.share_memory_()

    def __getitem__(self, numbers: Sequence[int]) -> Batch:
        tensors, wholes = zip(*map(self.sample, numbers), strict=True)
        return Batch(default_collate(list(tensors)), wholes)

    def sample(self, number: int) -> tuple[Tensors, Whole | None]:
        samples, recipe = self.samples, self.samples.recipe
        pictures = samples.pictures(source := samples.source(number))
        tensors = dict(zip(("low", "target"), samples.made_from(pictures, number), strict=True))
        if self.grid is None:
            return tensors, None
        grid = self.grid(*padded_size(recipe.crop, recipe.crop))
        is_whole = samples.stream(WHOLE_PROMPT, number).random() < recipe.whole_prompts
        if recipe.whole_prompts:
            tensors["is_whole"] = torch.tensor(is_whole)
        if not is_whole:
            return tensors | {"order": self.order(grid, number).view(grid)}, None
        size = pictures[0].shape[0], pictures[0].shape[1]
        whole_grid = self.grid(*padded_size(*size))
        tensors["order"] = self.order(whole_grid, number)[self.part_of_whole(size, whole_grid, grid, number)]
        return tensors, Whole(source, None if self.is_kept[source] else for_encoder(pictures[0], whole_grid))

    def order(self, grid: tuple[int, int], number: int) -> Tensor:
        """The tokens of an even surface differ from each other, and a model that trusts each one paints blotches."""
        rng, count = self.samples.stream(SHUFFLE, number), grid[0] * grid[1]
        is_shuffled = rng.random() < self.samples.recipe.shuffle_prompts
        return torch.from_numpy(rng.permutation(count)) if is_shuffled else torch.arange(count)

    def part_of_whole(
        self, size: tuple[int, int], whole_grid: tuple[int, int], grid: tuple[int, int], number: int
    ) -> Tensor:
        """Each pixel is labelled with its token, and the labels are cropped and turned as the sample's pixels were."""
        rows, columns = (
            np.arange(side) * cells // padded
            for side, cells, padded in zip(size, whole_grid, padded_size(*size), strict=True)
        )
        labels = np.add.outer(rows * whole_grid[1], columns, dtype=np.int32)
        seen, _ = self.samples.view([labels[..., None]], number)
        return F.interpolate(pad(seen.float()), grid, mode="nearest-exact")[0, 0].long()


def for_encoder(low: np.ndarray, grid: tuple[int, int]) -> Tensor:
    """The upright, unchanged input, padded. One that the encoder would shrink is shrunk before it is sent."""
    padded, size = pad(torch.from_numpy(low).permute(2, 0, 1)[None]), (grid[0] * PATCH, grid[1] * PATCH)
    return padded if padded.shape[2:] == size else F.interpolate(padded, size, mode="bilinear", antialias=True)
