"""WebP, which is written without loss."""

import io

from PIL.WebPImagePlugin import WebPImageFile

from ..photo import Header, Photo
from . import pillow


def open_(data: bytes) -> Header:
    image = WebPImageFile(io.BytesIO(data))
    metadata, plays = pillow.metadata_of(image), image.info.get("loop", 0)
    return Header(*image.size, lambda: pillow.animation(image, metadata, plays), image.n_frames)


def encode(photo: Photo) -> bytes:
    said = photo.metadata
    effort = {"lossless": True, "exact": True, "quality": 25, "method": 1}
    return pillow.saved(photo, "WEBP", loop=photo.plays, exif=said.exif, xmp=said.xmp, icc_profile=said.icc, **effort)
