"""BMP."""

import io
import struct

import imagecodecs
import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from ..metadata import Metadata, resolution
from ..photo import Header, Photo
from ..pixels import converted, to_pillow
from . import pillow

BIT_FIELDS, WITH_ALPHA = 3, 6  # kinds of compression
FIVE_BITS = (0x7C00, 0x3E0, 0x1F)


def open_(data: bytes) -> Header:
    start, size, width, height, _, bits, kind, *dots = struct.unpack_from("<IIiiHHI4xii", data.ljust(46), 10)
    if size < 40 or bits not in (16, 32) or (bits == 32 and kind not in (BIT_FIELDS, WITH_ALPHA)):
        image = BmpImageFile(io.BytesIO(data))
        return Header(*image.size, lambda: Photo(pillow.pixels_of(image), pillow.metadata_of(image)))

    def decode() -> Photo:
        """Pillow knows only some layouts of bit fields."""
        masks = struct.unpack_from(f"<{3 + (size >= 56 or kind == WITH_ALPHA)}I", data, 54) if kind else FIVE_BITS
        stride = -(-width * bits // 32) * 32 // bits
        words = np.frombuffer(data, f"<u{bits // 8}", abs(height) * stride, start).reshape(-1, stride)
        words = words[:: -1 if height > 0 else 1, :width]
        fields = [(words & mask) / np.float32(mask or 1) for mask in (*masks[:3], *filter(None, masks[3:]))]
        pixels = converted(np.dstack(fields), np.uint16 if max(map(int.bit_count, masks)) > 8 else np.uint8)
        return Photo(pixels[None], Metadata(dpi=resolution(*(0.0254 * x for x in dots))))

    return Header(width, abs(height), decode)


def encode(photo: Photo) -> bytes:
    dpi = photo.metadata.dpi or (96, 96)
    if photo.pixels.shape[2] in (1, 3):
        return pillow.saved(photo, "BMP", dpi=dpi)
    rgba = np.asarray(to_pillow(photo.pixels).convert("RGBA"))  # Pillow's header would declare alpha to be padding
    return bytes(imagecodecs.bmp_encode(rgba, ppm=round(dpi[0] / 0.0254)))
