"""LayerNorm over rows, after an optional residual step. Forward only."""

import triton.language as tl
from torch import Tensor

from .common.launch import block, cdiv, dense, kernel, launch, settings
from .common.thirds import standardise
from .common.tiles import load_tile, load_vector, store_tile, widen


@kernel
def layer_norm_kernel(
    x: tl.tensor,  # [count, CHANNELS]
    update: tl.tensor,  # like x, or None
    scale: tl.tensor,  # [CHANNELS], with `update`
    weight: tl.tensor,
    bias: tl.tensor,  # or None, for a bias-free norm
    out: tl.tensor,
    eps: float,
    count: int,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_C)
    values = widen(load_tile(x, row, row < count, channel, CHANNELS))
    if update is not None:
        values += widen(load_tile(update, row, row < count, channel, CHANNELS)) * load_vector(scale, channel, CHANNELS)
        store_tile(values, x, row, row < count, channel, CHANNELS)
    normed = standardise((values,), eps, CHANNELS, bias is not None)[0][0] * load_vector(weight, channel, CHANNELS)
    if bias is not None:
        normed += load_vector(bias, channel, CHANNELS)
    store_tile(normed, out, row, row < count, channel, CHANNELS)


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Tensor,
    update: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """Adds `scale * update` to `x` in place, if given, and writes the norm of `x` to `out`. All have dense rows."""
    channels = weight.shape[0]
    count, config = x.numel() // channels, settings("pointwise", x, channels)
    launch(
        layer_norm_kernel, (cdiv(count, config["BLOCK_P"]),), x, update, scale, *dense(weight, bias),
        out, eps, count, CHANNELS=channels, BLOCK_C=block(channels), **config,
    )  # fmt: skip
    return out
