"""What is known of a block once it has been recognised, and the check, on every call, that this still holds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.halves import Half
from ...core.private import children
from ...reference.functional import Biases, GDFNWeights, MDTAWeights
from .. import plain
from .rehearsal import Name, Path, dotted, value_of


class Part(NamedTuple):
    """An MDTA or a GDFN in the block."""

    slots: tuple[int | None, ...]  # for each of `Half.tensors`, its place among the block's, if it has one
    centred: bool  # whether a norm with no bias takes the mean out all the same
    residual: bool

    def half(self, tensors: list[Tensor]) -> Half:
        weight, bias, pointwise, depthwise, *middle, project, first, second, last = [
            None if slot is None else tensors[slot] for slot in self.slots
        ]
        assert pointwise is not None and depthwise is not None and project is not None
        if weight is not None:
            weight = weight.reshape(-1)
            bias = bias.reshape(-1) if bias is not None else torch.zeros_like(weight) if self.centred else None
        biases = None
        if first is not None or second is not None or last is not None:
            pairs = (first, pointwise), (second, depthwise), (last, project)
            biases = Biases(*[like.new_zeros(like.shape[0]) if x is None else x for x, like in pairs])
        if middle and middle[0] is not None:
            weights = MDTAWeights(pointwise, depthwise, middle[0].reshape(-1, 1, 1), project)
            return Half(weight, bias, weights, biases, self.residual)
        return Half(weight, bias, GDFNWeights(pointwise, depthwise, project), biases, self.residual)


class Recipe(NamedTuple):
    parts: tuple[Part, ...]
    channels: int
    axis: int  # of the channels in its input: 1 or 3
    forward: Any  # that of its class
    own: tuple[str, ...]  # the parameters that the block itself holds. Its tensors are these, then those of `plan`
    plan: plain.Plan
    shapes: list[torch.Size]  # of its tensors
    attributes: dict[Name, Any]  # all else that it reads
    lengths: dict[Path, int]  # how many children each layer has

    def change(self, block: nn.Module, kind: Any) -> str | None:
        """What is no longer as it was, apart from what `plan` covers."""
        if kind.forward is not self.forward:
            return "its class has another `forward`"
        found = {(): block}
        for path, length in self.lengths.items():
            layer = found[path] = children(found[path[:-1]]).get(path[-1]) if path else block  # type: ignore[assignment]
            if layer is None or (length >= 0 and len(children(layer)) != length):
                return "a layer has been added or removed"
        for (path, name), value in self.attributes.items():
            if type(now := value_of(found[path], name)) is not type(value) or now != value:
                return f"`{dotted(path, name)}` is {now!r}, and it is fused only with {value!r}"
        return None

    def tensors(self, block: nn.Module) -> list[Tensor] | None:
        if (found := plain.weights(block, self.plan)) is None:
            return None
        found = [getattr(block, name) for name in self.own] + found
        return found if [getattr(x, "shape", None) for x in found] == self.shapes else None
