"""AVIF. libheif reads its metadata as it is, and libavif its pixels at their depth. Pillow writes it, in 8 bits."""

import io
import struct

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ImageSequence
from PIL.AvifImagePlugin import AvifImageFile

from ..metadata import exif
from ..photo import Header, Photo
from ..pixels import converted, widened
from . import heic, pillow


def open_(data: bytes) -> Header:
    file, image = heic.container(data), AvifImageFile(io.BytesIO(data))
    orientation = exif.orientation(exif.bare(image.info.get("exif"))) or 1  # where Pillow puts the container's

    def decode() -> Photo:
        frames = imagecodecs.avif_decode(data).reshape(image.n_frames, image.height, image.width, -1)
        frames = widened(frames, file.info["bit_depth"])
        if frames.shape[3] < 3:
            frames = in_full_range(frames, np.asarray(image.convert("L")))
        if file.size[:: -1 if orientation > 4 else 1] != image.size:
            frames = cropped(frames, data)
        shown = ImageSequence.Iterator(image) if image.n_frames > 1 else ()
        durations = tuple(x.info["duration"] for x in shown if x.load())
        return Photo(frames, heic.metadata_of(file), durations, left_out=heic.left_out(file, data))

    return heic.header(file, image.size, decode)._replace(frames=image.n_frames, orientation=orientation)


def in_full_range(frames: NDArray, shown: NDArray) -> NDArray:
    """imagecodecs gives grey as it is stored, and does not say if that is from 16 to 235. Pillow's 8 bits show it."""
    stored = converted(frames[..., 0], np.float32)
    expanded = ((255 * stored - 16) / 219).clip(0, 1)
    if np.abs(255 * expanded[0] - shown).mean() < np.abs(255 * stored[0] - shown).mean():
        return np.concatenate([converted(expanded, frames.dtype)[..., None], frames[..., 1:]], axis=-1)
    return frames


def cropped(frames: NDArray, data: bytes) -> NDArray:
    """To the clean aperture, which libavif leaves to its caller: a size, and its offset from the centre."""
    if (at := data.find(b"\0\0\0\x28clap")) < 0:
        return frames
    numbers = struct.unpack_from(">4IiIiI", data, at + 8)
    width, height, across, down = (top / bottom for top, bottom in zip(numbers[::2], numbers[1::2], strict=True))
    top, left = max(int(down + (frames.shape[1] - height) / 2), 0), max(int(across + (frames.shape[2] - width) / 2), 0)
    return frames[:, top : top + round(height), left : left + round(width)]


def encode(photo: Photo) -> bytes:
    said = photo.metadata
    tags = exif.without(said.exif, exif.ORIENTATION)  # which Pillow would take out itself, and move the maker note
    effort = {"quality": 90, "subsampling": "4:4:4", "speed": 9}
    return pillow.saved(photo, "AVIF", exif=tags, xmp=said.xmp, icc_profile=said.icc, **effort)
