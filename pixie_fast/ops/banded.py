"""The forward kernels of MDTA and GDFN, run on bands of rows where the hidden map that they store would be huge."""

from torch import Tensor

from ..core.layout import channels_last
from ..kernels import gdfn, gdfn_planar, mdta, mdta_planar, planar
from ..kernels.dconv import Dconv, Frame
from ..portable.sweep import Plan
from ..portable.tiles import Cut, Tile, bands
from ..reference.functional import GDFNWeights, MDTAWeights

__all__ = ["Frame", "gdfn_forward", "mdta_forward"]

WHOLE_BYTES = 360 << 20  # every hidden map of the default model at 1080p in 16 bits is below this
BAND_BYTES = 128 << 20


def needed_bands(x: Tensor, dconv: Dconv) -> list[Tile]:
    pixel_bytes = dconv.outputs * dconv.pointwise.element_size()
    if x.numel() // x.shape[1] * pixel_bytes <= WHOLE_BYTES:
        return []
    return bands(x, BAND_BYTES // pixel_bytes)


def gdfn_forward(x: Tensor, frame: Frame, weights: GDFNWeights) -> Tensor:
    if planar.covers(x, weights.project_in_weight):
        return gdfn_planar.forward(channels_last(x), frame, weights)
    if not (tiles := needed_bands(x, gdfn.halves_dconv(x, weights))):
        return gdfn.gdfn_forward(x, frame, weights)
    return Plan(lambda tile, x: tile.trim(gdfn.gdfn_forward(x, frame, weights), 1), tiles, [Cut(1, 1)], Cut(1)).run(x)


def mdta_forward(x: Tensor, frame: Frame, weights: MDTAWeights) -> tuple[Tensor, Tensor]:
    if planar.covers(x, weights.qkv_weight):
        return mdta_planar.forward(channels_last(x), frame, weights)
    if not (tiles := needed_bands(x, mdta.qkv_dconv(x.shape, weights))):
        return mdta.mdta_forward(x, frame, weights)

    def sums(x: Tensor) -> Tensor:
        qkv = mdta.qkv_dconv(x.shape, weights)
        return mdta.gram(qkv, qkv.source(channels_last(x), frame)).sum(2, keepdim=True)

    def first(tile: Tile, x: Tensor) -> Tensor:
        """The kernel also sums the halo rows. At a seam, those of the two bands are what its two rows give alone."""
        return sums(x) if tile.rows.edges[0] else sums(x) - sums(x[:, :, :2])

    def second(tile: Tile, x: Tensor, summary: Tensor) -> Tensor:
        x, qkv = channels_last(x), mdta.qkv_dconv(x.shape, weights)
        return tile.trim(mdta.apply(qkv, qkv.source(x, frame), summary, weights, x, frame), 1)

    summary = mdta.summarise(Plan(first, tiles, [Cut(1, 1)], Cut()).run(x), weights)
    return Plan(second, tiles, [Cut(1, 1), Cut()], Cut(1)).run(x, summary), summary
