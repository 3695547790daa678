"""The frozen encoder. On the kernels, timm's DINOv2 and DINOv3 run in nine launches a layer, with no host work."""

import functools
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..core.layout import as_map
from ..core.private import unhooked
from ..ops.routing import Route, route
from ..portable.encoder import fast_products
from ..reference.encoder import LAYERS
from . import plain

KNOWN = re.compile(r"vit_(small|base|large)_patch(14(_reg4)?_dinov2|16_dinov3)")


class Encoder(reference.Encoder):
    def tokens(self, pixels: Tensor) -> Tensor:
        way = route("PixIE", pixels)
        if way is Route.KERNELS and is_plain(self.vit):
            return on_kernels(self.vit, pixels)
        if way is not Route.TILES:
            return super().tokens(pixels)
        with fast_products(pixels):
            return super().tokens(pixels)


@functools.cache
def as_built(architecture: str) -> tuple[plain.Plan, list[dict[str, Any]]]:
    """Every layer of a fresh model from timm, and each one's settings."""
    import timm

    with torch.device("meta"):
        vit = timm.create_model(architecture, pretrained=False, dynamic_img_size=True, num_classes=0).eval()
    plan, settings = {}, []
    for name, module in vit.named_modules():
        tensors = tuple(name for name, _ in module.named_parameters(recurse=False))
        plan[tuple(name.split(".")) if name else ()] = plain.layer(type(module), tensors=tensors)[()]
        settings.append({name: x for name, x in vars(module).items() if isinstance(x, int | float | str | None)})
    return plan, settings


def is_plain(vit: Any) -> bool:
    """Whether it is a model that `on_kernels` knows, with nothing changed but the values of its weights."""
    architecture = vit.pretrained_cfg.get("architecture", "")
    if not KNOWN.fullmatch(architecture):
        return False
    plan, settings = as_built(architecture)
    if plain.sources(vit, plan) is None:
        return False
    layers = unhooked(vit, plan) or []
    return all(vars(layer).items() >= built.items() for (layer, _), built in zip(layers, settings, strict=True))


def embedded(vit: Any, patches: Tensor) -> Tensor:
    """`[B, rows, columns, D]` as a sequence, after the class and register tokens and with any learned positions."""
    from timm.layers import resample_abs_pos_embed

    x, positions = patches.flatten(1, 2), vit.pos_embed
    prefix = [token.expand(len(x), -1, -1) for token in (vit.cls_token, vit.reg_token) if token is not None]
    if positions is None:
        return torch.cat([*prefix, x], dim=1)
    count = 0 if vit.no_embed_class else vit.num_prefix_tokens
    positions = resample_abs_pos_embed(positions, patches.shape[1:3], vit.patch_embed.grid_size, count)
    return torch.cat([*prefix, x], dim=1) + positions if count else torch.cat([*prefix, x + positions], dim=1)


def on_kernels(vit: Any, pixels: Tensor) -> Tensor:
    """Each residual step runs inside the LayerNorm that follows it."""
    from ..kernels.layer_norm import layer_norm
    from ..kernels.rotary import rotate_

    def norm(layer: Any, dtype: torch.dtype, update: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        return layer_norm(x, layer.weight, layer.bias, layer.eps, torch.empty_like(x, dtype=dtype), update, scale)

    patches = vit.patch_embed(pixels)
    x, grid, dtype = embedded(vit, patches).contiguous(), patches.shape[1:3], patches.dtype
    rope, taken = getattr(vit, "rope", None), []
    step: tuple[Tensor, ...] = ()
    for index, block in enumerate(vit.blocks[: LAYERS[-1] + 1]):
        scales = (block.ls1.gamma, block.ls2.gamma) if rope is None else (block.gamma_1, block.gamma_2)
        qkv = block.attn.qkv(norm(block.norm1, dtype, *step)).unflatten(2, (3, block.attn.num_heads, -1))
        if rope is not None:
            rotate_(qkv, rope.periods, *grid)
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        step = block.mlp(norm(block.norm2, dtype, block.attn.proj(attended), scales[0])), scales[1]
        if index in LAYERS:
            taken.append(norm(vit.norm, x.dtype, *step)[:, vit.num_prefix_tokens :])
            step = ()
    return as_map(torch.cat(taken, dim=2).unflatten(1, grid))
