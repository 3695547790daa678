"""MDTA's backward pass. It recomputes q, k and v from the input and the summary."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..reference.functional import MDTAWeights
from .common.launch import Grads, block, cdiv, kernel, launch, new_sums, settings
from .common.partial_sums import sum_partials
from .common.places import pixels, program_place, stepped
from .common.tiles import dot, load_pixels, load_tile, store_pixels, store_tile
from .dconv import Frame, dconv
from .dconv_backward import dconv_backward
from .mdta import EPS, head_columns, qkv_dconv, summary_of


@triton.jit
def store_factor_grads(
    d_product: tl.tensor,
    project: tl.tensor,
    attention: tl.tensor,
    d_project: tl.tensor,
    d_attention: tl.tensor,
    channel: tl.tensor,
    head: tl.tensor,
    CHANNELS: tl.constexpr,
    HEAD: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Splits the gradient of one head's `project @ attention` between the two. `d_project` may be None."""
    BLOCK_H: tl.constexpr = d_product.shape[1]
    ROWS: tl.constexpr = BLOCK_H if BLOCK_H <= 32 else 16  # of the attention, at a time
    lane = tl.arange(0, BLOCK_H)
    for first in range(0, BLOCK_H, ROWS):
        row = first + tl.arange(0, ROWS)
        offsets, mask = head_columns(channel, head, row, CHANNELS, HEAD)
        weights = tl.trans(tl.load(project + offsets, mask=mask, other=0.0))
        store_tile(dot(weights, d_product, None, PRECISION), d_attention, row, row >= 0, lane, BLOCK_H)
        if d_project is not None:
            transposed = tl.trans(load_tile(attention, row, row >= 0, lane, BLOCK_H))
            tl.store(d_project + offsets, dot(d_product, transposed, None, PRECISION), mask=mask)


@kernel
def mdta_apply_bwd_kernel(
    grad: tl.tensor,
    hidden: tl.tensor,  # from v on
    taps: tl.tensor,
    summary: tl.tensor,
    project: tl.tensor,
    d_attention: tl.tensor,  # [B, heads, count * channel blocks, BLOCK_H, BLOCK_H]
    d_project: tl.tensor,  # [B * count, CHANNELS, CHANNELS], or None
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
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Sums `grad^T v`, the gradient of the product `project @ attention`, and splits it between the two."""
    HEADS: tl.constexpr = GROUPS // 3
    program, head, lane = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, BLOCK_H)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    start = program_place(program, height, width, steps, BLOCK_P, TILE_W)
    d_product = tl.zeros((BLOCK_C, BLOCK_H), tl.float32)
    for step in range(steps):
        place = stepped(start, step, TILE_W)
        v = dconv((hidden, taps), place, head, lane, GROUPS, PADDED, TAPS)
        at = pixels(place)
        d_out = load_pixels(grad, at, channel, CHANNELS)
        d_product = dot(tl.trans(d_out), v.to(hidden.dtype.element_ty), d_product, PRECISION)

    image_head = start[0] * HEADS + head
    partial = (image_head * count + program % count) * tl.num_programs(1) + tl.program_id(1)
    if d_project is not None:
        d_project += program.to(tl.int64) * (CHANNELS * CHANNELS)
    attention, d_attention = summary_of(summary, image_head, BLOCK_H)[0], d_attention + partial * (BLOCK_H * BLOCK_H)
    store_factor_grads(d_product, project, attention, d_project, d_attention, channel, head, CHANNELS, GROUP, PRECISION)


@kernel
def mdta_softmax_bwd_kernel(
    d_attention: tl.tensor,
    temperature: tl.tensor,
    summary: tl.tensor,
    d_cosines: tl.tensor,  # [B, HEADS, BLOCK_H, BLOCK_H]
    d_temperature: tl.tensor,  # [B * BLOCK_H, HEADS], or None
    count: int,
    HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """A program handles one row of one attention matrix."""
    SIZE: tl.constexpr = BLOCK_H * BLOCK_H
    image_head, row, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_H)
    entry = row * BLOCK_H + lane
    attentions, cosines, _, _ = summary_of(summary, image_head, BLOCK_H)
    attention = tl.load(attentions + entry)
    d_row = sum_partials(d_attention + image_head * count * SIZE + entry, lane >= 0, count, SIZE, 64)
    d_logit = attention * (d_row - tl.sum(attention * d_row, 0))
    tl.store(d_cosines + image_head * SIZE + entry, d_logit * tl.load(temperature + image_head % HEADS).to(tl.float32))
    if d_temperature is not None:
        partial = (image_head // HEADS * BLOCK_H + row) * HEADS + image_head % HEADS
        tl.store(d_temperature + partial, tl.sum(d_logit * tl.load(cosines + entry), 0))


@triton.jit
def unit_grad(
    own: tl.tensor,
    other: tl.tensor,
    d_cosine: tl.tensor,
    cosine: tl.tensor,
    inverse_norm: tl.tensor,
    within: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The gradient of the channels `within` q, before its L2 norm, from the normalised q and k; or the reverse.

    `d_cosine` and `cosine` are `[channels of other, within]`.
    """
    along = tl.where(inverse_norm < 1.0 / EPS, tl.sum(d_cosine * cosine, 0), 0.0)  # a clamped norm passes no gradient
    diagonal = tl.where(tl.arange(0, own.shape[1])[:, None] == within[None, :], -along[None, :], 0.0)
    if own.dtype == tl.float16:  # `d_cosine` is a sum over the whole image, so it may not fit
        peak = tl.maximum(tl.max(tl.abs(d_cosine), 0), 1e-30)
        d_cosine, diagonal, inverse_norm = d_cosine / peak[None, :], diagonal / peak[None, :], inverse_norm * peak
    total = dot(other, d_cosine.to(own.dtype), None, PRECISION)
    return dot(own, diagonal.to(own.dtype), total, PRECISION) * inverse_norm[None, :]


@kernel
def mdta_qkv_bwd_kernel(
    grad: tl.tensor,
    hidden: tl.tensor,
    taps: tl.tensor,
    summary: tl.tensor,
    project: tl.tensor,
    d_cosines: tl.tensor,
    d_qkv: tl.tensor,  # [B, height, width, GROUPS * PADDED]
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
    DTYPE: tl.constexpr = hidden.dtype.element_ty
    head, lane = tl.program_id(0) % HEADS, tl.arange(0, BLOCK_H)
    place = program_place(tl.program_id(0) // HEADS, height, width, steps, BLOCK_P, TILE_W)
    at = pixels(place)
    attentions, cosines, inverse_qs, inverse_ks = summary_of(summary, place[0] * HEADS + head, BLOCK_H)

    d_mixed = tl.zeros((BLOCK_P, BLOCK_H), tl.float32)
    for first in range(0, CHANNELS, BLOCK_C):
        channel = first + tl.arange(0, BLOCK_C)
        offsets, mask = head_columns(channel, head, lane, CHANNELS, GROUP)
        weights = tl.load(project + offsets, mask=mask, other=0.0)
        d_mixed = dot(load_pixels(grad, at, channel, CHANNELS), weights, d_mixed, PRECISION)
    d_mixed = d_mixed.to(DTYPE)
    q = dconv((hidden, taps), place, head, lane, GROUPS, PADDED, TAPS)
    q = (q * tl.load(inverse_qs + lane)[None, :]).to(DTYPE)
    k = dconv((hidden, taps), place, HEADS + head, lane, GROUPS, PADDED, TAPS)
    k = (k * tl.load(inverse_ks + lane)[None, :]).to(DTYPE)

    d_cosines += (place[0] * HEADS + head) * (BLOCK_H * BLOCK_H)
    BLOCK_V: tl.constexpr = 16 if BLOCK_H == 16 or BLOCK_H > 128 else 32
    for first in range(0, PADDED, BLOCK_V):
        within = first + tl.arange(0, BLOCK_V)
        columns, rows = lane[:, None] * BLOCK_H + within[None, :], lane[:, None] + within[None, :] * BLOCK_H
        inverse_q, inverse_k = (
            tl.load(inverse_qs + within, mask=within < GROUP, other=0.0),
            tl.load(inverse_ks + within, mask=within < GROUP, other=0.0),
        )
        d_q = unit_grad(q, k, tl.load(d_cosines + rows), tl.load(cosines + rows), inverse_q, within, PRECISION)
        store_pixels(d_q, d_qkv + head * PADDED, at, within, PADDED, GROUPS * PADDED)
        d_k = unit_grad(k, q, tl.load(d_cosines + columns), tl.load(cosines + columns), inverse_k, within, PRECISION)
        store_pixels(d_k, d_qkv + (HEADS + head) * PADDED, at, within, PADDED, GROUPS * PADDED)
        d_v = dot(d_mixed, tl.load(attentions + columns).to(DTYPE), None, PRECISION)
        store_pixels(d_v, d_qkv + (2 * HEADS + head) * PADDED, at, within, PADDED, GROUPS * PADDED)


def softmax_backward(
    d_attention: Tensor, temperature: Tensor, summary: Tensor, need_temperature: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the cosines and of the temperature, from partial sums `[B * heads, count, ...]`."""
    batch, heads, _, block_h = summary.shape
    d_cosines = new_sums(summary, batch * heads, block_h, block_h)
    d_temperature = new_sums(summary, batch * block_h, heads) if need_temperature else None
    launch(
        mdta_softmax_bwd_kernel, (batch * heads, block_h),
        d_attention, temperature.contiguous(), summary, d_cosines, d_temperature, d_attention.shape[1],
        HEADS=heads, BLOCK_H=block_h, **settings("mdta_softmax", summary),
    )  # fmt: skip
    return d_cosines, d_temperature


def mdta_backward(
    grad: Tensor, x: Tensor, frame: Frame, weights: MDTAWeights, summary: Tensor, needs: Sequence[bool]
) -> Grads:
    """The gradients of `x`, the norm's two parameters and the four weights."""
    qkv = qkv_dconv(x.shape, weights)
    source = qkv.source(x, frame, backward=True)
    channels, (batch, heads, _, block_h) = x.shape[1], summary.shape
    first, second = (settings(name, source.hidden, block_h) for name in ("mdta_apply_bwd", "mdta_qkv_bwd"))
    for config in (first, second):
        config |= {"BLOCK_C": block(channels, config["BLOCK_C"]), "BLOCK_H": block_h}
    project, values = weights.project_weight.contiguous(), 2 * qkv.outputs // 3

    blocks = cdiv(channels, first["BLOCK_C"])
    sweep = qkv.sweep(first, heads * blocks)
    d_attention = new_sums(x, batch * heads, sweep.programs * blocks, block_h, block_h)
    d_project = new_sums(x, batch * sweep.programs, channels * channels) if needs[6] else None
    launch(
        mdta_apply_bwd_kernel, (batch * sweep.programs * heads, blocks),
        grad, *source.part(values, qkv.outputs), summary, project, d_attention, d_project,
        sweep.programs, *sweep.sizes, **sweep.settings,
    )  # fmt: skip

    if not any(needs[:6]):
        return *(None,) * 6, d_project
    d_cosines, d_temperature = softmax_backward(d_attention, weights.temperature, summary, needs[5])

    before: Grads = (None,) * 5
    if any(needs[:5]):
        d_qkv, sweep = qkv.new_map(qkv.outputs), qkv.sweep(second)
        launch(
            mdta_qkv_bwd_kernel, (batch * sweep.programs * heads,),
            grad, *source.part(0, values), summary, project, d_cosines, d_qkv, *sweep.sizes,
            **sweep.settings,
        )  # fmt: skip
        before = dconv_backward(d_qkv, grad, x, frame, qkv, source, needs[:5])
    return *before, d_temperature, d_project
