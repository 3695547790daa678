"""A module on random weights with its inputs, and the model's two blocks as such cases."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import reference
from ..model.trial import randomise
from ..model.twins import twin_of
from ..reference.functional import PATCH
from ..reference.pixel_blocks import PROMPT_DIM


@dataclass(frozen=True)
class Case:
    reference: nn.Module
    inputs: dict[str, Tensor]
    frozen: tuple[str, ...] = ()  # inputs that take no gradient
    grad_output: Tensor | None = None  # None leaves it to `parity`

    @property
    def device(self) -> torch.device:
        return next(iter(self.inputs.values())).device

    @property
    def whole_model(self) -> bool:
        return "image" in self.inputs

    def fast(self) -> nn.Module:
        """The fast twin, on the same parameters."""
        return twin_of(self.reference)

    def to(self, *args: Any, **kwargs: Any) -> "Case":
        inputs = {name: x.to(*args, **kwargs) for name, x in self.inputs.items()}
        return replace(self, reference=copy.deepcopy(self.reference).to(*args, **kwargs), inputs=inputs)


def maps(shape: tuple[int, ...], *names: str) -> dict[str, Tensor]:
    return {name: torch.empty(shape, memory_format=torch.channels_last).normal_() for name in names}


def dppb(batch: int, height: int, width: int, channels: int = 32, **options: Any) -> Case:
    prompt = maps((batch, PROMPT_DIM, height // PATCH, width // PATCH), "prompt")
    return Case(randomise(reference.DPPB(channels, **options)), maps((batch, channels, height, width), "x") | prompt)


def denoising_block(batch: int, height: int, width: int, channels: int = 32, heads: int = 1) -> Case:
    return Case(randomise(reference.DenoisingBlock(channels, heads)), maps((batch, channels, height, width), "x"))
