"""The fast blocks. Each is its reference module with another `forward`."""

from collections.abc import Callable

from torch import Tensor

from . import glue, ops, reference
from .ops.checks import check_like, check_map
from .ops.denoise import denoising_block
from .reference.pixel_blocks import PROMPT_DIM


class LayerNormMDTA(reference.LayerNormMDTA):
    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm_mdta(x, self.norm.weight, self.norm.bias, self.attn.weights)


class LayerNormGDFN(reference.LayerNormGDFN):
    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm_gdfn(x, self.norm.weight, self.norm.bias, self.ffn.weights)


class DenoisingBlock(reference.DenoisingBlock):
    def forward(self, x: Tensor) -> Tensor:
        return denoising_block(x, *self.arguments())

    def halves(self) -> list[Callable[[Tensor], Tensor]]:
        """`forward` in two calls, between which the caller can free the input. With hooks to run, it is one call."""
        if self._forward_hooks or self._forward_pre_hooks:
            return [self]
        attention, ffn = self.arguments()
        return [lambda x: ops.layer_norm_mdta(x, *attention), lambda x: ops.layer_norm_gdfn(x, *ffn)]

    def arguments(self) -> tuple[tuple[Tensor, Tensor, ops.MDTAWeights], tuple[Tensor, Tensor, ops.GDFNWeights]]:
        attention = self.norm1.weight, self.norm1.bias, self.attn.weights
        return attention, (self.norm2.weight, self.norm2.bias, self.ffn.weights)


class MRPE(reference.MRPE):
    def forward(self, x: Tensor) -> Tensor:
        return glue.embed(x, self)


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
        return ops.dppb(x, glue.project(prompt, self.modulation), self.weights)
