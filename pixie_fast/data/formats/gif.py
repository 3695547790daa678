"""GIF. It counts the repeats after the first play."""

import io

from PIL.GifImagePlugin import GifImageFile

from ..photo import Header, Photo
from . import pillow


def open_(data: bytes) -> Header:
    image = GifImageFile(io.BytesIO(data))
    plays = repeats + (repeats > 0) if (repeats := image.info.get("loop")) is not None else 1
    return Header(*image.size, lambda: pillow.animation(image, pillow.metadata_of(image), plays), image.n_frames)


def encode(photo: Photo) -> bytes:
    options = {"loop": min(max(photo.plays - 1, 0), 65535)} if photo.plays != 1 and len(photo.frames) > 1 else {}
    if photo.pixels.shape[2] in (2, 4):
        options["disposal"] = 2  # or a frame would show through the holes in the next
    return pillow.saved(photo, "GIF", comment=photo.metadata.comment, **options)
