"""MDTA's forward pass, with no q, k or v in memory.

One sweep sums `q k^T` and the norms of q and k. A small kernel turns these into the attention matrix. A second sweep
computes v, mixes it and projects. A head's `HEAD` channels are padded to `BLOCK_H`.

What backward needs is the *summary*, `[B, heads, 2 BLOCK_H + 2, BLOCK_H]` in fp32: the attention matrix, the cosines
between q and k, and the inverse norms of q and of k.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..reference.functional import L2_NORM_EPS, MDTAWeights
from .dconv import convolve, fold, program_pixels, reduction_block
from .launch import block, cdiv, kernel, launch, new_map, new_sums, precision, splits
from .partial_sums import sum_partials
from .tiles import dot, load_tile, store_tile


@triton.jit
def summary_of(summary: tl.tensor, image_head: tl.tensor, BLOCK_H: tl.constexpr) -> tl.tuple:
    """Where one head of one image keeps its attention, its cosines, and the inverse norms of q and of k."""
    attention = summary + image_head.to(tl.int64) * ((2 * BLOCK_H + 2) * BLOCK_H)
    inverse_q = attention + 2 * BLOCK_H * BLOCK_H
    return attention, attention + BLOCK_H * BLOCK_H, inverse_q, inverse_q + BLOCK_H


@triton.jit
def load_square(base: tl.tensor, BLOCK_H: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, BLOCK_H)
    return tl.load(base + lane[:, None] * BLOCK_H + lane[None, :])


@triton.jit
def head_columns(
    channel: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, HEAD: tl.constexpr, BLOCK_H: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of the rows `channel` and one head's columns in the projection's weight."""
    lane = tl.arange(0, BLOCK_H)
    offsets = channel[:, None] * (HEADS * HEAD) + head * HEAD + lane[None, :]
    return offsets, (channel < HEADS * HEAD)[:, None] & (lane < HEAD)[None, :]


@kernel
def mdta_gram_kernel(
    x: tl.tensor,  # [B, height, width, HEADS * HEAD]
    folded: tl.tensor,
    partials: tl.tensor,  # [B, HEADS, splits, BLOCK_H + 2, BLOCK_H]: q k^T, then the squared norms of q and of k
    height: int,
    width: int,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    lane = tl.arange(0, BLOCK_H)
    output = tl.program_id(0) % HEADS * BLOCK_H + lane
    x += (tl.program_id(0) // HEADS).to(tl.int64) * height * width * (HEADS * HEAD)
    gram = tl.zeros((BLOCK_H, BLOCK_H), tl.float32)
    q_squares = tl.zeros((BLOCK_H,), tl.float32)
    k_squares = tl.zeros((BLOCK_H,), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(height * width, BLOCK_P), tl.num_programs(1)):
        q, k = convolve(
            x, folded, tile * BLOCK_P + tl.arange(0, BLOCK_P), height, width, output,
            HEADS * HEAD, 3 * HEADS * BLOCK_H, BLOCK_K, PRECISION, HEADS * BLOCK_H,
        )  # fmt: skip
        q_squares += tl.sum(q * q, 0)
        k_squares += tl.sum(k * k, 0)
        gram = dot(tl.trans(q.to(x.dtype.element_ty)), k.to(x.dtype.element_ty), gram, PRECISION)
    partials += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * ((BLOCK_H + 2) * BLOCK_H)
    store_tile(partials, lane, lane >= 0, lane, BLOCK_H, gram)
    tl.store(partials + BLOCK_H * BLOCK_H + lane, q_squares)
    tl.store(partials + (BLOCK_H + 1) * BLOCK_H + lane, k_squares)


@kernel
def mdta_softmax_kernel(
    partials: tl.tensor,
    temperature: tl.tensor,
    summary: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_H: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """A program finishes one row of one attention matrix."""
    SIZE: tl.constexpr = (BLOCK_H + 2) * BLOCK_H
    image_head, row, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_H)
    partials += image_head.to(tl.int64) * count * SIZE + lane
    gram = sum_partials(partials + row * BLOCK_H, lane >= 0, count, SIZE, 64)
    q_squares = sum_partials(partials + BLOCK_H * BLOCK_H, lane == row, count, SIZE, 64)
    k_squares = sum_partials(partials + (BLOCK_H + 1) * BLOCK_H, lane >= 0, count, SIZE, 64)
    inverse_q = 1.0 / tl.maximum(tl.sqrt(tl.sum(q_squares, 0)), EPS)
    inverse_k = 1.0 / tl.maximum(tl.sqrt(k_squares), EPS)
    cosine = gram * inverse_q * inverse_k
    logit = tl.where(lane < HEAD, cosine * tl.load(temperature + image_head % HEADS).to(tl.float32), -float("inf"))
    weight = tl.exp(logit - tl.max(logit, 0))

    attentions, cosines, inverse_qs, inverse_ks = summary_of(summary, image_head, BLOCK_H)
    tl.store(attentions + row * BLOCK_H + lane, weight / tl.sum(weight, 0))
    tl.store(cosines + row * BLOCK_H + lane, cosine)
    tl.store(inverse_qs + row, inverse_q)
    tl.store(inverse_ks + lane, inverse_k, mask=lane == row)


@kernel
def mdta_apply_kernel(
    x: tl.tensor,
    folded: tl.tensor,
    summary: tl.tensor,
    project: tl.tensor,  # [HEADS * HEAD, HEADS * HEAD]
    out: tl.tensor,  # like x
    height: int,
    width: int,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = HEADS * HEAD
    DTYPE: tl.constexpr = x.dtype.element_ty
    image, pixel, part = program_pixels(height, width, (CHANNELS + BLOCK_C - 1) // BLOCK_C, BLOCK_P)
    channel, start = part * BLOCK_C + tl.arange(0, BLOCK_C), image * height * width
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for head in range(HEADS):
        v, _ = convolve(
            x + start * CHANNELS, folded, pixel, height, width, (2 * HEADS + head) * BLOCK_H + tl.arange(0, BLOCK_H),
            CHANNELS, 3 * HEADS * BLOCK_H, BLOCK_K, PRECISION,
        )  # fmt: skip
        attention = load_square(summary_of(summary, image * HEADS + head, BLOCK_H)[0], BLOCK_H)
        mixed = dot(v.to(DTYPE), tl.trans(attention.to(DTYPE)), None, PRECISION)
        offsets, mask = head_columns(channel, head, HEADS, HEAD, BLOCK_H)
        weights = tl.load(project + offsets, mask=mask, other=0.0).to(DTYPE)
        total = dot(mixed.to(DTYPE), tl.trans(weights), total, PRECISION)
    store_tile(out, start + pixel, pixel < height * width, channel, CHANNELS, total)


def head_settings(weights: MDTAWeights) -> dict[str, int]:
    heads = weights.temperature.shape[0]
    head = weights.project_weight.shape[0] // heads
    return {"HEADS": heads, "HEAD": head, "BLOCK_H": block(head)}


def sweep_settings(x: Tensor, weights: MDTAWeights) -> dict[str, Any]:
    """The constexprs of the kernels that sweep over pixels."""
    heads = head_settings(weights)
    narrow = heads["BLOCK_H"] * x.element_size() <= 64
    tiles = {"BLOCK_P": 128 if narrow else 64, "BLOCK_K": reduction_block(x, x.shape[1])}
    return {**heads, **tiles, "PRECISION": precision(x), "num_warps": 4 if heads["BLOCK_H"] == 16 else 8}


def fold_qkv(x: Tensor, weights: MDTAWeights) -> Tensor:
    heads = head_settings(weights)
    return fold(x, weights.qkv_weight, weights.dwconv_weight, heads["HEAD"], heads["BLOCK_H"])


def new_summary(x: Tensor, weights: MDTAWeights) -> Tensor:
    heads = head_settings(weights)
    return new_sums(x, x.shape[0], heads["HEADS"], 2 * heads["BLOCK_H"] + 2, heads["BLOCK_H"])


def mdta_forward(x: Tensor, weights: MDTAWeights) -> tuple[Tensor, Tensor]:
    """The result and the summary, for a channels-last `x`."""
    batch, channels, height, width = x.shape
    sweep = sweep_settings(x, weights)
    image_heads, block_h, tiles = batch * sweep["HEADS"], sweep["BLOCK_H"], cdiv(height * width, sweep["BLOCK_P"])
    folded, summary, out = fold_qkv(x, weights), new_summary(x, weights), new_map(x)

    count = splits(tiles, image_heads)
    partials = new_sums(x, image_heads, count, block_h + 2, block_h)
    launch(mdta_gram_kernel, (image_heads, count), x, folded, partials, height, width, **sweep)
    launch(
        mdta_softmax_kernel, (image_heads, block_h), partials, weights.temperature.contiguous(), summary, count,
        EPS=L2_NORM_EPS, **head_settings(weights),
    )  # fmt: skip
    block_c = block(channels, 256 // x.element_size())
    launch(
        mdta_apply_kernel, (batch * tiles * cdiv(channels, block_c),),
        x, folded, summary, weights.project_weight.contiguous(), out, height, width, BLOCK_C=block_c, **sweep,
    )  # fmt: skip
    return out, summary
