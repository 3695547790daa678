"""The fused ops. Each takes maps `[B, C, H, W]` of any strides, and is fastest on channels-last ones."""

from ..reference.functional import Biases, DPPBWeights, GDFNWeights, MDTAWeights, SCCWeights
from .activation import bias_gelu
from .field import modulation_field
from .gdfn import layer_norm_gdfn
from .mdta import layer_norm_mdta
from .modulate import gated_residual, rms_norm_modulate
from .pixel_block import dppb
from .scc import scc_attention

__all__ = [
    "Biases",
    "DPPBWeights",
    "GDFNWeights",
    "MDTAWeights",
    "SCCWeights",
    "bias_gelu",
    "dppb",
    "gated_residual",
    "layer_norm_gdfn",
    "layer_norm_mdta",
    "modulation_field",
    "rms_norm_modulate",
    "scc_attention",
]
