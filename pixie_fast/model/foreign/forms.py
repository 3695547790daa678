"""The computations that a block may turn out to be. Each takes the block's tensors, and maps `[B, C, H, W]`."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ops, portable
from ...core.halves import Half
from ...ops.denoise import denoising_block
from ...ops.routing import Route, route
from ...reference import functional
from ...reference.functional import Biases, GDFNWeights, GuidedWeights, MDTAWeights

Slots = tuple[Any, ...]  # the places of some tensors among the block's, with None for those that it lacks

# A block's weights in the order of use. p and d: a 1 x 1 and a depthwise convolution. l: a linear layer. v: any other.
HALF, GUIDED = re.compile("(v?)(v?)(p)(d)(v?)(p)"), "lllvldd"


class Halves(NamedTuple):
    """An MDTA, a GDFN, or one and then the other."""

    rows: tuple[Slots, ...]  # of `Half.tensors`
    centred: bool  # whether a norm with no bias takes the mean out all the same
    residual: bool

    def half(self, row: Slots, tensors: list[Tensor]) -> Half:
        found: list[Any] = [None if slot is None else tensors[slot] for slot in row]
        weight, bias, pointwise, depthwise, *temperature, project = found[:-3]
        if weight is not None:
            weight = weight.reshape(-1)
            bias = bias.reshape(-1) if bias is not None else torch.zeros_like(weight) if self.centred else None
        biases = None
        if row[-3:] != (None, None, None):
            pairs = zip(found[-3:], (pointwise, depthwise, project), strict=True)
            biases = Biases(*[like.new_zeros(like.shape[0]) if x is None else x for x, like in pairs])
        if temperature:
            weights = MDTAWeights(pointwise, depthwise, temperature[0].reshape(-1, 1, 1), project)
            return Half(weight, bias, weights, biases, self.residual)
        return Half(weight, bias, GDFNWeights(pointwise, depthwise, project), biases, self.residual)

    def plain(self, tensors: list[Tensor], x: Tensor, using: Any = functional) -> Tensor:
        for row in self.rows:
            half = self.half(row, tensors)
            x = using.layer_norm_mdta(x, *half) if half.is_attention else using.layer_norm_gdfn(x, *half, half.gated)
        return x

    def fast(self, tensors: list[Tensor], x: Tensor) -> Tensor:
        if len(self.rows) == 1:
            return self.plain(tensors, x, ops)
        return denoising_block(x, self.half(self.rows[0], tensors), self.half(self.rows[1], tensors))

    def fits(self, tensors: list[Tensor]) -> bool:
        """Whether the ops take these shapes. `plain` takes more, by broadcasting."""
        halves = [self.half(row, tensors) for row in self.rows]
        channels = halves[0].weights[0].shape[1]
        sizes = [len(x) for half in halves for x in (half.weight, half.bias, half.weights[-1]) if x is not None]
        sizes += [half.weights[-1].shape[1] for half in halves if half.is_attention]
        return set(sizes) == {channels} and (len(halves) == 1 or halves[1].gated)

    def gap(self, x: Tensor) -> str | None:
        return None


class Guided(NamedTuple):
    """Retinexformer's attention."""

    row: Slots  # of `GuidedWeights`

    def weights(self, tensors: list[Tensor]) -> GuidedWeights:
        found = GuidedWeights(*[tensors[slot] for slot in self.row])
        return found._replace(temperature=found.temperature.reshape(-1, 1, 1))

    def plain(self, tensors: list[Tensor], x: Tensor, light: Tensor) -> Tensor:
        return functional.guided_attention(x, light, self.weights(tensors))

    def fast(self, tensors: list[Tensor], x: Tensor, light: Tensor) -> Tensor:
        return portable.guided_attention(x, light, self.weights(tensors))

    def fits(self, tensors: list[Tensor]) -> bool:
        return len(set(self.weights(tensors).project_weight.shape)) == 1

    def gap(self, x: Tensor) -> str | None:
        """Why it does not run fused on `x`, if it does not."""
        return None if route("guided_attention", x) is Route.TILES else "only the portable path has this attention"


Form = Halves | Guided


def forms(letters: str, slots: list[Slots], maps: int) -> Iterator[Form]:
    """Those that take this many maps and use weights in this order. A letter's slots are of its weight and its bias."""
    if maps == 2 and letters == GUIDED and slots[4][1] is not None:
        yield Guided((*(pair[0] for pair in slots[:4]), *slots[4], slots[5][0], slots[6][0]))
    matches, rows = list(HALF.finditer(letters)), []
    attends = [bool(match[5]) for match in matches]
    if (
        maps != 1
        or "".join(match[0] for match in matches) != letters
        or attends not in ([True], [False], [True, False])
    ):
        return
    for match in matches:
        weight, bias, first, second, heads, last = (slots[match.start(k)] if match[k] else [None] for k in range(1, 7))
        own = weight[0], bias[0], first[0], second[0], *(heads[:1] if match[5] else ()), last[0]
        rows.append((*own, first[1], second[1], last[1]))
    for centred, residual in itertools.product([False, True], [True, False] if len(rows) == 1 else [True]):
        yield Halves(tuple(rows), centred, residual)
