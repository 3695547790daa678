"""A half of a denoising block, as the two ops and both backends pass it around."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..reference.functional import NO_BIASES, Biases, MDTAWeights


class Half(NamedTuple):
    """The arguments of `layer_norm_mdta` or `layer_norm_gdfn` that follow `x`."""

    weight: Tensor | None
    bias: Tensor | None
    weights: Any  # MDTAWeights or GDFNWeights
    biases: Biases | None = None
    residual: bool = True

    @property
    def is_attention(self) -> bool:
        return isinstance(self.weights, MDTAWeights)

    @property
    def gated(self) -> bool:
        return self.weights[0].shape[0] != self.weights[-1].shape[1]

    @property
    def tensors(self) -> list[Any]:
        """In a row, with None for those that it lacks."""
        return [self.weight, self.bias, *self.weights, *(self.biases or NO_BIASES)]

    @classmethod
    def of(cls, kind: Any, tensors: Sequence[Any], residual: bool = True) -> "Half":
        """The inverse of `tensors`, for this `kind` of weights."""
        biases = None if tensors[-1] is None else Biases(*tensors[-3:])
        return cls(tensors[0], tensors[1], kind(*tensors[2:-3]), biases, residual)
