"""The fast model, and `fuse`, which makes any reference module fast."""

import copy
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar, cast, overload

import torch.nn.functional as F
from torch import Tensor, nn

from . import checkpoint, folds, ops, reference
from .blocks import DPPB, MRPE, SCC, DenoisingBlock, LayerNormGDFN, LayerNormMDTA
from .portable import channels_last
from .reference.layers import weight_and_bias
from .reference.model import pad, patch_grids

Module = TypeVar("Module", bound=nn.Module)


class PixIE(reference.PixIE):
    """`reference.PixIE` on the fused ops: the same arguments, parameters and results."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        fuse_children(self)

    def forward(self, image: Tensor, tokens: Tensor | None = None) -> Tensor:
        self.check(image, tokens)
        padded = pad(image)
        if tokens is None and self.encoder is not None:
            tokens = self.encoder(padded)
        prompts: Sequence[Tensor | None]
        if tokens is None:
            prompts = self.prompts(padded, None)
        else:
            prompts = folds.prompts(self.prompt, tokens, patch_grids(padded))
        stream, features, shifts = [self.stem(channels_last(padded))], [], folds.tap_shifts(self.stem.weight)
        for scale, prompt in zip(cast(Iterable[reference.Scale], self.scales), prompts, strict=True):
            stream = folds.stream(scale, stream, shifts)
            x = scale.embed(stream[-1])
            for block in scale.blocks:
                x = block(x, prompt)
            features.append(folds.up(scale.up, x))
        del stream, x
        weight, bias = weight_and_bias(self.fusion.conv1)
        residual = self.fusion.conv2(ops.bias_gelu(F.conv2d(folds.shuffle_together(features), weight, padding=1), bias))
        return image + residual[:, :, : image.shape[2], : image.shape[3]]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes `config.json` and `model.safetensors`. The frozen encoder is named there, not stored."""
        checkpoint.save(folder, self.config, self.state_dict())

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str] | None = None, *, revision: str | None = None, **overrides: Any
    ) -> Self:
        """Loads a folder or a Hub id, in fp32 and eval mode. `overrides` replace stored arguments."""
        if source is None:
            raise FileNotFoundError("This release bundles no weights: pass a folder or a Hub id to from_pretrained")
        arguments, state = checkpoint.load(source, revision)
        model = cls(**arguments | overrides)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:300]
            raise ValueError(f"The weights in {source} do not fit the model's arguments: {cause}") from error
        return model.eval()


FAST = {fast.__base__: fast for fast in (PixIE, DenoisingBlock, LayerNormMDTA, LayerNormGDFN, MRPE, DPPB, SCC)}


@overload
def fuse(module: reference.PixIE) -> PixIE: ...  # type: ignore[overload-overlap]
@overload
def fuse(module: Module) -> Module: ...
def fuse(module: nn.Module) -> nn.Module:
    """A fast twin of `module` that shares its parameters, so an existing optimizer keeps working.

    `module` is a reference model or block, or any module that holds some. It is left as it was.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    twin = copy.copy(module)
    vars(twin).update({name: copy.copy(value) for name, value in vars(twin).items() if isinstance(value, dict | set)})
    twin.__class__ = FAST.get(type(module), type(module))
    fuse_children(twin)
    return twin


def fuse_children(module: nn.Module) -> None:
    for name, child in module._modules.items():
        if child is not None and any(type(part) in FAST for part in child.modules()):
            module._modules[name] = fuse(child)
