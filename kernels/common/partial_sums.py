"""Sums across programs, without atomics: each writes an fp32 partial sum, and these are added in a fixed order."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .launch import Grads, kernel, launch, settings

LONG = 1 << 16  # a weight of this many elements has few partial sums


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
    partials: tl.tuple,  # each [count, rows, its COLUMNS]
    outs: tl.tuple,  # each [rows, its COLUMNS]
    counts: tl.tuple,  # times 16: Triton specialises a tuple's numbers on that factor
    rows: int,
    COLUMNS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    for k in tl.static_range(len(partials)):
        size = tl.cast(rows, tl.int64) * COLUMNS[k]
        if (program >= 0) & (program * BLOCK[k] < size):
            index = program * BLOCK[k] + tl.arange(0, BLOCK[k])
            total = sum_partials(partials[k] + index, index < size, counts[k] // 16, size, BLOCK_PARTS[k])
            tl.store(outs[k] + index, total, mask=index < size)
        program -= tl.cdiv(size, BLOCK[k])


def add_partials(partials: Sequence[Tensor], outs: Sequence[Tensor], rows: int = 1, few: bool = False) -> None:
    """Writes each `partials.sum(0)` to the memory of its `out`, whose size may vary by the factor `rows`.

    `few` picks the tile for few, long partial sums.
    """
    if not rows:
        return
    columns = tuple([out.numel() // rows for out in outs])
    usual, long = settings("add_partials", partials[0]), settings("add_long_partials", partials[0])
    tiles = [long if few or size >= LONG else usual for size in columns]
    blocks = tuple([tile["BLOCK"] for tile in tiles])
    config: dict[str, Any] = usual | {"BLOCK": blocks, "BLOCK_PARTS": tuple([tile["BLOCK_PARTS"] for tile in tiles])}
    launch(
        add_partials_kernel, (sum([-(-out.numel() // block) for out, block in zip(outs, blocks, strict=True)]),),
        tuple(partials), tuple(outs), tuple([16 * x.shape[0] for x in partials]), rows, COLUMNS=columns,
        **config,
    )  # fmt: skip


def summed(grads: Grads, weights: Sequence[Tensor]) -> Grads:
    """A backward pass gives the gradients of its maps, then partial sums `[count, numel]` for each of `weights`.

    This adds all of those up in one launch, into contiguous gradients of the weights' dtypes.
    """
    maps, partials = grads[: len(grads) - len(weights)], grads[len(grads) - len(weights) :]
    totals = [None if x is None else w.new_empty(w.shape) for x, w in zip(partials, weights, strict=True)]
    if present := [x for x in partials if x is not None]:
        add_partials(present, [x for x in totals if x is not None])
    return *maps, *totals
