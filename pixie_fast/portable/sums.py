"""A sparse matrix that multiplies a table's rows on a CPU. `embedding_bag` does that, and moves them, in one pass."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def indices(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)


class Sums(NamedTuple):
    """For each row of the result: which rows it adds, from its start on, and with what factors."""

    rows: Tensor
    starts: Tensor
    factors: Tensor

    @classmethod
    def of(cls, matrix: Tensor, rows: Tensor, axis: int) -> "Sums":
        """`matrix` applied along the last axis of `rows`, which are indices. Its outputs go in at `axis`."""
        output, term = (matrix.abs() > 1e-9).nonzero().T
        before, after = rows.shape[:axis].numel(), rows.shape[axis:-1].numel()
        order = (output[:, None] * after + indices(after)).flatten().argsort(stable=True)
        rows = rows.reshape(before, after, rows.shape[-1]).mT[:, term].flatten(1)[:, order]
        factors = matrix[output, term].repeat_interleave(after)[order].repeat(before)
        counts = output.bincount(minlength=len(matrix)).repeat_interleave(after).repeat(before)
        return cls(rows.flatten().int(), (counts.cumsum(0) - counts).int(), factors)

    def __call__(self, table: Tensor) -> Tensor:
        return F.embedding_bag(self.rows, table.contiguous(), self.starts, mode="sum", per_sample_weights=self.factors)


class Product(torch.autograd.Function):
    """`embedding_bag`'s own backward is slow, and has no derivative."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, sums: Sums, transposed: Sums) -> Tensor:
        ctx.back = transposed, sums
        return sums(table.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Product.apply(grad, *ctx.back), None, None
