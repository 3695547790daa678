"""MDTA's backward pass. It recomputes q, k and v from the input; only their gradients go through memory."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..reference.functional import L2_NORM_EPS, MDTAWeights
from .dconv import convolve, input_backward, program_pixels, weight_backward
from .launch import Grads, block, cdiv, kernel, launch, new_map, new_sums, splits
from .mdta import fold_qkv, head_columns, head_settings, load_square, summary_of, sweep_settings
from .partial_sums import sum_partials, weight_grad
from .tiles import dot, load_tile, store_tile


@kernel
def mdta_apply_bwd_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    folded: tl.tensor,
    summary: tl.tensor,
    project: tl.tensor,
    d_attention: tl.tensor,  # [B, HEADS, splits * channel blocks, BLOCK_H, BLOCK_H]
    d_project: tl.tensor,  # [B * splits, CHANNELS, CHANNELS], or None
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
    """Sums `grad^T v`, the gradient of the product `project @ attention`, and splits it between the two."""
    CHANNELS: tl.constexpr = HEADS * HEAD
    image_head, split, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_H)
    image, head = image_head // HEADS, tl.program_id(0) % HEADS
    channel, start = tl.program_id(2) * BLOCK_C + tl.arange(0, BLOCK_C), image * height * width
    d_product = tl.zeros((BLOCK_C, BLOCK_H), tl.float32)
    for tile in range(split, tl.cdiv(height * width, BLOCK_P), tl.num_programs(1)):
        pixel = tile * BLOCK_P + tl.arange(0, BLOCK_P)
        v, _ = convolve(
            x + start * CHANNELS, folded, pixel, height, width, (2 * HEADS + head) * BLOCK_H + lane,
            CHANNELS, 3 * HEADS * BLOCK_H, BLOCK_K, PRECISION,
        )  # fmt: skip
        d_out = load_tile(grad, start + pixel, pixel < height * width, channel, CHANNELS)
        d_product = dot(tl.trans(d_out), v.to(d_out.dtype), d_product, PRECISION)

    offsets, mask = head_columns(channel, head, HEADS, HEAD, BLOCK_H)
    weights = tl.load(project + offsets, mask=mask, other=0.0).to(tl.float32)
    partial = (image_head * tl.num_programs(1) + split) * tl.num_programs(2) + tl.program_id(2)
    d_mix = dot(tl.trans(weights), d_product, None, PRECISION)
    store_tile(d_attention, partial * BLOCK_H + lane, lane >= 0, lane, BLOCK_H, d_mix)
    if d_project is not None:
        attention = load_square(summary_of(summary, image_head, BLOCK_H)[0], BLOCK_H)
        d_project += (image * tl.num_programs(1) + split) * (CHANNELS * CHANNELS)
        tl.store(d_project + offsets, dot(d_product, tl.trans(attention), None, PRECISION), mask=mask)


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


@kernel
def mdta_qkv_bwd_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    folded: tl.tensor,
    summary: tl.tensor,
    project: tl.tensor,
    d_cosines: tl.tensor,
    d_qkv: tl.tensor,  # [B, height, width, 3, HEADS, BLOCK_H]
    height: int,
    width: int,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = HEADS * HEAD
    PADDED: tl.constexpr = HEADS * BLOCK_H
    DTYPE: tl.constexpr = x.dtype.element_ty
    image, pixel, head = program_pixels(height, width, HEADS, BLOCK_P)
    lane, start, real = tl.arange(0, BLOCK_H), image * height * width, pixel < height * width
    output = head * BLOCK_H + lane
    attentions, cosines, inverse_qs, inverse_ks = summary_of(summary, image * HEADS + head, BLOCK_H)

    d_mixed = tl.zeros((BLOCK_P, BLOCK_H), tl.float32)
    for first in range(0, CHANNELS, BLOCK_K):
        channel = first + tl.arange(0, BLOCK_K)
        offsets, mask = head_columns(channel, head, HEADS, HEAD, BLOCK_H)
        weights = tl.load(project + offsets, mask=mask, other=0.0).to(DTYPE)
        d_mixed = dot(load_tile(grad, start + pixel, real, channel, CHANNELS), weights, d_mixed, PRECISION)
    d_v = dot(d_mixed.to(DTYPE), load_square(attentions, BLOCK_H).to(DTYPE), None, PRECISION)
    store_tile(d_qkv, start + pixel, real, 2 * PADDED + output, 3 * PADDED, d_v)

    q, k = convolve(
        x + start * CHANNELS, folded, pixel, height, width, output, CHANNELS, 3 * PADDED, BLOCK_K, PRECISION, PADDED
    )
    inverse_q, inverse_k = tl.load(inverse_qs + lane), tl.load(inverse_ks + lane)
    q, k = (q * inverse_q[None, :]).to(DTYPE), (k * inverse_k[None, :]).to(DTYPE)
    d_cosine = load_square(d_cosines + (image * HEADS + head) * (BLOCK_H * BLOCK_H), BLOCK_H)
    along = d_cosine * load_square(cosines, BLOCK_H)
    along_q = tl.where(inverse_q < 1.0 / EPS, tl.sum(along, 1), 0.0)  # a clamped norm passes no gradient
    along_k = tl.where(inverse_k < 1.0 / EPS, tl.sum(along, 0), 0.0)
    peak = 1.0
    if DTYPE == tl.float16:  # `d_cosine` is a sum over the whole image, so it may not fit
        peak = tl.maximum(tl.max(tl.abs(d_cosine)), 1e-30)
    d_cosine = (d_cosine * (1.0 / peak)).to(DTYPE)
    d_q = dot(k, tl.trans(d_cosine), None, PRECISION) * peak - q.to(tl.float32) * along_q[None, :]
    store_tile(d_qkv, start + pixel, real, output, 3 * PADDED, d_q * inverse_q[None, :])
    d_k = dot(q, d_cosine, None, PRECISION) * peak - k.to(tl.float32) * along_k[None, :]
    store_tile(d_qkv, start + pixel, real, PADDED + output, 3 * PADDED, d_k * inverse_k[None, :])


def mdta_backward(grad: Tensor, x: Tensor, weights: MDTAWeights, summary: Tensor, needs: Sequence[bool]) -> Grads:
    """The gradients of `x` and of the four weights. `grad` and `x` are channels-last."""
    need_x, need_qkv, need_dwconv, need_temperature, need_project = needs
    batch, channels, height, width = x.shape
    sweep = sweep_settings(x, weights)
    heads, head, block_h = head_settings(weights).values()
    tiles, block_c = cdiv(height * width, sweep["BLOCK_P"]), block(channels, 4096 // block_h)
    folded, project = fold_qkv(x, weights), weights.project_weight.contiguous()

    blocks = cdiv(channels, block_c)
    count = splits(tiles, batch * heads * blocks)
    d_attention = new_sums(x, batch * heads, count * blocks, block_h, block_h)
    d_project = new_sums(x, batch * count, channels * channels) if need_project else None
    launch(
        mdta_apply_bwd_kernel, (batch * heads, count, blocks),
        grad, x, folded, summary, project, d_attention, d_project, height, width, BLOCK_C=block_c, **sweep,
    )  # fmt: skip

    d_cosines = new_sums(x, batch * heads, block_h, block_h)
    d_temperature = new_sums(x, batch * block_h, heads) if need_temperature else None
    if any(needs[:4]):
        launch(
            mdta_softmax_bwd_kernel, (batch * heads, block_h),
            d_attention, weights.temperature.contiguous(), summary, d_cosines, d_temperature, count * blocks,
            HEADS=heads, BLOCK_H=block_h,
        )  # fmt: skip

    dconv_grads: Grads = (None, None, None)
    if any(needs[:3]):
        d_qkv = new_map(x, batch, folded.shape[1], height, width)
        launch(
            mdta_qkv_bwd_kernel, (batch * tiles * heads,),
            grad, x, folded, summary, project, d_cosines, d_qkv, height, width, EPS=L2_NORM_EPS, **sweep,
        )  # fmt: skip
        dconv_grads = (
            input_backward(d_qkv, x, folded) if need_x else None,
            *weight_backward(d_qkv, x, *weights[:2], head, block_h, (need_qkv, need_dwconv)),
        )
    return *dconv_grads, weight_grad(d_temperature, weights.temperature), weight_grad(d_project, project)
