"""The fast blocks. Each is its reference module with another `forward`."""

from typing import cast

from torch import Tensor

from . import ops, portable, reference


class DenoisingBlock(reference.DenoisingBlock):
    def forward(self, x: Tensor) -> Tensor:
        x = x + portable.mdta(self.norm1(x), self.attn.weights)
        return x + self.ffn(self.norm2(x))


class SCC(reference.SCC):
    def forward(self, x: Tensor) -> Tensor:
        return ops.scc_attention(x, self.weights)


class DPPB(reference.DPPB):
    def forward(self, x: Tensor, prompt: Tensor) -> Tensor:
        if self.smooth is None:
            whole = self.field(prompt)
        else:
            whole = ops.modulation_field(self.modulation(prompt), self.smooth.weight, cast(Tensor, self.smooth.bias))
        field = whole.split(x.shape[1], dim=1)
        if self.attn is not None:
            scale, shift, gate = field[:3]
            x = ops.gated_residual(x, gate, ops.scc_attention(ops.rms_norm_modulate(x, scale, shift), self.attn.weights))
        scale, shift, gate = field[-3:]
        return ops.gated_residual(x, gate, self.ffn(ops.rms_norm_modulate(x, scale, shift)))
