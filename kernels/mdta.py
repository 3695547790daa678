"""MDTA's forward pass.

One sweep sums `q k^T` and the norms of q and k. A small kernel turns these into the attention matrix. A second sweep
computes v, mixes it, projects, and adds the residual. q, k and v are never stored. On the stored route they are the
`GROUPS = 3 * heads` groups of `dconv`, of `GROUP` channels each. A head is padded to `BLOCK_H` channels.

What backward needs is the *summary*, `[B, heads, 2 BLOCK_H + 2, BLOCK_H]` in fp32: the attention matrix, the cosines
between q and k, and the inverse norms of q and of k.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last
from ..reference.functional import L2_NORM_EPS, MDTAWeights
from .common.launch import block, cdiv, kernel, launch, new_sums, settings
from .common.partial_sums import sum_partials
from .common.places import pixels, program_place, stepped
from .common.tiles import dot, load_tile, store_result, store_tile
from .dconv import Dconv, Frame, Source, dconv

EPS = tl.constexpr(L2_NORM_EPS)
SIDE = tl.constexpr(128)  # the most of a head's channels that one program multiplies by as many others


@triton.jit
def summary_of(summary: tl.tensor, image_head: tl.tensor, BLOCK_H: tl.constexpr) -> tl.tuple:
    """Where one head of one image keeps its attention, its cosines, and the inverse norms of q and of k."""
    attention = summary + image_head.to(tl.int64) * ((2 * BLOCK_H + 2) * BLOCK_H)
    inverse_q = attention + 2 * BLOCK_H * BLOCK_H
    return attention, attention + BLOCK_H * BLOCK_H, inverse_q, inverse_q + BLOCK_H


@triton.jit
def head_columns(
    channel: tl.tensor, head: tl.tensor, lane: tl.tensor, CHANNELS: tl.constexpr, HEAD: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of the rows `channel` and the columns `lane` of one head in the projection's weight."""
    offsets = channel[:, None] * CHANNELS + head * HEAD + lane[None, :]
    return offsets, (channel < CHANNELS)[:, None] & (lane < HEAD)[None, :]


@triton.jit
def store_gram(
    partials: tl.tensor,
    gram: tl.tensor,
    q_squares: tl.tensor,
    k_squares: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    BLOCK_H: tl.constexpr,
) -> None:
    store_tile(gram, partials, row, row >= 0, column, BLOCK_H)
    tl.store(partials + BLOCK_H * BLOCK_H + row, q_squares, mask=row // SIDE == column // SIDE)
    tl.store(partials + (BLOCK_H + 1) * BLOCK_H + column, k_squares, mask=row // SIDE == column // SIDE)


@kernel
def mdta_gram_kernel(
    hidden: tl.tensor,
    taps: tl.tensor,
    partials: tl.tensor,  # [B, heads, count, BLOCK_H + 2, BLOCK_H]: q k^T, then the squared norms of q and of k
    count: int,
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    TILE_W: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = GROUPS // 3
    DTYPE: tl.constexpr = hidden.dtype.element_ty
    LANES: tl.constexpr = min(BLOCK_H, SIDE)
    program, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    row, column = tl.arange(0, LANES), tl.arange(0, LANES)
    if BLOCK_H > SIDE:
        row, column = row + tl.program_id(1) * LANES, column + tl.program_id(2) * LANES
    source = (hidden, taps)
    start = program_place(program, height, width, steps, BLOCK_P, TILE_W)
    gram = tl.zeros((LANES, LANES), tl.float32)
    q_squares = tl.zeros((LANES,), tl.float32)
    k_squares = tl.zeros((LANES,), tl.float32)
    for step in range(steps):
        place = stepped(start, step, TILE_W)
        inside = pixels(place)[2][:, None]
        q = tl.where(inside, dconv(source, place, head, row, GROUPS, PADDED, TAPS), 0.0)
        k = tl.where(inside, dconv(source, place, HEADS + head, column, GROUPS, PADDED, TAPS), 0.0)
        q_squares += tl.sum(q * q, 0)
        k_squares += tl.sum(k * k, 0)
        gram = dot(tl.trans(q.to(DTYPE)), k.to(DTYPE), gram, PRECISION)
    partials += ((start[0] * HEADS + head) * count + program % count) * ((BLOCK_H + 2) * BLOCK_H)
    store_gram(partials, gram, q_squares, k_squares, row, column, BLOCK_H)


@kernel
def mdta_softmax_kernel(
    partials: tl.tensor,
    temperature: tl.tensor,
    summary: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """A program finishes one row of one attention matrix."""
    SIZE: tl.constexpr = (BLOCK_H + 2) * BLOCK_H
    PARTS: tl.constexpr = min(64, 4096 // BLOCK_H)
    image_head, row, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_H)
    partials += image_head.to(tl.int64) * count * SIZE + lane
    gram = sum_partials(partials + row * BLOCK_H, lane >= 0, count, SIZE, PARTS)
    q_squares = sum_partials(partials + BLOCK_H * BLOCK_H, lane == row, count, SIZE, PARTS)
    k_squares = sum_partials(partials + (BLOCK_H + 1) * BLOCK_H, lane >= 0, count, SIZE, PARTS)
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
    hidden: tl.tensor,  # from v on
    taps: tl.tensor,
    summary: tl.tensor,
    project: tl.tensor,  # [CHANNELS, CHANNELS]
    bias: tl.tensor,  # it and the next may be None
    residual: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    steps: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    TILE_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = GROUPS // 3
    BLOCK_V: tl.constexpr = 16 if BLOCK_H == 16 else 32
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    channel, lane = tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_H)
    source = (hidden, taps)
    place = program_place(tl.program_id(0) // BLOCKS, height, width, steps, BLOCK_P, TILE_W)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for head in range(HEADS):
        attentions = summary_of(summary, place[0] * HEADS + head, BLOCK_H)[0]
        mixed = tl.zeros((BLOCK_P, BLOCK_H), tl.float32)
        for first in range(0, PADDED, BLOCK_V):
            within = first + tl.arange(0, BLOCK_V)
            v = dconv(source, place, head, within, GROUPS, PADDED, TAPS)
            attention = load_tile(attentions, lane, lane >= 0, within, BLOCK_H)
            mixed = dot(v, tl.trans(attention.to(project.dtype.element_ty)), mixed, PRECISION)
        offsets, mask = head_columns(channel, head, lane, CHANNELS, GROUP)
        total = dot(mixed, tl.trans(tl.load(project + offsets, mask=mask, other=0.0)), total, PRECISION)
    store_result(total, bias, residual, out, pixels(place), channel, CHANNELS)


def qkv_dconv(shape: tuple[int, ...], weights: MDTAWeights) -> Dconv:
    return Dconv(shape, weights.qkv_weight, weights.dwconv_weight, 3 * weights.temperature.shape[0])


def new_summary(x: Tensor, weights: MDTAWeights) -> Tensor:
    heads = weights.temperature.shape[0]
    block_h = block(int(weights.project_weight.shape[0] // heads))
    return new_sums(x, x.shape[0], heads, 2 * block_h + 2, block_h)


def gram(qkv: Dconv, source: Source) -> Tensor:
    """The first sweep's partial sums, `[B, heads, count, BLOCK_H + 2, BLOCK_H]`."""
    batch, heads, block_h = qkv.shape[0], qkv.sizes["GROUPS"] // 3, block(qkv.sizes["GROUP"])
    sides = cdiv(block_h, SIDE.value)
    sweep = qkv.sweep(settings("mdta_gram", source.hidden, block_h), heads * sides**2)
    partials = new_sums(source.hidden, batch, heads, sweep.programs, block_h + 2, block_h)
    launch(
        mdta_gram_kernel, (batch * sweep.programs * heads, sides, sides), *source.part(0, 2 * qkv.outputs // 3),
        partials, sweep.programs, *sweep.sizes, BLOCK_H=block_h, **sweep.settings,
    )  # fmt: skip
    return partials


def summarise(partials: Tensor, weights: MDTAWeights) -> Tensor:
    (batch, heads, count, _, block_h), summary = partials.shape, new_summary(partials, weights)
    launch(
        mdta_softmax_kernel, (batch * heads, block_h), partials, weights.temperature.contiguous(), summary, count,
        HEADS=heads, HEAD=weights.project_weight.shape[0] // heads, BLOCK_H=block_h,
        **settings("mdta_softmax", summary),
    )  # fmt: skip
    return summary


def apply(qkv: Dconv, source: Source, summary: Tensor, weights: MDTAWeights, x: Tensor, frame: Frame) -> Tensor:
    """The second sweep."""
    (batch, channels), block_h = qkv.shape[:2], block(qkv.sizes["GROUP"])
    sweep, ending = qkv.sweep(settings("mdta_apply", source.hidden, block_h)), frame.ending(x, source.hidden)
    block_c = sweep.settings["BLOCK_C"] = block(channels, sweep.settings["BLOCK_C"])
    launch(
        mdta_apply_kernel, (batch * sweep.programs * cdiv(channels, block_c),),
        *source.part(2 * qkv.outputs // 3, qkv.outputs), summary, weights.project_weight.contiguous(), *ending,
        *sweep.sizes, BLOCK_H=block_h, **sweep.settings,
    )  # fmt: skip
    return ending[2]


def attend(qkv: Dconv, source: Source, weights: MDTAWeights, x: Tensor, frame: Frame) -> tuple[Tensor, Tensor]:
    """The result and the summary."""
    summary = summarise(gram(qkv, source), weights)
    return apply(qkv, source, summary, weights, x, frame), summary


def mdta_forward(x: Tensor, frame: Frame, weights: MDTAWeights) -> tuple[Tensor, Tensor]:
    x, qkv = channels_last(x), qkv_dconv(x.shape, weights)
    return attend(qkv, qkv.source(x, frame), weights, x, frame)
