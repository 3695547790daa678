"""The fast modules, and the steps between them. Each is its reference module with another `forward`."""

from .blocks import DPPB, SCC, DenoisingBlock, LayerNormGDFN, LayerNormMDTA
from .embedding import MRPE
from .pixie import PixIE, fuse

__all__ = ["DPPB", "MRPE", "SCC", "DenoisingBlock", "LayerNormGDFN", "LayerNormMDTA", "PixIE", "fuse"]
