"""Reads image files: their pixels, and what else they say."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
from numpy.typing import NDArray
from PIL import Image, ImageOps

from . import files
from .pixels import Pixels, colours, describes, full_scale, inks_to_srgb, profile_space, upright

FORMATS = {
    ".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".tif": "tiff", ".tiff": "tiff", ".bmp": "bmp", ".webp": "webp",
}  # fmt: skip
FORMAT_NAMES = "JPEG, PNG, TIFF, BMP or WebP"
DEPTHS = {"uint8": "uint8", "half": "float", "float": "float", "double": "float"}  # any other is read in 16 bits
HARMLESS = re.compile("extraneous bytes before marker|Invalid SOS parameters")  # as webcams and some phones write
MOST_PIXELS = 120_000_000


@dataclass(frozen=True)
class Photo:
    pixels: NDArray  # [H, W, 1 to 4], upright, with straight alpha; uint8, uint16 or float32
    metadata: oiio.ImageSpec


def list_images(folder: Path) -> list[Path]:
    """Those in `folder` and below it, by their extensions."""
    return [path for path in files.walk(folder) if path.suffix.lower() in FORMATS]


def is_text(path: Path) -> bool:
    """OpenImageIO takes names in UTF-8 only."""
    return str(path).encode(errors="ignore").decode() == str(path)


def format_of(path: Path) -> str | None:
    """By its content."""
    names = dict.fromkeys(FORMATS.values()) if path.is_file() and is_text(path) else {}  # a pipe would never answer
    found = next((name for name in names if (x := oiio.ImageInput.create(name)) and x.valid_file(str(path))), None)
    oiio.geterror()
    return found


def first_line(error: str) -> str:
    return error.strip().partition("\n")[0] or "it is damaged"


@contextmanager
def opened(path: Path) -> Iterator[oiio.ImageInput]:
    """The file, once its header has passed. A `ValueError` inside gains the file's name."""
    oiio.attribute("imageinput:strict", 0)  # which would refuse a whole photo for a flaw in its EXIF
    oiio.attribute("threads", 1)  # files are read side by side, also in forked processes, which have no thread pool
    config, file = oiio.ImageSpec(), None
    config.attribute("oiio:UnassociatedAlpha", 1)
    try:
        if not path.stat().st_size:
            raise ValueError("it is empty")
        if not is_text(path):
            raise ValueError("its path is not valid UTF-8, so rename it")
        if path.is_file():
            path.open("rb").close()  # names a missing permission
        if format_of(path) is None:
            raise ValueError(f"it is not a {FORMAT_NAMES} file, or its header is damaged")
        if (file := oiio.ImageInput.open(str(path), config)) is None:
            raise ValueError(first_line(oiio.geterror()))
        spec = file.spec()
        if spec.width * spec.height > MOST_PIXELS:
            raise ValueError(f"{spec.width} x {spec.height} is past the limit of {MOST_PIXELS // 10**6} megapixels")
        if spec.nchannels > 4:
            raise ValueError(f"it has {spec.nchannels} channels, and at most RGB and alpha are supported")
        yield file
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    finally:
        if file is not None:
            file.close()


def check_single(path: Path) -> None:
    """Refuses what `load` would, as far as the header shows it, and a file of which `load` would give only a part."""
    with opened(path) as file:
        index = 1
        while file.seek_subimage(index, 0):
            if not file.spec().get_int_attribute("tiff:subfiletype") & 1:  # which marks a thumbnail
                raise ValueError("it has several pages or frames")
            index += 1
        file.geterror()


def decode(file: oiio.ImageInput, path: Path) -> NDArray:
    """A truncated JPEG still gives pixels, so a warning counts as an error."""
    pixels = file.read_image(DEPTHS.get(str(file.spec().format), "uint16"))
    warnings = file.geterror().splitlines()
    if (causes := [line for line in warnings if not HARMLESS.search(line)]) or pixels is None:
        raise ValueError(f"it is truncated or damaged ({first_line(''.join(causes[:1]))})")
    if warnings:  # libjpeg gives only its first, which may hide a truncation
        with Image.open(path) as image:
            image.load()
    return pixels


def load(path: Path) -> Photo:
    with opened(path) as file:
        spec, is_tiff = oiio.ImageSpec(file.spec()), file.format_name() == "tiff"
        pixels = decode(file, path)
        pixels = upright(as_stored(pixels, spec) if is_tiff else pixels, spec.get_int_attribute("Orientation", 1))
        profile = np.asarray(spec.get("ICCProfile", ()), np.uint8).tobytes()
        if profile_space(profile) == b"CMYK" and pixels.shape[2] == 3:  # OpenImageIO has no colour management for inks
            with path.open("rb") as stream, Image.open(stream) as inks:  # by name, Pillow misreads a TIFF on its side
                pixels = np.array(inks_to_srgb(ImageOps.exif_transpose(inks))) if inks.mode == "CMYK" else pixels
    if not describes(profile, grey=pixels.shape[2] < 3):
        spec.erase_attribute("ICCProfile")
    return Photo(np.ascontiguousarray(pixels), spec)


def as_stored(pixels: NDArray, spec: oiio.ImageSpec) -> NDArray:
    """A TIFF's pixels as any other format gives them: not yet flipped, and with straight alpha."""
    photometric, is_jpeg = spec.get("tiff:PhotometricInterpretation", 0), spec.get("tiff:Compression") in (6, 7)
    if photometric >= 6 or (is_jpeg and spec.nchannels != 3):  # libtiff converts these, and applies the flips
        pixels = upright(pixels, (spec.get_int_attribute("Orientation", 1) - 1) % 4 + 1)
    return straightened(pixels) if spec.alpha_channel > 0 and not spec.get("oiio:UnassociatedAlpha") else pixels


def straightened(pixels: NDArray) -> NDArray:
    """From colours that were multiplied by their alpha."""
    scale, alpha = full_scale(pixels.dtype), pixels[..., -1:].astype(np.float32)
    straight = (pixels[..., :-1] / np.where(alpha > 0, alpha / scale, 1)).clip(0, scale)
    pixels[..., :-1] = straight if scale == 1 else straight.round()
    return pixels


def read(path: Path) -> Pixels:
    """The upright picture, whatever its format, depth and colour mode. Alpha is left out."""
    pixels = load(path).pixels
    rgb = np.broadcast_to(pixels[..., : colours(pixels.shape[2])], (*pixels.shape[:2], 3))
    rgb = np.divide(rgb, np.float32(full_scale(pixels.dtype)), dtype=np.float32, order="C")
    return rgb.clip(0, 1) if pixels.dtype.kind == "f" else rgb
