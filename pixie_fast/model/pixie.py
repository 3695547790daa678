"""The fast model."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from .. import reference
from ..core.graphs import can_branch, in_branches
from ..ops.routing import Route, route
from ..reference.model import SCALES, cropped, pad
from . import checkpoint, fusion, plain, prompts, stream
from .blocks import DPPB, SCC, DenoisingBlock, LayerNormGDFN, LayerNormMDTA, projected_together
from .embedding import MRPE
from .encoder import Encoder

PYRAMID = plain.named(**{f"scales.{s}": plain.layer(reference.Scale) for s in range(SCALES)})


class PixIE(reference.PixIE):
    """`reference.PixIE` on the fused ops: the same arguments, parameters and results."""

    native_pixels: int | None = None  # of the scenes that its weights were trained on. `forward` ignores it

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        for part in self.modules():
            part.__class__ = FAST_PARTS.get(type(part), type(part))

    def forward(self, image: Tensor, tokens: Tensor | None = None) -> Tensor:
        if (scales := self.plain_scales()) is None:
            return super().forward(image, tokens)
        self.check(image, tokens)
        if route("PixIE", image) is Route.KERNELS and can_branch(image):
            maps = self.refined_in_branches(scales, pad(image), tokens)
        else:
            maps = self.refined(scales, [pad(image)], tokens)
        return image + cropped(fusion.residual(self, scales, maps, image.shape[2:]), image)

    def refined(self, scales: Sequence[Any], maps: list[Tensor], tokens: Tensor | None) -> list[Tensor]:
        """Each scale's map after its pixel blocks, from a list with the padded image."""
        prompts = self.encoded(maps[0], tokens)
        self.denoise_(scales, maps)
        for s, scale in enumerate(scales):
            refine_(scale, maps, prompts, s)
        return maps

    def refined_in_branches(self, scales: Sequence[Any], padded: Tensor, tokens: Tensor | None) -> list[Tensor]:
        """The denoiser needs no prompt, and after it no scale needs another."""
        maps = [padded]
        steps: list[Any] = [partial(self.denoise_, scales, maps), partial(self.encoded, padded, tokens)]
        prompts = in_branches(steps, [padded, tokens])[1]
        in_branches([partial(refine_, scale, maps, prompts, s) for s, scale in enumerate(scales)], [*maps, *prompts])
        return maps

    def encoded(self, padded: Tensor, tokens: Tensor | None) -> list[Tensor | None]:
        return self.prompts(padded, self.encoder(padded) if tokens is None and self.encoder is not None else tokens)

    def denoise_(self, scales: Sequence[Any], maps: list[Tensor]) -> None:
        maps[0] = stream.stem(self.stem, maps[0])
        stream.denoise_(maps, scales)

    def prompts(self, padded: Tensor, tokens: Tensor | None) -> list[Tensor | None]:
        found = None if tokens is None else prompts.from_tokens(self, padded, tokens)
        return found or super().prompts(padded, tokens)

    def plain_scales(self) -> Sequence[Any] | None:
        """The scales, if `forward` can do their work without calling them: all plain, and of one depth."""
        scales: list[Any] = list(self.scales)
        if len(scales) != SCALES or plain.sources(self, PYRAMID) is None:
            return None
        depth = len(scales[0].denoise)
        for s, scale in enumerate(scales):
            if "stream" in scale.__dict__ or (len(scale.denoise), len(scale.down) > 0) != (depth, s > 0):
                return None
        return scales

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes `config.json` and `model.safetensors`. The frozen encoder is named there, not stored."""
        checkpoint.save(folder, self.config, self.state_dict(), self.native_pixels)

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str] | None = None, *, revision: str | None = None, **overrides: Any
    ) -> Self:
        """The bundled weights, a folder or a Hub id, in fp32 and eval mode. `overrides` replace stored arguments."""
        source = checkpoint.BUNDLED if source is None else source
        arguments, state, native_pixels = checkpoint.load(source, revision)
        if overrides.get("encoder", arguments["encoder"]) != arguments["encoder"]:
            arguments["encoder_revision"] = None
        model = cls(**arguments | overrides)
        model.native_pixels = native_pixels
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:300]
            raise ValueError(f"The weights in {source} do not fit the model's arguments: {cause}") from error
        return model.eval()


def for_photos(source: str | os.PathLike[str] | None, device: torch.device, encoder: str | None = None) -> PixIE:
    """A frozen model that needs nothing but an image."""
    overrides: dict[str, Any] = {"encoder": encoder} if encoder else {}
    with torch.inference_mode(False), torch.random.fork_rng([]):  # building a model draws random numbers
        model = PixIE.from_pretrained(source, **overrides).to(device)
    if model.config.uses_tokens and model.encoder is None:
        raise ValueError(f"{source} was saved with encoder=None, so it cannot enhance an image by itself")
    return model.requires_grad_(False)


def refine_(scale: Any, maps: list[Tensor], prompts: list[Tensor | None], s: int) -> None:
    """Only the list holds the map, so each step frees its input."""
    maps[s] = scale.embed(maps[s])
    if maps[s].requires_grad and (x := projected_together(scale.blocks, maps[s], prompts[s])) is not None:
        maps[s] = x
        return
    for block in scale.blocks:
        maps[s] = block(maps[s], prompts[s])


FAST_PARTS: dict[Any, Any] = {
    fast.__base__: fast for fast in (DenoisingBlock, LayerNormMDTA, LayerNormGDFN, MRPE, DPPB, SCC, Encoder)
}
