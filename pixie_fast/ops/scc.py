"""SCC attention: fold, compress, MDTA, expand, unfold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import portable
from ..reference.functional import PATCH, MDTAWeights, SCCWeights
from .autograd import Grads, backward_of
from .checks import autocast, check_map, check_patch, check_scc
from .dispatch import use_triton

MAX_ATTN_DIM = 64


def scc_attention(x: Tensor, weights: SCCWeights, patch: int = PATCH) -> Tensor:
    """MDTA on one short token for each patch of `x`, whose height and width are multiples of `patch`."""
    weights = SCCWeights(*weights)
    check_map("x", x)
    check_patch(patch)
    check_scc(x, weights, patch)
    if use_triton("scc_attention", x, scc_gap(weights)):
        return _scc_attention(autocast(x), *weights, patch)[0]
    return portable.scc_attention(x, weights, patch)


def scc_gap(weights: SCCWeights) -> str | None:
    wide = weights.compress_bias.shape[0] > MAX_ATTN_DIM
    return f"the kernels take an attn_dim of at most {MAX_ATTN_DIM}" if wide else None


@torch.library.custom_op("pixie_fast::scc_attention", mutates_args=())
def _scc_attention(
    x: Tensor,
    compress_weight: Tensor,
    compress_bias: Tensor,
    qkv_weight: Tensor,
    dwconv_weight: Tensor,
    temperature: Tensor,
    project_weight: Tensor,
    expand_weight: Tensor,
    expand_bias: Tensor,
    patch: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from ..kernels.scc import scc_forward

    mdta = MDTAWeights(qkv_weight, dwconv_weight, temperature, project_weight)
    return scc_forward(x, SCCWeights(compress_weight, compress_bias, *mdta, expand_weight, expand_bias), patch)


@_scc_attention.register_fake
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from ..kernels.launch import new_map
    from ..kernels.mdta import new_summary

    weights, patch = SCCWeights(*arguments[:-1]), arguments[-1]
    tokens = (x.shape[0], weights.compress_bias.shape[0], x.shape[2] // patch, x.shape[3] // patch)
    return new_map(x), new_map(x, *tokens), new_map(x, *tokens), new_summary(x, weights.mdta)


@backward_of(_scc_attention, "scc_attention")
def _(grad: Tensor, saved: Sequence[Tensor], options: Sequence[Any], needs: Sequence[bool]) -> Grads:
    from ..kernels.scc import scc_backward

    return scc_backward(grad, saved[0], SCCWeights(*saved[1:9]), saved[9:], options[0], needs)
