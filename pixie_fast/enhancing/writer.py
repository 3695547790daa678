"""Writes a photo with what its source said of it, as far as the output's format can hold that."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data import files, formats
from ..data.formats import FORMATS, holds
from ..data.photo import Photo
from ..data.pixels import colours, describes, full_scale
from . import failures
from .plan import Job

BLOCKS = {"exif": "EXIF", "xmp": "XMP", "icc": "the colour profile", "photoshop": "IPTC", "comment": "a comment"}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A failure gains the file's name."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        if failures.is_shortage(error):
            raise
        raise OSError(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}") from error


def check(job: Job, photo: Photo) -> None:
    """Refuses, before the model runs, an output that would lose a part of the picture."""
    (count, height, width, channels), format = photo.frames.shape, FORMATS[job.format]
    alpha = photo.frames[..., colours(channels) :]
    with writing(job.output):
        if count > 1 and not holds(job.format, "frames"):
            raise ValueError(f"{format.title} cannot hold its {count} frames")
        if not holds(job.format, "alpha") and (alpha != full_scale(alpha.dtype)).any():
            raise ValueError(f"{format.title} cannot hold transparency")
        if job.format == "gif" and ((alpha > 0) & (alpha < full_scale(alpha.dtype))).any():
            raise ValueError("GIF cannot hold partial transparency")
        if max(height, width * len(job.outputs)) > format.longest_side:
            raise ValueError(f"{format.title} cannot hold a side of over {format.longest_side} pixels")


def left_out(photo: Photo, format: str) -> list[str]:
    said = photo.metadata.for_format(format)
    lost = [title for name, title in BLOCKS.items() if getattr(said, name) and not holds(format, name)]
    lost += ["the input's format-specific tags"] * (said.other_chunks != photo.metadata.other_chunks)
    lost += ["the input's depth: it has 8 bits"] * (photo.frames.dtype != np.uint8 and not holds(format, "depth"))
    return [*photo.left_out, *lost]


def save(path: Path, photo: Photo, format: str, overwrite: bool = True) -> None:
    """Writes the whole file or none. It is coded in memory, so only Python meets a full disk."""
    _, height, width, channels = photo.frames.shape
    frames = photo.frames if holds(format, "alpha") else photo.frames[..., : colours(channels)]
    said = photo.metadata.for_format(format).sized(width, height)
    becomes_rgb = format == "webp" or (format == "avif" and channels == 2)
    if not describes(said.icc, grey=channels < 3 and not becomes_rgb):
        said = replace(said, icc=b"")
    with writing(path):
        content = formats.module(format).encode(replace(photo, frames=frames, metadata=said))
        with files.staged(path, overwrite) as staging:
            staging.write_bytes(content)
