"""The fast modules, and the steps between them. Each is its reference module with another `forward`."""

from .blocks import DPPB, SCC, DenoisingBlock, LayerNormGDFN, LayerNormMDTA
from .embedding import MRPE
from .pixie import PixIE
from .twins import NothingToFuseWarning, fuse, fusion_report

__all__ = [
    "DPPB",
    "MRPE",
    "SCC",
    "DenoisingBlock",
    "LayerNormGDFN",
    "LayerNormMDTA",
    "NothingToFuseWarning",
    "PixIE",
    "fuse",
    "fusion_report",
]
