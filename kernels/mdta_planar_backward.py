"""MDTA's backward pass on the planar route: a sweep for v and the attention, then one for q and k."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..reference.functional import MDTAWeights
from .common.launch import Grads, block, cdiv, kernel, launch, new_sums, settings
from .common.partial_sums import add_partials
from .dconv import Norm
from .mdta import head_columns, qkv_dconv, summary_of
from .mdta_backward import softmax_backward, store_factor_grads
from .mdta_planar import mixing
from .planar_backward import COSINES, MOST_ROWS, VALUES, Sweeps


@kernel
def mdta_mix_bwd_kernel(
    d_mix: tl.tensor,  # [B, CHANNELS, CHANNELS]: from the result to v
    project: tl.tensor,
    summary: tl.tensor,
    d_project: tl.tensor,  # like d_mix, or None
    d_attention: tl.tensor,  # [B, HEADS, BLOCK_H, BLOCK_H]
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    image_head = tl.program_id(0).to(tl.int64)
    matrix = image_head // HEADS * (CHANNELS * CHANNELS)
    columns = head_columns(tl.arange(0, BLOCK_C), image_head % HEADS, CHANNELS, CHANNELS // HEADS, BLOCK_H)
    d_product = tl.load(d_mix + matrix + columns[0], mask=columns[1], other=0.0)
    if d_project is not None:
        d_project += matrix
    attention, d_attention = summary_of(summary, image_head, BLOCK_H)[0], d_attention + image_head * (BLOCK_H * BLOCK_H)
    store_factor_grads(d_product, project, attention, d_project, d_attention, columns, PRECISION)


def backward(
    grad: Tensor, x: Tensor, norm: Norm, weights: MDTAWeights, summary: Tensor, needs: Sequence[bool]
) -> Grads:
    """As `mdta_backward`, of channels-last maps."""
    channels, (batch, heads, _, block_h) = x.shape[1], summary.shape
    qkv, project = qkv_dconv(x.shape, weights), weights.project_weight.contiguous()
    sweeps = Sweeps("mdta_planar_bwd", x, norm, qkv, heads, needs)
    partials, d_mix = sweeps.new_partials(channels**2), new_sums(x, batch, channels**2)
    rows = block(qkv.outputs // 3, MOST_ROWS)
    sweeps.run(VALUES, rows, cdiv(qkv.outputs // 3, rows), grad, mixing(summary, project, transposed=True), partials)
    add_partials([partials.view(sweeps.count, batch, channels**2)], [d_mix], batch)

    d_attention = new_sums(x, batch * heads, 1, block_h, block_h)
    d_project = new_sums(x, batch, channels**2) if needs[6] else None
    launch(
        mdta_mix_bwd_kernel, (batch * heads,), d_mix, project, summary, d_project, d_attention, CHANNELS=channels,
        HEADS=heads, BLOCK_C=block(channels), BLOCK_H=block_h, PRECISION=qkv.precision, **settings("mdta_mix", project),
    )  # fmt: skip
    if not any(needs[:6]):
        return *(None,) * 6, d_project
    d_cosines, d_temperature = softmax_backward(d_attention, weights.temperature, summary, needs[5])
    if any(needs[:5]):
        sweeps.run(COSINES, 2 * block_h, heads, d_cosines, summary, None)
    return *sweeps.finish(grad), d_temperature, d_project
