"""`pixie_fast.enhance`."""

import functools
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..core import devices
from ..data.pixels import describes, inks_to_srgb
from ..model import PixIE, checkpoint
from .engine import Engine, check_values

Picture = TypeVar("Picture", Image.Image, np.ndarray, Tensor)
Source = str | os.PathLike[str] | None


def enhance(
    image: Picture, *, weights: Source | PixIE = None, device: str | torch.device | None = None, precision: str = "auto"
) -> Picture:
    """A brighter `image` of the same kind, shape and dtype. Alpha is left as it is.

    Args:
        image: A PIL image; an array `[H, W]`, `[H, W, C]` or `[B, H, W, C]`; or a tensor `[H, W]`, `[C, H, W]` or
            `[B, C, H, W]`. The channels are grey, grey and alpha, RGB or RGBA: uint8, uint16, or floats in [0, 1].
        weights: A checkpoint's folder or Hub id, which is loaded once, or a model. By default the bundled weights.
        device: Where to load them. By default the tensor's device if that is an accelerator, or else the best there is.
        precision: "auto", "fp32", "bf16" or "fp16".
    """
    if not isinstance(image, Image.Image | np.ndarray | Tensor):
        raise TypeError(f"image must be a PIL image, an array or a tensor, got {type(image).__name__}")
    if device is None and isinstance(image, Tensor) and not image.is_cpu:
        device = image.device

    def run(images: Tensor) -> Tensor:
        check_values(images)
        if isinstance(weights, torch.nn.Module):
            return Engine(weights, precision)(images)
        return Engine(cached(cast(Hashable, weights), devices.choose(device), version(weights)), precision)(images)

    if isinstance(image, Tensor):
        return run(as_batch(image, image.shape, "[H, W], [C, H, W] or [B, C, H, W]")).reshape(image.shape)
    if isinstance(image, np.ndarray):
        return on_array(image, run)
    image = plain(image)
    result = Image.fromarray(on_array(np.asarray(image), run))
    result.info = image.info
    return result


def as_batch(x: Tensor, given: tuple[int, ...], layouts: str) -> Tensor:
    batch = x[(None,) * (4 - x.ndim)]
    if x.ndim < 2 or batch.ndim > 4 or batch.shape[1] > 4 or 0 in batch.shape[1:]:
        raise ValueError(f"image must be {layouts}, with 1 to 4 channels and at least one pixel, got {list(given)}")
    return batch


def on_array(image: np.ndarray, run: Callable[[Tensor], Tensor]) -> np.ndarray:
    x = torch.from_numpy(np.array(image, image.dtype.newbyteorder("="), order="C"))
    batch = as_batch(x.movedim(-1, -3) if x.ndim > 2 else x, image.shape, "[H, W], [H, W, C] or [B, H, W, C]")
    return run(batch).movedim(1, -1).contiguous().reshape(image.shape).numpy()


def plain(image: Image.Image) -> Image.Image:
    """An upright copy, in a mode that is an array of grey or RGB, with or without alpha."""
    image = ImageOps.exif_transpose(image)
    info = {name: value for name, value in image.info.items() if name != "transparency"}
    grey = image.mode in ("1", "L", "LA", "La", "F") or image.mode.startswith("I")
    if image.mode == "CMYK":
        image = inks_to_srgb(image)
    elif image.mode == "I":  # as which Pillow opens some 16-bit files
        if (pixels := np.asarray(image)).size and not 0 <= pixels.min() <= pixels.max() <= 65535:
            raise ValueError("an image of mode I must hold 16-bit values")
        image = Image.fromarray(pixels.astype(np.uint16))
    elif image.mode != "F" and not image.mode.startswith("I"):
        image = image.convert(("L" if grey else "RGB") + "A" * image.has_transparency_data)
    if not describes(info.get("icc_profile"), grey):
        info.pop("icc_profile", None)
    image.info = info
    return image


def version(source: Source) -> tuple[Path, int] | None:
    """Tells a folder's weights from those that were there before, and from another folder's of the same name."""
    file = None if source is None else Path(source).expanduser() / checkpoint.WEIGHTS
    return (file.resolve(), file.stat().st_mtime_ns) if file is not None and file.is_file() else None


@functools.lru_cache(maxsize=4)
def cached(source: Source, device: torch.device, version: object) -> PixIE:
    return load(source, device)


def load(source: Source, device: torch.device, encoder: str | None = None) -> PixIE:
    overrides: dict[str, Any] = {"encoder": encoder} if encoder else {}
    with torch.inference_mode(False), torch.random.fork_rng([]):  # building a model draws random numbers
        model = PixIE.from_pretrained(source, **overrides).to(device)
    if model.config.uses_tokens and model.encoder is None:
        raise ValueError(f"{source} was saved with encoder=None, so it cannot enhance an image by itself")
    return model.requires_grad_(False)
