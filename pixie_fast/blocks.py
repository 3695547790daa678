"""The fast blocks. Each is its reference module with another `forward`."""

import torch.nn.functional as F
from torch import Tensor

from . import folds, ops, reference
from .ops.checks import check_like, check_map
from .portable import channels_last, pointwise
from .reference.pixel_blocks import PROMPT_DIM


class LayerNormMDTA(reference.LayerNormMDTA):
    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm_mdta(x, self.norm.weight, self.norm.bias, self.attn.weights)


class LayerNormGDFN(reference.LayerNormGDFN):
    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm_gdfn(x, self.norm.weight, self.norm.bias, self.ffn.weights)


class DenoisingBlock(reference.DenoisingBlock):
    def forward(self, x: Tensor) -> Tensor:
        x = ops.layer_norm_mdta(x, self.norm1.weight, self.norm1.bias, self.attn.weights)
        return ops.layer_norm_gdfn(x, self.norm2.weight, self.norm2.bias, self.ffn.weights)


class MRPE(reference.MRPE):
    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(channels_last(x), *folds.embedding(self), padding=2)


class SCC(reference.SCC):
    def forward(self, x: Tensor) -> Tensor:
        return ops.scc_attention(x, self.weights)


class DPPB(reference.DPPB):
    def forward(self, x: Tensor, prompt: Tensor) -> Tensor:
        check_map("x", x)
        grid = [side // reference.functional.PATCH for side in x.shape[2:]]
        check_like(
            x,
            prompt=(prompt, (x.shape[0], PROMPT_DIM, *grid)),
            modulation=(self.modulation.weight, self.modulation.weight.shape),
        )
        return ops.dppb(x, pointwise(prompt, self.modulation.weight, self.modulation.bias), self.weights)
