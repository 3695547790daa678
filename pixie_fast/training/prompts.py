"""The tokens that prompt each training sample. Like the sample, they depend on the seed and its number alone."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.pairs import Pair
from ..model import PixIE
from ..reference.model import pad
from .samples import SHUFFLE, WHOLE_PROMPT, Samples

KEPT_BYTES = 2**31  # of whole pictures' tokens, in each process. LOL-v1's take 1.7 GB


class Prompts:
    """A crop's own tokens, or its part of the whole picture's, which are what the model gets after training."""

    def __init__(self, model: PixIE, samples: Samples) -> None:
        self.model, self.samples = model, samples
        self.kept: dict[Pair, tuple[Tensor, tuple[int, int]]] = {}

    def __call__(self, low: Tensor, numbers: Sequence[int]) -> Tensor | None:
        if self.model.encoder is None:
            return None
        padded, share = pad(low), self.samples.recipe.whole_prompts
        grid = self.model.encoder.grid(*padded.shape[2:])
        whole = [self.samples.stream(WHOLE_PROMPT, number).random() < share for number in numbers]
        own = iter(self.encode(padded[[i for i, is_whole in enumerate(whole) if not is_whole]]))
        tokens = [
            self.part_of_whole(number, grid, low) if is_whole else self.shuffled(next(own), number)
            for number, is_whole in zip(numbers, whole, strict=True)
        ]
        return torch.stack(tokens)

    def encode(self, padded: Tensor) -> Tensor:
        assert self.model.encoder is not None
        return self.model.encoder(padded)

    def shuffled(self, tokens: Tensor, number: int) -> Tensor:
        """The tokens of an even surface differ from each other, and a model that trusts each one paints blotches."""
        if (rng := self.samples.stream(SHUFFLE, number)).random() >= self.samples.recipe.shuffle_prompts:
            return tokens
        return tokens.flatten(1)[:, rng.permutation(tokens[0].numel())].view(tokens.shape)

    def of_picture(self, pair: Pair, device: torch.device) -> tuple[Tensor, tuple[int, int]]:
        """The tokens of the upright, unchanged input, and its height and width."""
        if pair in self.kept:
            return self.kept[pair]
        low = pair.read()[0]
        padded = pad(torch.from_numpy(low).permute(2, 0, 1)[None].to(device))
        found = self.encode(padded)[0].to("cpu", torch.float16), (low.shape[0], low.shape[1])
        if found[0].nbytes + sum(tokens.nbytes for tokens, _ in self.kept.values()) <= KEPT_BYTES:
            self.kept[pair] = found
        return found

    def part_of_whole(self, number: int, grid: tuple[int, int], low: Tensor) -> Tensor:
        """Each pixel is labelled with its token, and the labels are cropped and turned as the sample's pixels were."""
        tokens, (height, width) = self.of_picture(self.samples.pair(number), low.device)
        padded_height, padded_width = pad(torch.empty(1, 1, height, width, device="meta")).shape[2:]
        rows, columns = tokens.shape[1:]
        labels = np.add.outer(
            np.arange(height) * rows // padded_height * columns, np.arange(width) * columns // padded_width
        )
        seen, _ = self.samples.view([labels[..., None]], number)
        chosen = F.interpolate(pad(seen.float()), grid, mode="nearest-exact")[0, 0].long()
        return self.shuffled(tokens, number).flatten(1)[:, chosen].to(low)
