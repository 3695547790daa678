"""The frozen DINO encoder whose patch tokens prompt the pixel blocks."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from . import hub
from .functional import PATCH
from .sizes import is_symbolic, opaque, whole_root

DINOV3 = "vit_small_patch16_dinov3.lvd1689m"
DINOV2 = "vit_small_patch14_dinov2.lvd142m"
LAYERS = (2, 5, 8, 11)
REVISIONS = {DINOV2: "4610ca143709d58a633b6397a74412c2c3842454"}  # where a checkpoint names none
LOCAL, SIZES = "local-dir:", {384: "small", 768: "base", 1024: "large"}


class EncoderUnavailableError(OSError):
    """The encoder's pretrained weights could not be downloaded or read."""


def dino_in(file: Path) -> str:
    """timm's name for the DINOv2 or DINOv3 that has these weights."""
    try:
        with safe_open(file, "pt") as stored:
            names, (width, _, patch, _) = stored.keys(), stored.get_slice("patch_embed.proj.weight").get_shape()
    except SafetensorError as error:
        raise OSError(f"{file} is damaged, or is not a vision transformer's: {error}") from error
    if width in SIZES and patch == 14:
        return f"vit_{SIZES[width]}_patch14{'_reg4' * ('reg_token' in names)}_dinov2.lvd142m"
    if width in SIZES and patch == 16 and "pos_embed" not in names:
        return f"vit_{SIZES[width]}_patch16_dinov3.lvd1689m"
    raise OSError(f"{file} is not a DINOv2's or a DINOv3's: put its config.json beside it")


def rotary_table(periods: Tensor, shape: tuple[int, int]) -> Tensor:
    """DINOv3's sines and cosines. timm's own makes a float of each side, which fixes it in an exported program."""
    places = [(2 * torch.arange(side, device=periods.device) + 1) / side - 1 for side in shape]
    angles = 2 * torch.pi * torch.stack(torch.meshgrid(places, indexing="ij"), 2)[..., None] / periods
    angles = angles.flatten(2).flatten(0, 1).tile(2)
    return torch.cat([angles.sin(), angles.cos()], 1)


class Encoder(nn.Module):
    """A timm vision transformer: `[B, 3, H, W]` in [0, 1] -> the tokens of four layers, `[B, dim, H/16, W/16]`.

    The transformer follows `.to()`, but is not a registered submodule: it stays out of `parameters()` and
    `state_dict()`, and neither `train()` nor `requires_grad_()` can thaw it. So no checkpoint can fill it, and it
    looks after its own values: it keeps them through `to_empty`, and loads them when it leaves the meta device.
    """

    vit: Any
    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str = DINOV3, max_tokens: int | None = 8192, pretrained: bool = True, revision: str | None = None
    ) -> None:
        super().__init__()
        self.name, self.max_tokens, self.pretrained = name, max_tokens, pretrained
        self.revision = revision or REVISIONS.get(name)
        self.build(pretrained and torch.get_default_device().type != "meta")
        self.dim: int = len(LAYERS) * self.vit.embed_dim

    def build(self, pretrained: bool) -> None:
        import timm  # takes seconds, and a model without an encoder never needs it

        try:
            name, file = self.locate(pretrained)
            overlay = None if file is None else {"file": str(file)}
            vit = timm.create_model(
                name, pretrained=pretrained, pretrained_cfg_overlay=overlay, dynamic_img_size=True, num_classes=0
            )
        except OSError as error:
            raise EncoderUnavailableError(
                f"The pretrained weights of the encoder {self.name!r} could not be downloaded or read. Ways out:\n"
                "  - check the network; for a gated model, accept its licence on the Hub and run `hf auth login`;\n"
                '  - pass encoder="local-dir:FOLDER", with its model.safetensors in FOLDER;\n'
                f"  - for a model that you train yourself, pass another encoder, such as encoder={DINOV2!r};\n"
                "  - pass encoder=None, and give the tokens yourself: model(image, tokens=tokens).\n"
                f"Cause: {error}"
            ) from error
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"encoder must name a vision transformer in timm, got {self.name!r}: {error}") from error
        object.__setattr__(self, "vit", vit.eval().requires_grad_(False))
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(vit.pretrained_cfg[statistic]).view(3, 1, 1), persistent=False)

    def locate(self, pretrained: bool) -> tuple[str, Path | None]:
        """The name for timm, and the file of weights unless timm is to find them."""
        import timm

        if self.name.startswith(LOCAL):
            folder = Path(self.name.removeprefix(LOCAL)).expanduser()
            if (folder / "config.json").exists():
                return f"{LOCAL}{folder}", None
            return dino_in(folder / hub.WEIGHTS), folder / hub.WEIGHTS
        known = timm.get_pretrained_cfg(self.name) if pretrained and ":" not in self.name else None
        if known is None or not known.hf_hub_id or known.hf_hub_filename:
            return self.name, None
        file = hub.weights_file(known.hf_hub_id, self.revision)
        self.revision = file.parent.name
        return self.name, file

    def leave_meta(self, device: torch.device) -> None:
        weight = next(self.vit.parameters())
        if weight.is_meta and device.type != "meta":
            with torch.device("cpu"), torch.inference_mode(False), torch.random.fork_rng([]):
                self.build(self.pretrained)
                self.to(device, weight.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_values(x: Tensor) -> Tensor:
            return x if (new := fn(x)) is x else new.copy_(x)

        if (weight := next(self.vit.parameters())).is_meta:
            self.leave_meta(fn(weight).device)
        self.vit._apply(keeping_values)
        return super()._apply(keeping_values, recurse)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """One token for each patch; past `max_tokens`, the largest grid of the same shape that fits."""
        rows, columns = height // PATCH, width // PATCH
        if (most := self.max_tokens) is None or (not is_symbolic(rows + columns) and rows * columns <= most):
            return rows, columns

        def fitted(side: int, other: int, limit: int) -> int:
            root = whole_root(most * side // other)  # of an integer, so every runtime rounds alike
            return opaque(torch.sym_min(torch.sym_min(side, limit), torch.sym_max(root, 1)))

        rows, columns = torch.sym_int(rows), torch.sym_int(columns)  # torch.jit.trace makes tensors of them
        fewer = fitted(rows, columns, most)
        return fewer, fitted(columns, rows, most // fewer)

    @torch.no_grad()
    def forward(self, image: Tensor) -> Tensor:
        self.leave_meta(image.device)  # `load_state_dict(assign=True)` leaves it there
        rows, columns = self.grid(*image.shape[2:])
        if image.shape[0] == 0:
            return image.new_zeros(0, self.dim, rows, columns)
        patch_height, patch_width = self.vit.patch_embed.patch_size
        size = (rows * patch_height, columns * patch_width)
        if is_symbolic(sum(size)) or size != image.shape[2:]:
            precise = image.to(torch.promote_types(image.dtype, torch.float32))  # a CPU cannot antialias in 16 bits
            image = F.interpolate(precise, size, mode="bilinear", align_corners=False, antialias=True).to(image.dtype)
        return self.tokens((image - self.mean) / self.std)

    def tokens(self, pixels: Tensor) -> Tensor:
        vit = self.vit
        if is_symbolic(sum(pixels.shape[2:])) and "dinov3" in vit.pretrained_cfg.get("architecture", ""):
            vit = copy.copy(vit)
            vars(vit)["rope"] = SimpleNamespace(get_embed=partial(rotary_table, self.vit.rope.periods))
        layers = vit.forward_intermediates(pixels, indices=list(LAYERS), norm=True, intermediates_only=True)
        return torch.cat(layers, dim=1)
