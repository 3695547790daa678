"""SCC attention: fold, compress, MDTA, expand, unfold."""

from typing import Any

from torch import Tensor

from .. import portable
from ..core.layout import new_map
from ..core.precision import autocast, autocast_matrices
from ..reference import functional
from ..reference.functional import PATCH, SCCWeights
from .checks import check_map, check_mdta, check_patch, check_tensor, check_whole_patches
from .registration import Grads, call, custom_op, finished, gradients, new_grads, save_all
from .routing import ON_KERNELS, Route, route, width_gap

MAX_ATTN_DIM = 64


def scc_attention(x: Tensor, weights: SCCWeights, patch: int = PATCH) -> Tensor:
    """MDTA on one short token for each patch of `x`, whose height and width are multiples of `patch`."""
    check_map("x", x)
    check_patch(patch)
    check_whole_patches(x, patch)
    check_weights(x, weights, patch)
    gap = width_gap(weights.compress_bias.shape[0], MAX_ATTN_DIM, "channels in a token")
    if (way := route("scc_attention", x, *weights, gap=gap)) in ON_KERNELS:
        return call(forward, autocast(x), *autocast_matrices(x, weights), patch)[0]
    return (portable if way is Route.TILES else functional).scc_attention(x, weights, patch)


def check_weights(x: Tensor, weights: SCCWeights, patch: int) -> None:
    dim, folded = check_tensor("compress_weight", weights.compress_weight, 4).shape[0], patch * patch * x.shape[1]
    check_mdta(
        x,
        weights.mdta,
        dim,
        compress_weight=(weights.compress_weight, (dim, folded, 1, 1)),
        compress_bias=(weights.compress_bias, (dim,)),
        expand_weight=(weights.expand_weight, (folded, dim, 1, 1)),
        expand_bias=(weights.expand_bias, (folded,)),
    )


@custom_op("scc_attention")
def forward(
    x: Tensor, compress: Tensor, compress_bias: Tensor, qkv: Tensor, dwconv: Tensor, temperature: Tensor,
    project: Tensor, expand: Tensor, expand_bias: Tensor, patch: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The result, the tokens before and after MDTA, and the summary of its attention."""
    from ..kernels.scc import scc_forward

    weights = SCCWeights(compress, compress_bias, qkv, dwconv, temperature, project, expand, expand_bias)
    return scc_forward(x, weights, patch)  # type: ignore[return-value]


@forward.register_fake
def fake(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    from ..kernels.scc import new_saved

    return new_map(x), *new_saved(x, SCCWeights(*rest[:-1]), rest[-1])


@custom_op("scc_attention_backward")
def backward(
    grad: Tensor, x: Tensor, weights: list[Tensor], saved: list[Tensor], patch: int, needs: list[bool]
) -> list[Tensor]:
    from ..kernels.scc import scc_backward

    return finished(scc_backward(grad, x, SCCWeights(*weights), saved, patch, needs), weights)


def derivative(ctx: Any, grad: Tensor, *_: None) -> Grads:
    x, *rest = ctx.saved_tensors
    return *gradients(backward, ctx.needs_input_grad[:-1], grad, x, rest[:8], rest[8:], ctx.option), None


backward.register_fake(lambda grad, x, weights, saved, patch, needs: new_grads([x], weights, needs))
forward.register_autograd(derivative, setup_context=save_all)
