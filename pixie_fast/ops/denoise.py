"""A whole denoising block."""

from torch import Tensor

from .. import portable
from ..core.halves import Half
from ..core.precision import residual_stream
from . import gdfn, mdta
from .checks import check_map
from .routing import Route, route
from .tiled import tiled

TILED = Route.TILES, Route.COMPILED_TILES


def denoising_block(x: Tensor, attention: Half, ffn: Half) -> Tensor:
    """One op after the other, both with their residuals. The portable path runs them together."""
    check_map("x", x)
    way = route("denoising_block", x)
    if way in TILED:  # elsewhere each op looks at its own weights
        way = route("denoising_block", x, *(tensors := attention.tensors + ffn.tensors))
    if way not in TILED:
        return gdfn.layer_norm_gdfn(mdta.layer_norm_mdta(x, *attention), *ffn)
    mdta.check(x, attention)
    gdfn.check(x, ffn)
    if way is Route.COMPILED_TILES:
        return tiled("denoising_block", [residual_stream(x)], tensors)
    return portable.denoising_block(x, attention, ffn)
