"""The fast blocks. Each runs its op while its layers are plain, and otherwise the reference's `forward`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops, reference
from ..core.halves import Half
from ..core.layout import as_map, as_pixels
from ..ops.checks import check_like, check_map
from ..ops.denoise import denoising_block
from ..ops.routing import Route, route
from ..reference.functional import PATCH
from . import plain
from .plain import conv, layer, named
from .prompts import project

NORM = layer(reference.LayerNorm, tensors=("weight", "bias"))
MDTA = (
    named(qkv=conv(1, growth=3), qkv_dwconv=conv(3, depthwise=True))
    | layer(reference.MDTA, tensors=("temperature",))
    | named(project_out=conv(1, growth=1))
)
GDFN = layer(reference.GDFN) | named(project_in=conv(1), dwconv=conv(3, depthwise=True), project_out=conv(1))
FIRST_HALF, SECOND_HALF = named(norm=NORM, attn=MDTA), named(norm=NORM, ffn=GDFN)
BOTH_HALVES = named(norm1=NORM, attn=MDTA, norm2=NORM, ffn=GDFN)
COMPACTION = named(compress=conv(1, bias=True), mdta=MDTA, expand=conv(1, bias=True))


class LayerNormMDTA(reference.LayerNormMDTA):
    def forward(self, x: Tensor) -> Tensor:
        if (found := plain.weights(self, FIRST_HALF, x)) is None:
            return super().forward(x)
        return ops.layer_norm_mdta(x, found[0], found[1], ops.MDTAWeights(*found[2:]))


class LayerNormGDFN(reference.LayerNormGDFN):
    def forward(self, x: Tensor) -> Tensor:
        if (found := plain.weights(self, SECOND_HALF, x)) is None:
            return super().forward(x)
        return ops.layer_norm_gdfn(x, found[0], found[1], ops.GDFNWeights(*found[2:]))


class DenoisingBlock(reference.DenoisingBlock):
    def forward(self, x: Tensor) -> Tensor:
        if (found := plain.weights(self, BOTH_HALVES, x)) is None:
            return super().forward(x)
        return denoising_block(x, *halves(found))


def halves(found: list[Tensor]) -> tuple[Half, Half]:
    return Half(found[0], found[1], ops.MDTAWeights(*found[2:6])), Half(found[6], found[7], ops.GDFNWeights(*found[8:]))


class SCC(reference.SCC):
    def forward(self, x: Tensor) -> Tensor:
        if (found := plain.weights(self, COMPACTION, x)) is None:
            return super().forward(x)
        return ops.scc_attention(x, ops.SCCWeights(*found))


PIXEL_BLOCKS = {  # by whether it has `smooth` and `attn`
    (continuous, attention): named(
        modulation=conv(1, bias=True),
        smooth=conv(3, bias=True, depthwise=True) if continuous else {},
        ffn=layer(reference.FFN) | named(fc1=conv(1, bias=True), fc2=conv(1, bias=True)),
        attn=layer(SCC, reference.SCC) | COMPACTION if attention else {},
    )
    for continuous in (False, True)
    for attention in (False, True)
}


class DPPB(reference.DPPB):
    def forward(self, x: Tensor, prompt: Tensor) -> Tensor:
        continuous, attention = self.smooth is not None, self.attn is not None
        if (found := plain.weights(self, PIXEL_BLOCKS[continuous, attention], x)) is None:
            return super().forward(x, prompt)
        weight, bias, *rest = found
        check_map("x", x)
        if not attention and weight.shape[0] == 6 * x.shape[1]:
            return super().forward(x, prompt)  # its attention was taken out
        shape = x.shape[0], weight.shape[1], x.shape[2] // PATCH, x.shape[3] // PATCH
        check_like(x, prompt=(prompt, shape), modulation=(weight, weight.shape))
        return ops.dppb(
            x, project(prompt, weight, bias), ops.DPPBWeights.of(*() if continuous else (None, None), *rest)
        )


WHOLE_DPPB = layer(DPPB) | PIXEL_BLOCKS[True, True]


def projected_together(blocks: Sequence[nn.Module], x: Tensor, prompt: Any) -> Tensor | None:
    """`x` after these DPPBs, with one product for all their modulations. None unless they are plain.

    It holds more memory, and saves backward three launches a block and the sum of the prompt's gradients.
    """
    if len(blocks) < 2 or route("DPPB", x, prompt) is not Route.KERNELS:
        return None
    if not all(plain.sources(block, WHOLE_DPPB) for block in blocks):
        return None
    found: list[Any] = [plain.weights(block, WHOLE_DPPB) for block in blocks]
    m = as_pixels(project(prompt, *[torch.cat([weights[k] for weights in found]) for k in (0, 1)]))
    parts = m.flatten(0, 2).unflatten(1, (len(found), -1)).transpose(0, 1).contiguous().unbind()
    for part, weights in zip(parts, found, strict=True):
        x = ops.dppb(x, as_map(part.unflatten(0, m.shape[:3])), ops.DPPBWeights.of(*weights[2:]))
    return x
