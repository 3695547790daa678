"""The fast model, and `fuse`, which makes any reference module fast."""

import copy
import os
from collections.abc import Sequence
from typing import Any, Self, TypeVar, cast, overload

from torch import Tensor, nn

from . import checkpoint, folds, glue, reference
from .blocks import DPPB, MRPE, SCC, DenoisingBlock, LayerNormGDFN, LayerNormMDTA
from .core.layout import channels_last
from .ops.dispatch import wants_triton
from .portable.encoder import fast_products
from .reference.model import Up, pad, patch_grids

Module = TypeVar("Module", bound=nn.Module)


class PixIE(reference.PixIE):
    """`reference.PixIE` on the fused ops: the same arguments, parameters and results."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        fuse_children(self)

    def forward(self, image: Tensor, tokens: Tensor | None = None) -> Tensor:
        self.check(image, tokens)
        scales, padded = cast(list[reference.Scale], list(self.scales)), pad(image)
        prompts, shifts = self.projected_prompts(padded, tokens), folds.tap_shifts(self.stem.weight)

        # All scales advance together, so only one map of each is alive.
        maps = [self.stem(channels_last(padded))]
        del padded
        for scale in scales[1:]:
            maps.append(glue.down(maps[-1], scale, 0, None, shifts))
        large = wants_triton(image) and glue.is_large(maps[0])
        for k in range(len(scales[0].denoise)):
            for s, scale in enumerate(scales):
                block = scale.denoise[k]
                for step in block.halves() if large and isinstance(block, DenoisingBlock) else [block]:
                    maps[s] = step(maps[s])
                if s:
                    maps[s] = glue.down(maps[s - 1], scale, k + 1, maps[s], shifts)
        for s, scale in enumerate(scales):
            maps[s] = scale.embed(maps[s])
            for block in scale.blocks:
                maps[s] = block(maps[s], prompts[s])
        residual = glue.fuse_scales(maps, [cast(Up, scale.up) for scale in scales[1:]], self.fusion, shifts)
        return image + residual[:, :, : image.shape[2], : image.shape[3]]

    def encode(self, padded: Tensor) -> Tensor | None:
        with fast_products(padded):
            return None if self.encoder is None else self.encoder(padded)

    def projected_prompts(self, padded: Tensor, tokens: Tensor | None) -> Sequence[Tensor | None]:
        tokens = self.encode(padded) if tokens is None else tokens
        if tokens is None:
            return self.prompts(padded, None)
        projected = glue.project(tokens, self.prompt)
        return [glue.prompt(projected, grid) for grid in patch_grids(padded)]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes `config.json` and `model.safetensors`. The frozen encoder is named there, not stored."""
        checkpoint.save(folder, self.config, self.state_dict())

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str] | None = None, *, revision: str | None = None, **overrides: Any
    ) -> Self:
        """The bundled weights, a folder or a Hub id, in fp32 and eval mode. `overrides` replace stored arguments."""
        source = checkpoint.BUNDLED if source is None else source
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
