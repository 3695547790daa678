"""What the benchmark times and the tests check: each op, each block and the model, on random weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pixie_fast import ops, reference
from pixie_fast.core.halves import Half
from pixie_fast.model.trial import randomise
from pixie_fast.reference import functional
from pixie_fast.reference.functional import PATCH
from pixie_fast.tuning.blocks import Case, denoising_block, dppb, maps

from .restormer import Block, Restormer


class Op(nn.Module):
    """An op and its weights, which `bundle` may turn into its arguments. The reference twin has the same name."""

    def __init__(self, name: str, weights: dict[str, Tensor], bundle: Any = None, **options: Any) -> None:
        super().__init__()
        self.name, self.bundle, self.options, self.fast = name, bundle, options, False
        self.names = list(weights)
        for key, weight in weights.items():
            self.register_parameter(key, nn.Parameter(weight.detach()))

    def forward(self, *maps: Tensor) -> Tensor:
        weights = [getattr(self, name) for name in self.names]
        if self.bundle is not None:
            weights = self.bundle(*weights)
        return getattr(ops if self.fast else functional, self.name)(*maps, *weights, **self.options)


class OpCase(Case):
    def fast(self) -> nn.Module:
        twin: Any = super().fast()
        twin.fast = True
        return twin


def modulation_field(batch: int, height: int, width: int, channels: int = 192, patch: int = PATCH) -> Case:
    weights = {"weight": torch.empty(channels, 1, 3, 3), "bias": torch.empty(channels)}
    op = Op("modulation_field", weights, patch=patch)
    return OpCase(randomise(op), maps((batch, channels, height // patch, width // patch), "m"))


def rms_norm_modulate(batch: int, height: int, width: int, channels: int = 32) -> Case:
    return OpCase(Op("rms_norm_modulate", {}), maps((batch, channels, height, width), "x", "scale", "shift"))


def gated_residual(batch: int, height: int, width: int, channels: int = 32) -> Case:
    return OpCase(Op("gated_residual", {}), maps((batch, channels, height, width), "x", "gate", "update"))


def bias_gelu(batch: int, height: int, width: int, channels: int = 64) -> Case:
    return OpCase(
        randomise(Op("bias_gelu", {"bias": torch.empty(channels)})), maps((batch, channels, height, width), "x")
    )


def scc_arguments(*tensors: Tensor) -> list[ops.SCCWeights]:
    return [ops.SCCWeights(*tensors)]


def scc_attention(
    batch: int, height: int, width: int, channels: int = 32, attn_dim: int = 16, patch: int = PATCH
) -> Case:
    folded = patch * patch * channels
    weights = ops.SCCWeights(
        torch.empty(attn_dim, folded, 1, 1),
        torch.empty(attn_dim),
        *reference.MDTA(attn_dim).weights,
        torch.empty(folded, attn_dim, 1, 1),
        torch.empty(folded),
    )
    op = Op("scc_attention", weights._asdict(), scc_arguments, patch=patch)
    return OpCase(randomise(op), maps((batch, channels, height, width), "x"))


def layer_norm_mdta(batch: int, height: int, width: int, channels: int = 32, heads: int = 1) -> Case:
    return Case(randomise(reference.LayerNormMDTA(channels, heads)), maps((batch, channels, height, width), "x"))


def layer_norm_gdfn(batch: int, height: int, width: int, channels: int = 32, expansion: float = 2.66) -> Case:
    return Case(randomise(reference.LayerNormGDFN(channels, expansion)), maps((batch, channels, height, width), "x"))


def half(
    batch: int,
    height: int,
    width: int,
    channels: int = 48,
    heads: int = 0,
    hidden: int = 127,
    norm: tuple[str, ...] = ("weight",),
    biases: bool = True,
    **options: bool,
) -> Case:
    """MDTA's op, or with no `heads` GDFN's, with their options. `norm` names the parameters that the norm has."""
    outputs, inputs = (3 * channels, channels) if heads else (hidden * (1 + options.get("gated", True)), hidden)
    shapes: dict[str, tuple[int, ...]] = {f"norm_{name}": (channels,) for name in norm}
    shapes |= {"first": (outputs, channels, 1, 1), "second": (outputs, 1, 3, 3)}
    shapes |= {"temperature": (heads, 1, 1)} if heads else {}
    shapes |= {"last": (channels, inputs, 1, 1)}
    shapes |= {"first_bias": (outputs,), "second_bias": (outputs,), "last_bias": (channels,)} if biases else {}
    name, kind = ("layer_norm_mdta", ops.MDTAWeights) if heads else ("layer_norm_gdfn", ops.GDFNWeights)

    def arguments(*tensors: Tensor) -> tuple[Any, ...]:
        row = [*tensors[: len(norm)], *[None] * (2 - len(norm)), *tensors[len(norm) :], *[None] * (3 - 3 * biases)]
        return Half.of(kind, row)[:4]

    op = Op(name, {name: torch.empty(shape) for name, shape in shapes.items()}, arguments, **options)
    return OpCase(randomise(op), maps((batch, channels, height, width), "x"))


def restormer(batch: int, height: int, image_width: int, **options: Any) -> Case:
    """The published size, with the bias-free norm that most of its configurations have."""
    module = Restormer(**options)
    with torch.no_grad():
        for block in [x for x in randomise(module).modules() if isinstance(x, Block)]:
            block.attention.output.weight.mul_(0.2)  # so that 44 residuals stay in the range of fp16
            block.network.output.weight.mul_(0.2)
    return Case(module, {"image": torch.rand(batch, 3, height, image_width)})


def model(batch: int, height: int, image_width: int, **options: Any) -> Case:
    """The model without its encoder."""
    module = reference.PixIE(encoder=None, **options)
    inputs = {"image": torch.rand(batch, 3, height, image_width)}
    if module.config.uses_tokens:
        inputs |= maps((batch, module.config.token_dim, -(-height // 64) * 4, -(-image_width // 64) * 4), "tokens")
    return Case(randomise(module), inputs)


def model_with_encoder(batch: int, height: int, width: int) -> Case:
    """DINOv3 on random weights, which take the same time and need no download."""
    module = reference.PixIE(encoder=None)
    module.encoder = reference.Encoder(pretrained=False)
    return Case(randomise(module), {"image": torch.rand(batch, 3, height, width)}, frozen=("image",))


OPS = (
    modulation_field,
    rms_norm_modulate,
    gated_residual,
    bias_gelu,
    scc_attention,
    layer_norm_mdta,
    layer_norm_gdfn,
    dppb,
)
CASES: dict[str, Callable[..., Case]] = {
    build.__name__: build for build in (*OPS, denoising_block, model, model_with_encoder, restormer)
}
