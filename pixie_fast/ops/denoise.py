"""A whole denoising block."""

from torch import Tensor

from .. import portable
from ..core.precision import residual_stream
from ..reference.functional import GDFNWeights, MDTAWeights
from . import gdfn, mdta
from .checks import check_map
from .routing import Route, route
from .tiled import tiled

Attention = tuple[Tensor, Tensor, MDTAWeights]
FeedForward = tuple[Tensor, Tensor, GDFNWeights]


def denoising_block(x: Tensor, attention: Attention, ffn: FeedForward) -> Tensor:
    """One op after the other, each given by its arguments. The portable path runs them together."""
    check_map("x", x)
    tensors = [*attention[:2], *attention[2], *ffn[:2], *ffn[2]]
    if (way := route("denoising_block", x, *tensors)) not in (Route.TILES, Route.COMPILED_TILES):
        return gdfn.layer_norm_gdfn(mdta.layer_norm_mdta(x, *attention), *ffn)
    mdta.check(x, *attention)
    gdfn.check(x, *ffn)
    if way is Route.COMPILED_TILES:
        return tiled("denoising_block", [residual_stream(x)], tensors)
    return portable.denoising_block(x, attention, ffn)
