"""What is known of a block once it has been recognised, and the check, on every call, that this still holds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.private import children
from .. import plain
from .forms import Form
from .rehearsal import Name, Path, class_of, dotted, value_of


class Recipe(NamedTuple):
    form: Form
    arguments: tuple[str, ...]  # the names of the maps that it takes
    channels: int
    axis: int  # of the channels in its input: 1 or 3
    forward: Any  # that of its class
    own: tuple[str, ...]  # the parameters that the block itself holds. Its tensors are these, then those of `plan`
    plan: plain.Plan
    shapes: list[torch.Size]  # of its tensors
    attributes: dict[Name, Any]  # all else that it reads
    lengths: dict[Path, int]  # how many children each layer has

    def change(self, block: nn.Module) -> str | None:
        """What is no longer as it was, apart from what `plan` covers."""
        if class_of(block).forward is not self.forward:
            return "its class has another `forward`"
        found: dict[Path, Any] = {}
        for path, length in self.lengths.items():
            layer = found[path] = children(found[path[:-1]]).get(path[-1]) if path else block
            if layer is None or (length >= 0 and len(children(layer)) != length):
                return "a layer has been added or removed"
        for (path, name), value in self.attributes.items():
            if type(now := value_of(found[path], name)) is not type(value) or now != value:
                return f"`{dotted(path, name)}` is {now!r}, and it is fused only with {value!r}"
        return None

    def holds(self, block: nn.Module) -> bool:
        """Whether its layers are plain. Unlike `tensors`, this computes no weight."""
        return plain.sources(block, self.plan) is not None

    def tensors(self, block: nn.Module) -> list[Tensor] | None:
        if (found := plain.weights(block, self.plan)) is None:
            return None
        found = [getattr(block, name) for name in self.own] + found
        return found if [getattr(x, "shape", None) for x in found] == self.shapes else None
