"""Runs a step tile by tile, so that its intermediate maps are never whole. Backward repeats it tile by tile."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.precision import widen, without_autocast
from .layers import is_on_cpu
from .memory import hold_heap, new_whole_map
from .tiles import Cut, Tile


def sweep(
    step: Callable[..., Tensor],
    tiles: Sequence[Tile],
    cut: Sequence[tuple[Tensor, Cut]],
    shared: Sequence[Tensor | None],
    result: Cut,
) -> Tensor:
    """Joins the results of `step(tile, *pieces of cut, *shared)`: as a map, or with no scale as each image's sum."""
    tensors = [*(x for x, _ in cut), *shared]
    if is_on_cpu(cut[0][0]):
        hold_heap()
    with without_autocast(cut[0][0]):
        if len(tiles) == 1:
            return step(tiles[0], *tensors)
        return Sweep.apply(Plan(step, tiles, [how for _, how in cut], result), *tensors)


class Plan(NamedTuple):
    step: Callable[..., Tensor]
    tiles: Sequence[Tile]
    cuts: Sequence[Cut]
    result: Cut

    def pieces(self, tile: Tile, tensors: Sequence[Any]) -> list[Any]:
        return [*(x[cut.of(tile)] for x, cut in zip(tensors, self.cuts, strict=False)), *tensors[len(self.cuts) :]]

    def run(self, *tensors: Tensor | None) -> Tensor:
        out = None
        for tile in self.tiles:
            part = self.step(tile, *self.pieces(tile, tensors))
            out = self.new_result(part) if out is None else out
            place = out[self.result.of(tile)]
            place.copy_(part) if self.result.scale else place.add_(part)
        assert out is not None
        return out

    def new_result(self, part: Tensor) -> Tensor:
        batch, height, width = (span.size for span in self.tiles[0])
        if not self.result.scale:
            return part.new_zeros(batch, *part.shape[1:])
        return new_whole_map(part, batch, part.shape[1], height * self.result.scale, width * self.result.scale)


class Sweep(torch.autograd.Function):
    """Saves only its inputs. Each tile's gradients come from autograd, and are summed here."""

    @staticmethod
    def forward(plan: Plan, *tensors: Tensor | None) -> Tensor:
        return plan.run(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.plan = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, tensors, needs = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad[1:]
        wanted, again = [i for i, need in enumerate(needs) if need], torch.is_grad_enabled()
        totals: list[Tensor | None] = [None] * len(tensors)
        for i in wanted:  # a pixel is in few tiles, and a weight in all
            is_map = i < len(plan.cuts) and plan.cuts[i].scale
            totals[i] = torch.zeros_like(tensors[i] if is_map else widen(tensors[i]))
        for tile in plan.tiles:
            with torch.enable_grad(), without_autocast(grad):
                pieces = plan.pieces(tile, tensors)
                for i in wanted:  # a new node each: no hook on a weight fires, and no path between inputs counts twice
                    pieces[i] = pieces[i].view_as(pieces[i]) if again else pieces[i].detach().requires_grad_()
                part, d_part = plan.step(tile, *pieces), grad[plan.result.of(tile)]
                found = torch.autograd.grad(part, [pieces[i] for i in wanted], d_part, create_graph=again)
            for i, value in zip(wanted, found, strict=True):
                total: Any = totals[i]
                (total[plan.cuts[i].of(tile)] if i < len(plan.cuts) else total).add_(value)
        return None, *totals
