"""A DPPB's backward pass, in three sweeps. docs/kernels.md lists what each reads and writes."""

from collections.abc import Sequence

from torch import Tensor

from ..core.layout import channels_last, new_map
from ..reference.functional import PATCH, DPPBWeights
from .common.launch import Grads, settings
from .dppb_attention_backward import compress_backward, expand_backward
from .dppb_ffn_backward import ffn_backward
from .dppb_step_backward import Sweep
from .field import strip_settings
from .field_backward import new_term_grads, terms_backward
from .scc import Compaction


def dppb_backward(
    grad: Tensor, x: Tensor, m: Tensor, weights: DPPBWeights, saved: Sequence[Tensor], needs: Sequence[bool]
) -> Grads:
    """The gradients of `x`, of `m` and of each weight."""
    need_x, need_field, need_ffn, need_scc = needs[0], needs[1:4], needs[4:8], needs[8:]
    grad, x, channels, (knots, *saved) = channels_last(grad), channels_last(x), x.shape[1], saved
    strip = strip_settings(settings("dppb_bwd", x, channels)["TOKENS"], PATCH)
    d_terms = new_term_grads(m, strip, PATCH // 2) if any(need_field) else None

    def chunks(start: int, end: int | None) -> list[Tensor | None]:
        """Of the knots, and of their terms' gradient."""
        return [
            None if table is None else table[..., start * channels : end and end * channels]
            for table in (knots, d_terms)
        ]

    scc = None if weights.attention is None else Compaction(x.shape, weights.attention, PATCH)
    needs = (need_x or any(need_field), *need_scc)
    d_between = new_map(x) if (need_x if scc is None else any(needs)) else None
    field, d_field = chunks(-3, None)
    inputs = grad, x if scc is None else saved[3], field
    d_ffn = ffn_backward(Sweep("dppb_ffn_bwd", x, m, strip), inputs, (d_between, d_field), weights, need_ffn)

    d_x = d_between
    d_scc: Grads = (None,) * len(need_scc)
    if scc is not None and d_between is not None:
        d_mixed, d_expand = expand_backward(
            Sweep("dppb_expand_bwd", x, m, strip), scc, d_between, saved[1], chunks(2, 3), needs
        )
        d_tokens, d_mdta = scc.mix_backward(d_mixed, saved, needs)
        d_x, (field, d_field) = new_map(x) if need_x else None, chunks(0, 2)
        d_compress: Grads = None, None
        if d_tokens is not None:
            sweep = Sweep("dppb_compress_bwd", x, m, strip)
            d_compress = compress_backward(sweep, scc, d_tokens, (d_between, x, field), (d_x, d_field), need_scc[:2])
        d_scc = (*d_compress, *d_mdta, *d_expand)
    d_smooth = (None,) * 3 if d_terms is None else terms_backward(d_terms, m, weights.smooth[0], strip, need_field)
    return d_x, *d_smooth, *d_ffn, *d_scc
