"""BMP."""

import io

import imagecodecs
import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from ..photo import Header, Photo
from ..pixels import to_pillow
from . import pillow


def open_(data: bytes) -> Header:
    image = BmpImageFile(io.BytesIO(data))
    return Header(*image.size, lambda: Photo(pillow.pixels_of(image), pillow.metadata_of(image)))


def encode(photo: Photo) -> bytes:
    dpi = photo.metadata.dpi or (96, 96)
    if photo.pixels.shape[2] in (1, 3):
        return pillow.saved(photo, "BMP", dpi=dpi)
    rgba = np.asarray(to_pillow(photo.pixels).convert("RGBA"))  # Pillow's header would declare alpha to be padding
    return bytes(imagecodecs.bmp_encode(rgba, ppm=round(dpi[0] / 0.0254)))
