"""`pixie_fast.enhance`."""

import functools
import io
import os
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, cast, overload

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..core import devices
from ..data import formats, images, video
from ..data.metadata import Metadata, exif
from ..data.photo import Photo
from ..data.pixels import describes, plain, to_pillow
from ..model import PixIE, checkpoint
from ..model.pixie import for_photos
from .engine import Engine, check_values
from .options import check_strength
from .steady import steadied

Picture = TypeVar("Picture", Image.Image, np.ndarray, Tensor)
Source = str | os.PathLike[str] | None

DROPPED = ("transparency", "XML:com.adobe.xmp", "Raw profile type exif")  # these become alpha, "xmp" and "exif"


class Settings(TypedDict, total=False):
    weights: Source | PixIE
    device: str | torch.device | None
    precision: str
    strength: float
    encoder: str | None


@overload
def enhance(image: str | os.PathLike[str], **settings: Unpack[Settings]) -> Image.Image: ...
@overload
def enhance(image: Picture, **settings: Unpack[Settings]) -> Picture: ...
def enhance(  # type: ignore[misc]
    image: Any,
    *,
    weights: Source | PixIE = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    strength: float = 1.0,
    encoder: str | None = None,
) -> Any:
    """A brighter `image` of the same kind, shape and dtype, or for a path a PIL image. Alpha is left as it is.

    Args:
        image: A picture's path; a PIL image; an array `[H, W]`, `[H, W, C]` or `[B, H, W, C]`; or a tensor `[H, W]`,
            `[C, H, W]` or `[B, C, H, W]`. The channels are grey, grey and alpha, RGB or RGBA: uint8, uint16, or floats
            in [0, 1].
        weights: A checkpoint's folder or Hub id, which is loaded once, or a model. By default the bundled weights.
        device: Where to load them. By default the tensor's device if that is an accelerator, or else the best there is.
        precision: "auto", "fp32", "bf16" or "fp16".
        strength: From 0, which gives the input, to 1.
        encoder: Replaces the one that the checkpoint names, such as with "local-dir:FOLDER", a copy of it.
    """
    if not isinstance(image, str | os.PathLike | Image.Image | np.ndarray | Tensor):
        raise TypeError(f"image must be a path, a PIL image, an array or a tensor, got {type(image).__name__}")
    if encoder is not None and isinstance(weights, torch.nn.Module):
        raise ValueError("encoder applies to a checkpoint, but weights is a model, which has its own")
    check_strength(strength)
    if device is None and isinstance(image, Tensor) and not image.is_cpu:
        device = image.device

    def engine() -> Engine:
        if isinstance(weights, torch.nn.Module):
            return Engine(weights, precision, strength)
        model = cached(cast(Hashable, weights), devices.choose(device), (version(weights), encoder))
        return Engine(model, precision, strength)

    def run(batch: Tensor) -> Tensor:
        check_values(batch)
        return engine()(batch)

    if isinstance(image, Tensor):
        return run(as_batch(image, image.shape, "[H, W], [C, H, W] or [B, C, H, W]")).reshape(image.shape)
    if isinstance(image, np.ndarray):
        return on_array(image, run)
    if isinstance(image, Image.Image):
        if getattr(image, "is_animated", False) and image.format != "MPO" and not image.tell():
            warnings.warn("enhance takes a PIL image's current frame: pass its path to keep all frames", stacklevel=2)
        upright = plain(ImageOps.exif_transpose(image))
        result = Image.fromarray(on_array(np.asarray(upright), run))
        result.info = info_for(result, image)
        return result
    photo = read(Path(image))
    frames = steadied(engine(), photo.frames) if len(photo.frames) > 1 else on_array(photo.frames, run)
    return as_image(replace(photo, frames=frames))


def read(path: Path) -> Photo:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if video.container_of(path):
        raise ValueError(f"{path} is a video: use the command `pixie-fast enhance`")
    return images.load(path, whole=True)


def as_image(photo: Photo) -> Image.Image:
    """Pillow has 16 bits and floats only for grey, and has frames only in an image that it opened."""
    pixels, said = photo.pixels, photo.metadata.for_format("")
    said = said.sized(pixels.shape[1], pixels.shape[0])
    if len(photo.frames) > 1:
        return Image.open(io.BytesIO(formats.module("png").encode(replace(photo, metadata=said))))
    image = Image.fromarray(pixels[..., 0]) if pixels.shape[2] == 1 else to_pillow(pixels)
    info = {"exif": said.exif and exif.PREFIX + said.exif, "xmp": said.xmp, "icc_profile": said.icc}
    image.info = {name: x for name, x in (info | {"dpi": said.dpi, "comment": said.comment}).items() if x}
    return image


def info_for(result: Image.Image, source: Image.Image) -> dict[Any, Any]:
    """What is still true of the source's. Pillow's own edit of EXIF would move the maker note."""
    info = {name: value for name, value in source.info.items() if name not in DROPPED}
    packet = source.info.get("xmp") or source.info.get("XML:com.adobe.xmp") or b""
    tags = info.get("exif") or (source.getexif().tobytes() if "Raw profile type exif" in source.info else b"")
    said = Metadata(exif.bare(tags), packet.encode() if isinstance(packet, str) else packet)
    said = said.turned(said.orientation(), *source.size).sized(*result.size)
    tags = said.exif and exif.PREFIX + exif.without(said.exif, exif.ORIENTATION)
    profile = info.get("icc_profile") if describes(info.get("icc_profile"), len(result.getbands()) < 3) else None
    edited = {"exif": tags, "xmp": said.xmp, "icc_profile": profile}
    return {name: value for name, value in (info | edited).items() if value or name not in edited}


def as_batch(x: Tensor, given: tuple[int, ...], layouts: str) -> Tensor:
    batch = x[(None,) * (4 - x.ndim)]
    if x.ndim < 2 or batch.ndim > 4 or batch.shape[1] > 4 or 0 in batch.shape[1:]:
        raise ValueError(f"image must be {layouts}, with 1 to 4 channels and at least one pixel, got {list(given)}")
    return batch


def on_array(image: np.ndarray, run: Callable[[Tensor], Tensor]) -> np.ndarray:
    x = torch.from_numpy(np.array(image, image.dtype.newbyteorder("="), order="C"))
    batch = as_batch(x.movedim(-1, -3) if x.ndim > 2 else x, image.shape, "[H, W], [H, W, C] or [B, H, W, C]")
    return run(batch).movedim(1, -1).contiguous().reshape(image.shape).numpy()


def version(source: Source) -> tuple[Path, int] | None:
    """Tells a folder's weights from those that were there before, and from another folder's of the same name."""
    file = None if source is None else Path(source).expanduser() / checkpoint.WEIGHTS
    return (file.resolve(), file.stat().st_mtime_ns) if file is not None and file.is_file() else None


@functools.lru_cache(maxsize=4)
def cached(source: Source, device: torch.device, choice: tuple[object, str | None]) -> PixIE:
    """`choice` is the version of the weights, and the encoder."""
    return for_photos(source, device, choice[1])
