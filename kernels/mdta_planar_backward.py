"""MDTA's backward pass on the planar route: a sweep for v and the attention, then one for q and k."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from ..reference.functional import MDTAWeights
from .common.launch import Grads, block, cdiv, kernel, launch, new_sums, settings
from .common.partial_sums import add_partials
from .dconv import Frame
from .mdta import EPS, head_columns, qkv_dconv, summary_of
from .mdta_backward import softmax_backward, store_factor_grads
from .mdta_planar import NARROW, mixing, stored_q_and_k
from .planar_backward import COSINES, MOST_ROWS, VALUES, WIDE_COSINES, Sweeps


@kernel
def mdta_mix_bwd_kernel(
    d_mix: tl.tensor,  # [B, CHANNELS, CHANNELS]: from the result to v
    project: tl.tensor,
    summary: tl.tensor,
    d_project: tl.tensor,  # like d_mix, or None
    d_attention: tl.tensor,  # [B, HEADS, channel blocks, BLOCK_H, BLOCK_H]
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    HEAD: tl.constexpr = CHANNELS // HEADS
    image_head = tl.program_id(0).to(tl.int64)
    matrix = image_head // HEADS * (CHANNELS * CHANNELS)
    channel, head = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C), image_head % HEADS
    columns = head_columns(channel, head, tl.arange(0, BLOCK_H), CHANNELS, HEAD)
    d_product = tl.load(d_mix + matrix + columns[0], mask=columns[1], other=0.0)
    if d_project is not None:
        d_project += matrix
    attention = summary_of(summary, image_head, BLOCK_H)[0]
    d_attention += (image_head * tl.num_programs(1) + tl.program_id(1)) * (BLOCK_H * BLOCK_H)
    store_factor_grads(d_product, project, attention, d_project, d_attention, channel, head, CHANNELS, HEAD, PRECISION)


@kernel
def mdta_cosines_bwd_kernel(
    d_cosines: tl.tensor,  # [B, HEADS, BLOCK_H, BLOCK_H]
    summary: tl.tensor,
    matrix: tl.tensor,  # [B, 2 CHANNELS, 2 CHANNELS]: from q and k to their gradient
    factors: tl.tensor,  # [B, 2 CHANNELS]: of its rows, which fp16 has no range for; or None
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """A program makes one row."""
    HEAD: tl.constexpr = CHANNELS // HEADS
    image, own, other = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    image_head = image * HEADS + own % CHANNELS // HEAD
    _, cosines, inverse_norms, _ = summary_of(summary, image_head, BLOCK_H)
    in_head = (other % CHANNELS // HEAD == own % CHANNELS // HEAD) & (other < 2 * CHANNELS)
    crossed = in_head & (other // CHANNELS != own // CHANNELS)
    entry = tl.minimum(own, other) % HEAD * BLOCK_H + tl.maximum(own, other) % HEAD
    d_cosine = tl.load(d_cosines + image_head * (BLOCK_H * BLOCK_H) + entry, mask=crossed, other=0.0)
    inverse = tl.load(inverse_norms + other // CHANNELS * BLOCK_H + other % HEAD, mask=in_head, other=0.0)
    own_inverse = tl.load(inverse_norms + own // CHANNELS * BLOCK_H + own % HEAD)
    along = tl.sum(d_cosine * tl.load(cosines + entry, mask=crossed, other=0.0), 0)
    along = tl.where(own_inverse < 1.0 / EPS, along, 0.0)  # a clamped norm passes no gradient
    row, index = tl.where(other == own, -along, d_cosine) * inverse, image * (2 * CHANNELS) + own
    if factors is None:
        row *= own_inverse
    else:
        row = tl.where(inverse < 1.0 / EPS, row, 0.0)  # in fp16, such a channel is all zeros
        peak = tl.maximum(tl.max(tl.abs(row), 0), 1e-30)
        row /= peak
        tl.store(factors + index, own_inverse * peak)
    tl.store(matrix + index * (2 * CHANNELS) + other, row, mask=other < 2 * CHANNELS)


def cosines_matrix(d_cosines: Tensor, summary: Tensor, normed: Tensor) -> tuple[Tensor, None, Tensor | None]:
    """The operands of the sweep for q and k, after the first."""
    (batch, heads, _, block_h), side = summary.shape, 2 * normed.shape[1]
    matrix = normed.new_empty(batch, side, side)
    factors = new_sums(normed, batch, side) if normed.dtype == torch.float16 else None
    launch(
        mdta_cosines_bwd_kernel, (batch, side), d_cosines, summary, matrix, factors, CHANNELS=side // 2, HEADS=heads,
        BLOCK=block(side), BLOCK_H=block_h, **settings("mdta_softmax", summary),
    )  # fmt: skip
    return matrix, None, factors


def backward(
    grad: Tensor, x: Tensor, frame: Frame, weights: MDTAWeights, summary: Tensor, needs: Sequence[bool]
) -> Grads:
    """As `mdta_backward`, of channels-last maps."""
    channels, (batch, heads, _, block_h) = x.shape[1], summary.shape
    qkv, project = qkv_dconv(x.shape, weights), weights.project_weight.contiguous()
    blocks = heads if block_h <= NARROW else cdiv(2 * qkv.outputs // 3, MOST_ROWS)  # of q and k
    sweeps = Sweeps("mdta_planar_bwd", x, frame, qkv, blocks, needs)
    partials, d_mix = sweeps.new_partials(channels**2), new_sums(x, batch, channels**2)
    rows = block(qkv.outputs // 3, MOST_ROWS)
    sweeps.run(VALUES, rows, cdiv(qkv.outputs // 3, rows), grad, mixing(summary, project, transposed=True), partials)
    add_partials([partials.view(sweeps.count, batch, channels**2)], [d_mix], batch)

    config = settings("mdta_mix", project, block_h)
    config["BLOCK_C"] = block(channels, config["BLOCK_C"])
    d_attention = new_sums(x, batch * heads, cdiv(channels, config["BLOCK_C"]), block_h, block_h)
    d_project = new_sums(x, batch, channels**2) if needs[6] else None
    launch(
        mdta_mix_bwd_kernel, d_attention.shape[:2], d_mix, project, summary, d_project, d_attention,
        CHANNELS=channels, HEADS=heads, BLOCK_H=block_h, PRECISION=qkv.precision, **config,
    )  # fmt: skip
    if not any(needs[:6]):
        return *(None,) * 6, d_project
    d_cosines, d_temperature = softmax_backward(d_attention, weights.temperature, summary, needs[5])
    if any(needs[:5]):
        operands = cosines_matrix(d_cosines, summary, sweeps.normed)
        if block_h <= NARROW:
            sweeps.run(COSINES, 2 * block_h, blocks, None, *operands)
        else:
            both = stored_q_and_k(sweeps.normed, qkv.pointwise, qkv.depthwise)
            sweeps.run(WIDE_COSINES, MOST_ROWS, blocks, both, *operands)
    return *sweeps.finish(grad), d_temperature, d_project
