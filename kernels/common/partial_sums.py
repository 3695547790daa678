"""Sums across programs, without atomics: each writes an fp32 partial sum, and these are added in a fixed order."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, kernel, launch, settings


@triton.jit
def sum_partials(
    first: tl.tensor, mask: tl.tensor, count: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The sum of `count` vectors that lie `stride` apart. `first` points to the entries of the first."""
    total = tl.zeros((BLOCK, first.shape[0]), tl.float32)
    for start in range(0, count, BLOCK):
        part = start + tl.arange(0, BLOCK)
        pointers = first[None, :] + part.to(tl.int64)[:, None] * stride
        total += tl.load(pointers, mask=(part < count)[:, None] & mask[None, :], other=0.0)
    return tl.sum(total, 0)


@kernel
def add_partials_kernel(
    partials: tl.tensor,  # [count, rows, COLUMNS]
    out: tl.tensor,  # [rows, COLUMNS]
    count: int,
    rows: int,
    COLUMNS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    size = tl.cast(rows, tl.int64) * COLUMNS
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = sum_partials(partials + index, index < size, count, size, BLOCK_PARTS)
    tl.store(out + index, total, mask=index < size)


def add_partials(partials: Tensor, out: Tensor, *, few: bool = False) -> Tensor:
    """Writes `partials.sum(0)` to the memory of `out`. `few` picks the tile for few, long partial sums."""
    config = settings("add_long_partials" if few else "add_partials", partials)
    launch(
        add_partials_kernel, (cdiv(out.numel(), config["BLOCK"]),),
        partials, out, partials.shape[0], math.prod(partials.shape[1:-1]),
        COLUMNS=partials.shape[-1], **config,
    )  # fmt: skip
    return out


def weight_grad(partials: Tensor | None, weight: Tensor, *, few: bool = False) -> Tensor | None:
    """The gradient of `weight`, contiguous and in its dtype, from partial sums `[count, weight.numel()]`, if any."""
    return None if partials is None else add_partials(partials, weight.new_empty(weight.shape), few=few)
