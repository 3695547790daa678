"""DINOv3's rotary position embedding, in place on q and k. The angles are computed here, so there is no table."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .common.launch import block, cdiv, kernel, launch, settings
from .common.tiles import load_tile, load_vector, store_tile, widen

PI = tl.constexpr(math.pi)


@triton.jit
def cos_and_sin(turns: tl.tensor) -> tl.tuple:
    """From the series of half the angle. `tl.sin` keeps a table in local memory, for huge angles."""
    half = PI * (turns - tl.floor(turns + 0.5))
    cos, sin = tl.full(half.shape, 1.0, tl.float32), tl.full(half.shape, 1.0, tl.float32)
    for n in tl.static_range(14, 0, -2):
        cos = 1.0 - cos * half * half * (1.0 / (n * (n - 1)))
        sin = 1.0 - sin * half * half * (1.0 / (n * (n + 1)))
    sin *= half
    return 1.0 - 2.0 * sin * sin, 2.0 * sin * cos


@kernel
def rotary_kernel(
    qkv: tl.tensor,  # [B, prefix + height * width, 3, HEADS, 2, HALF]
    periods: tl.tensor,  # [HALF / 2]
    count: int,  # B * height * width
    height: int,
    width: int,
    prefix: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """A head's two halves are the coordinates of points. Half of those turn with the row, and half with the column."""
    PITCH: tl.constexpr = 6 * HEADS * HALF
    index, lane = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_H)
    token = index + (index // (height * width) + 1) * prefix
    row, column = (2 * (index // width % height) + 1) / height - 1, (2 * (index % width) + 1) / width - 1
    coordinate = tl.where((lane < HALF // 2)[None, :], row[:, None], column[:, None])
    cos, sin = cos_and_sin(coordinate / load_vector(periods, lane % (HALF // 2), HALF // 2))
    for head in range(2 * HEADS):
        first = qkv + head * (2 * HALF)
        x = widen(load_tile(first, token, index < count, lane, HALF, PITCH))
        y = widen(load_tile(first + HALF, token, index < count, lane, HALF, PITCH))
        store_tile(x * cos - y * sin, first, token, index < count, lane, HALF, PITCH)
        store_tile(y * cos + x * sin, first + HALF, token, index < count, lane, HALF, PITCH)


def rotate_(qkv: Tensor, periods: Tensor, height: int, width: int) -> None:
    """`qkv` is a contiguous `[B, tokens, 3, heads, D]`, whose last tokens lie on a grid of `height` x `width`."""
    batch, tokens, _, heads, depth = qkv.shape
    count, config = batch * height * width, settings("rotary", qkv)
    launch(
        rotary_kernel, (cdiv(count, config["BLOCK_T"]),), qkv, periods.contiguous(), count, height, width,
        tokens - height * width, HEADS=heads, HALF=depth // 2, BLOCK_H=block(depth // 2), **config,
    )  # fmt: skip
