"""The ops in torch operators, for any device, tile by tile and with gradients from autograd.

Maps are channels-last. Like the kernels, the steps sum in fp32, and multiply in the dtype of their weights.
"""

from .denoise import denoising_block, layer_norm_gdfn, layer_norm_mdta
from .field import modulation_field
from .guided import guided_attention
from .layers import add_product, bias_gelu
from .pixel_block import dppb, rms_norm_modulate, scc_attention

__all__ = [
    "add_product",
    "bias_gelu",
    "denoising_block",
    "dppb",
    "guided_attention",
    "layer_norm_gdfn",
    "layer_norm_mdta",
    "modulation_field",
    "rms_norm_modulate",
    "scc_attention",
]
