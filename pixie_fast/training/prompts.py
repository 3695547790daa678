"""The tokens that prompt each training sample. Like the sample, they depend on the seed and its number alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.layout import as_map, as_pixels
from ..reference import Encoder
from ..reference.model import pad
from .batches import Batches, Tensors, Whole

KEPT_BYTES = 2**31  # of whole pictures' tokens, in each process. LOL-v1's take 1.7 GB
KEPT_SHARE = 1 / 8  # of a GPU's memory


def can_select(mask: Tensor) -> bool:
    """Selecting by a mask on a GPU waits for it, and no graph can hold the result's changing shape."""
    return mask.is_cpu


class Prompts:
    """A crop's own tokens, or its part of the whole picture's, which are what the model gets after training."""

    def __init__(self, encoder: Encoder, batches: Batches, device: torch.device) -> None:
        self.encoder, self.batches, self.room = encoder, batches, float(KEPT_BYTES)
        self.kept: dict[int, Tensor] = {}
        if device.type == "cuda":
            self.room = min(self.room, KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory)

    def parts_of_wholes(self, wholes: Sequence[Whole | None], order: Tensor) -> Tensor:
        """`[B, rows, columns, D]`, with zeros for a sample that has its own tokens. This work varies with the batch."""
        parts = order.new_zeros(*order.shape, self.encoder.dim, dtype=torch.float16)
        for part, whole, chosen in zip(parts, wholes, order, strict=True):
            if whole is not None:
                part.copy_(self.of_picture(whole, order.device)[chosen])
        return parts

    def of_picture(self, whole: Whole, device: torch.device) -> Tensor:
        """`[tokens, D]`."""
        if whole.source in self.kept:
            return self.kept[whole.source]
        assert whole.pixels is not None
        tokens = as_pixels(self.encoder(whole.pixels.to(device, non_blocking=True))).flatten(0, 2).half()
        if tokens.nbytes <= self.room:
            self.room -= tokens.nbytes
            self.kept[whole.source], self.batches.is_kept[whole.source] = tokens, True
        return tokens

    def __call__(self, inputs: Tensors) -> Tensor:
        """From a batch's tensors, with `parts` if it has `is_whole`. On a GPU, this work is the same in every step."""
        low, order = inputs["low"], inputs["order"]
        if "is_whole" not in inputs:
            return as_map(self.own(low, order))
        is_whole, tokens = inputs["is_whole"], inputs["parts"].to(low.dtype)
        if can_select(is_whole):
            tokens[~is_whole] = self.own(low[~is_whole], order[~is_whole]).to(low.dtype)
        elif self.batches.samples.recipe.whole_prompts < 1:
            own = self.own(low, order.masked_fill(is_whole[:, None, None], 0))  # a picture has more tokens than a crop
            tokens = torch.where(is_whole[:, None, None, None], tokens, own)
        return as_map(tokens)

    def own(self, low: Tensor, order: Tensor) -> Tensor:
        tokens = as_pixels(self.encoder(pad(low))).flatten(1, 2)
        return tokens[torch.arange(len(low), device=low.device)[:, None, None], order]
