"""SCC attention: fold, compress, MDTA, expand, unfold."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import portable
from ..precision import autocast
from ..reference.functional import PATCH, SCCWeights
from .checks import check_map, check_patch, check_scc
from .dispatch import use_triton, width_gap
from .registry import Grads, Op, Tensors, autocast_matrices

MAX_ATTN_DIM = 64


def scc_attention(x: Tensor, weights: SCCWeights, patch: int = PATCH) -> Tensor:
    """MDTA on one short token for each patch of `x`, whose height and width are multiples of `patch`."""
    check_map("x", x)
    check_patch(patch)
    check_scc(x, weights, patch)
    if use_triton("scc_attention", x, scc_gap(weights)):
        return SCCAttention.call([autocast(x), *autocast_matrices(weights)], [patch])[0]
    return portable.scc_attention(x, weights, patch)


def scc_gap(weights: SCCWeights) -> str | None:
    return width_gap(weights.compress_bias.shape[0], MAX_ATTN_DIM, "channels in a token")


class SCCAttention(Op, name="scc_attention"):
    @staticmethod
    def forward(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.scc import scc_forward

        return scc_forward(inputs[0], SCCWeights(*inputs[1:]), options[0])

    @staticmethod
    def fake(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        from ..kernels.scc import new_saved

        return [*Op.fake(inputs, options), *new_saved(inputs[0], SCCWeights(*inputs[1:]), options[0])]

    @staticmethod
    def backward(grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        from ..kernels.scc import scc_backward

        return scc_backward(grad, saved[0], SCCWeights(*saved[1:9]), saved[9:], options[0], needs)
