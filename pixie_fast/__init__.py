"""PixIE, a low-light image enhancer, on fused Triton kernels."""

from . import ops, reference
from .blocks import DPPB, MRPE, SCC, DenoisingBlock, LayerNormGDFN, LayerNormMDTA
from .model import PixIE, fuse
from .ops.dispatch import PortablePathWarning, backend
from .reference import EncoderUnavailableError

__all__ = [
    "DPPB",
    "MRPE",
    "SCC",
    "DenoisingBlock",
    "EncoderUnavailableError",
    "LayerNormGDFN",
    "LayerNormMDTA",
    "PixIE",
    "PortablePathWarning",
    "backend",
    "fuse",
    "ops",
    "reference",
]
