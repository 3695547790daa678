"""PixIE, a low-light image enhancer, on fused Triton kernels."""

from . import ops, reference
from .blocks import DPPB, SCC, DenoisingBlock
from .model import PixIE, fuse
from .ops.dispatch import PortablePathWarning, backend
from .reference import EncoderUnavailableError

__all__ = [
    "DPPB",
    "SCC",
    "DenoisingBlock",
    "EncoderUnavailableError",
    "PixIE",
    "PortablePathWarning",
    "backend",
    "fuse",
    "ops",
    "reference",
]
