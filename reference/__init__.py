"""PixIE (Lin, Huang, Bull and Anantrasirichai, arXiv 2605.23531) in plain eager PyTorch: the definition of correct."""

from . import functional
from .denoiser import GDFN, MDTA, DenoisingBlock, LayerNorm, LayerNormGDFN, LayerNormMDTA
from .encoder import Encoder, EncoderUnavailableError
from .model import Config, Fusion, PixIE, Scale
from .pixel_blocks import DPPB, FFN, MRPE, SCC

__all__ = [
    "DPPB",
    "FFN",
    "GDFN",
    "MDTA",
    "MRPE",
    "SCC",
    "Config",
    "DenoisingBlock",
    "Encoder",
    "EncoderUnavailableError",
    "Fusion",
    "LayerNorm",
    "LayerNormGDFN",
    "LayerNormMDTA",
    "PixIE",
    "Scale",
    "functional",
]
