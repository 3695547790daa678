"""The fused ops. Each takes maps `[B, C, H, W]` of any strides, and is fastest on channels-last ones."""

from ..reference.functional import SCCWeights
from .field import modulation_field
from .modulate import gated_residual, rms_norm_modulate
from .scc import scc_attention

__all__ = ["SCCWeights", "gated_residual", "modulation_field", "rms_norm_modulate", "scc_attention"]
