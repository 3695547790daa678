"""A whole DINO-prompted pixel block."""

from typing import Any

import torch
from torch import Tensor

from .. import portable
from ..core.layout import channels_last, new_map
from ..core.precision import autocast, autocast_matrices, residual_stream
from ..reference import functional
from ..reference.functional import PATCH, DPPBWeights
from . import scc
from .checks import check_like, check_map, check_tensor, check_whole_patches
from .field import modulation_field
from .modulate import gated_residual, rms_norm_modulate
from .registration import Grads, call, custom_op, finished, gradients, new_grads, present, save_all
from .routing import ON_KERNELS, Route, route
from .tiled import tiled

MAX_CHANNELS = 128  # a wider row of pixels does not fit in registers


def dppb(x: Tensor, m: Tensor, weights: DPPBWeights) -> Tensor:
    """A DPPB on `x`, `[B, C, 16h, 16w]`, from its modulation on the token grid, `m`, `[B, 6C, h, w]`."""
    check(x, m, weights)
    attention, continuous = weights.attention, weights.smooth_weight is not None
    flat = [*weights[:6], *((None,) * 8 if attention is None else attention)]
    if (way := route("dppb", x, m, *flat)) in ON_KERNELS:
        dim = 0 if attention is None else attention.compress_bias.shape[0]
        if continuous and x.shape[1] <= MAX_CHANNELS and dim <= scc.MAX_ATTN_DIM:
            keep = torch.is_grad_enabled() and any(t.requires_grad for t in present([x, m, *flat]))
            return call(forward, residual_stream(x), autocast(m), *autocast_matrices(x, flat), keep)[0]
        return step_by_step(x, m, weights)
    if way is Route.COMPILED_TILES:
        return tiled("dppb", [residual_stream(x), m], present(flat)) if continuous else step_by_step(x, m, weights)
    return (portable if way is Route.TILES else functional).dppb(x, m, weights)


def check(x: Tensor, m: Tensor, weights: DPPBWeights) -> None:
    check_map("x", x)
    check_whole_patches(x, PATCH)
    batch, channels, height, width = x.shape
    field = (3 if weights.attention is None else 6) * channels
    hidden = check_tensor("fc1_weight", weights.fc1_weight, 4).shape[0]
    smooth = {
        "smooth_weight": (weights.smooth_weight, (field, 1, 3, 3)),
        "smooth_bias": (weights.smooth_bias, (field,)),
    }
    check_like(
        x,
        m=(m, (batch, field, height // PATCH, width // PATCH)),
        fc1_weight=(weights.fc1_weight, (hidden, channels, 1, 1)),
        fc1_bias=(weights.fc1_bias, (hidden,)),
        fc2_weight=(weights.fc2_weight, (channels, hidden, 1, 1)),
        fc2_bias=(weights.fc2_bias, (channels,)),
        **{} if weights.smooth_weight is None and weights.smooth_bias is None else smooth,
    )
    if weights.attention is not None:
        scc.check_weights(x, weights.attention, PATCH)


def step_by_step(x: Tensor, m: Tensor, weights: DPPBWeights) -> Tensor:
    """From the smaller ops, each on its own route."""
    continuous = weights.smooth_weight is not None
    field = modulation_field(m, *weights.smooth) if continuous else functional.patchwise_field(channels_last(m))
    chunks = field.split(x.shape[1], dim=1)
    if weights.attention is not None:
        update = scc.scc_attention(rms_norm_modulate(x, chunks[0], chunks[1]), weights.attention)
        x = gated_residual(x, chunks[2], update)
        del update
    return gated_residual(x, chunks[-1], functional.ffn(rms_norm_modulate(x, chunks[-3], chunks[-2]), *weights.ffn))


@custom_op("dppb")
def forward(
    x: Tensor, m: Tensor, smooth: Tensor, smooth_bias: Tensor, fc1: Tensor, fc1_bias: Tensor, fc2: Tensor,
    fc2_bias: Tensor, compress: Tensor | None, compress_bias: Tensor | None, qkv: Tensor | None, dwconv: Tensor | None,
    temperature: Tensor | None, project: Tensor | None, expand: Tensor | None, expand_bias: Tensor | None,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The result and, if `keep`, what backward needs. The rest are empty."""
    from ..kernels.dppb import dppb_forward

    attention = compress, compress_bias, qkv, dwconv, temperature, project, expand, expand_bias
    weights = DPPBWeights.of(smooth, smooth_bias, fc1, fc1_bias, fc2, fc2_bias, *attention)
    return filled(dppb_forward(x, m, weights, keep))


def filled(results: tuple[Tensor, ...]) -> Any:
    return *results, *[results[0].new_empty(0) for _ in range(6 - len(results))]


@forward.register_fake
def fake(x: Tensor, m: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    from ..kernels.field import new_knots

    out, *attention = (new_map(x),) if rest[6] is None else (*scc.fake(x, *rest[6:14], PATCH), new_map(x))
    return filled((out, new_knots(m), *attention) if rest[14] else (out,))


@custom_op("dppb_backward")
def backward(
    grad: Tensor, x: Tensor, m: Tensor, weights: list[Tensor], saved: list[Tensor], needs: list[bool]
) -> list[Tensor]:
    from ..kernels.dppb_backward import dppb_backward

    return finished(dppb_backward(grad, x, m, DPPBWeights.of(*weights), saved, needs), weights)


def derivative(ctx: Any, grad: Tensor, *_: None) -> Grads:
    x, m, *rest = ctx.saved_tensors
    weights = present(rest[:14])
    saved = rest[14:] if ctx.option else list(forward(x, m, *rest[:14], True)[1:])  # it was traced without gradients
    found = gradients(backward, ctx.needs_input_grad[: 2 + len(weights)], grad, x, m, weights, saved)
    return *found, *(None,) * (15 - len(weights))


backward.register_fake(lambda grad, x, m, weights, saved, needs: new_grads([x, m], weights, needs))
forward.register_autograd(derivative, setup_context=save_all)
