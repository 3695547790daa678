"""The portable path as one call that torch.compile does not look into. Backward runs it again, under autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import portable
from ..core.halves import Half
from ..core.layout import channels_last, new_field
from ..reference.functional import DPPBWeights, GDFNWeights, MDTAWeights
from ..reference.model import autocast_dtype
from .registration import custom_op, gradients, new_grads, present

# Each takes the maps, the weights in a row, and the pixels of the result to a side of one of the first map's.
STEPS: dict[str, Callable[..., Tensor]] = {
    "modulation_field": lambda m, w, patch: portable.modulation_field(m, w[0], w[1], patch),
    "layer_norm_mdta": lambda x, w, _: portable.layer_norm_mdta(x, Half.of(MDTAWeights, w)),
    "layer_norm_gdfn": lambda x, w, _: portable.layer_norm_gdfn(x, Half.of(GDFNWeights, w)),
    "layer_norm_mdta alone": lambda x, w, _: portable.layer_norm_mdta(x, Half.of(MDTAWeights, w, residual=False)),
    "layer_norm_gdfn alone": lambda x, w, _: portable.layer_norm_gdfn(x, Half.of(GDFNWeights, w, residual=False)),
    "denoising_block": lambda x, w, _: portable.denoising_block(
        x, Half.of(MDTAWeights, w[:9]), Half.of(GDFNWeights, w[9:])
    ),
    "dppb": lambda x, m, w, _: portable.dppb(x, m, DPPBWeights.of(*w)),
}


def tiled(step: str, maps: list[Tensor], weights: list[Any], scale: int = 1) -> Tensor:
    """Compiled code runs without autocast, so its state goes along. Autograd looks into no list that holds a None."""
    return forward(maps, present(weights), [x is not None for x in weights], step, scale, autocast_dtype(maps[0]))


@custom_op("tiled")
def forward(
    maps: list[Tensor], weights: list[Tensor], given: list[bool], step: str, scale: int, autocast: torch.dtype | None
) -> Tensor:
    found = iter(weights)
    with torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False):
        return channels_last(STEPS[step](*maps, [next(found) if x else None for x in given], scale)).to(maps[0].dtype)


@custom_op("tiled_backward")
def backward(
    grad: Tensor,
    inputs: list[Tensor],
    maps: int,
    given: list[bool],
    step: str,
    scale: int,
    autocast: torch.dtype | None,
    needs: list[bool],
) -> list[Tensor]:
    with torch.inference_mode(False):  # unlike `enable_grad`, this brings autograd back inside an op
        inputs = [x.detach().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)]
        out = forward.function(inputs[:maps], inputs[maps:], given, step, scale, autocast)
        found = torch.autograd.grad(out, [x for x in inputs if x.requires_grad], grad)
    return [new.copy_(x) for new, x in zip(new_grads(inputs[:maps], inputs[maps:], needs), found, strict=True)]


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    maps, weights, *ctx.options = inputs
    ctx.save_for_backward(*maps, *weights)


def derivative(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    maps, weights, *_ = ctx.needs_input_grad
    grads = list(gradients(backward, [*maps, *weights], grad, list(ctx.saved_tensors), len(maps), *ctx.options))
    return grads[: len(maps)], grads[len(maps) :], None, None, None, None


forward.register_fake(lambda maps, weights, given, step, scale, autocast: new_field(maps[0], scale))
backward.register_fake(lambda grad, inputs, maps, *rest: new_grads(inputs[:maps], inputs[maps:], rest[-1]))
forward.register_autograd(derivative, setup_context=save)
