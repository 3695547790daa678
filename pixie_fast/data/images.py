"""Reads picture files, for every command."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import colour, files, formats
from .metadata import exif
from .photo import HDR_TRANSFERS, Header, Photo
from .pixels import Pixels, Unsupported, colours, describes, full_scale, upright

MOST_PIXELS = 250_000_000
MOST_FRAMES, MOST_ANIMATED_PIXELS = 10_000, 1_000_000_000  # an animation is held in memory
DECODING_BYTES = 16  # for each pixel, in the copies that decoders make
EXPORTS = ("jpeg", "png", "tiff", "bmp", "webp")

for library in ("tifffile", "imagecodecs"):  # they log flaws that they pass over, without the file's name
    logging.getLogger(library).addHandler(logging.NullHandler())


def list_images(folder: Path) -> list[Path]:
    """Those in `folder` and below it, by their extensions. Of an original and its export, only the export."""
    found = {path: name for path in files.walk(folder) if (name := formats.BY_SUFFIX.get(path.suffix.lower()))}
    exported = {path.with_suffix("") for path, name in found.items() if name in EXPORTS}
    return [path for path, name in found.items() if name in EXPORTS or path.with_suffix("") not in exported]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Any failure becomes a `ValueError` with the file's name. Decoders raise errors of every class."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        if not isinstance(error, Unsupported) and not (isinstance(error, OSError) and error.filename):
            cause = f"it is truncated or damaged ({cause})"
        raise ValueError(f"{path} cannot be read: {cause}") from error


def open_(path: Path, whole: bool = False) -> tuple[str, Header]:
    """Its format and header. With `whole`, it refuses a file that would not be enhanced whole or correctly."""
    with reading(path):
        if not path.stat().st_size:
            raise Unsupported("it is empty")
        if (format := formats.format_of(path)) is None:
            raise Unsupported(f"it is not a {formats.titles()} file, or its header is damaged")
        header: Header = formats.module(format).open_(path.read_bytes())
        size, pixels = f"{header.width} x {header.height}", header.width * header.height
        if pixels <= 0:
            raise Unsupported("it has no pixels")
        if pixels > MOST_PIXELS:
            raise Unsupported(f"{size} is past the limit of {MOST_PIXELS // 10**6} megapixels")
        if header.frames > MOST_FRAMES or header.frames * pixels > MOST_ANIMATED_PIXELS:
            limit = f"{MOST_FRAMES} frames, or {MOST_ANIMATED_PIXELS // 10**6} megapixels in all"
            raise Unsupported(f"{header.frames} frames of {size} are past the limit of {limit}")
        if whole and header.pages > 1:
            raise Unsupported("it has several pages")
        if whole and header.transfer in HDR_TRANSFERS:
            raise Unsupported(f"it is HDR ({HDR_TRANSFERS[header.transfer]}), so export it as SDR first")
    return format, header


def load(path: Path, whole: bool = False, room: float = math.inf) -> Photo:
    """Upright, with the metadata that is still true of it once its pixels change. It may take `room` bytes."""
    format, header = open_(path, whole)
    if (size := DECODING_BYTES * header.frames * header.width * header.height) > room:
        raise MemoryError(f"there is not enough memory: reading it needs about {size / 1e9:.1f} GB")
    with reading(path):
        photo = header.decode()
        said, (height, width, channels) = photo.metadata, photo.pixels.shape
        orientation = header.orientation or said.orientation()
        stored = (height, width) if header.upright and orientation > 4 else (width, height)
        said = replace(said.turned(orientation, *stored), format=format)
        if not said.icc and not said.colour_chunks and exif.says_adobe_rgb(said.exif):
            said = replace(said, implied_icc=colour.profile(colour.ADOBE_RGB, 563 / 256))
        icc, implied = (x * describes(x, grey=channels < 3) for x in (said.icc, said.implied_icc))
        frames = np.require(photo.frames if header.upright else upright(photo.frames, orientation), None, ["C", "W"])
        return replace(photo, frames=frames, metadata=replace(said, icc=icc, implied_icc=implied))


def read(path: Path) -> Pixels:
    """The upright picture, whatever its format, depth and colour mode. Alpha and later frames are left out."""
    pixels = load(path).pixels
    rgb = np.broadcast_to(pixels[..., : colours(pixels.shape[2])], (*pixels.shape[:2], 3))
    return np.divide(rgb, np.float32(full_scale(pixels.dtype)), dtype=np.float32, order="C")
