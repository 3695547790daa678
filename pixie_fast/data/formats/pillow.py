"""What the formats that Pillow codes have in common."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from ..metadata import Metadata, exif, resolution
from ..photo import Photo
from ..pixels import plain, to_pillow


def pixels_of(image: Image.Image) -> NDArray:
    """`[1, H, W, C]`."""
    return np.atleast_3d(np.asarray(plain(image)))[None]


def animation(image: Image.Image, metadata: Metadata, plays: int) -> Photo:
    """Each frame as it is shown. A still picture has one."""
    frames, durations = [], []
    for frame in ImageSequence.Iterator(image):
        frames.append(pixels_of(frame))
        durations.append(frame.info.get("duration", 0))
    if len({x.shape for x in frames}) > 1:
        frames = [pixels_of(to_pillow(x[0]).convert("RGBA")) for x in frames]
    return Photo(np.concatenate(frames), metadata, tuple(durations), plays)


def metadata_of(image: Image.Image) -> Metadata:
    info = image.info
    return Metadata(
        exif=exif.bare(info.get("exif")),
        xmp=info.get("xmp") or b"",
        icc=info.get("icc_profile") or b"",
        comment=info.get("comment", b""),
        dpi=resolution(*info.get("dpi", (0, 0))),
    )


def saved(photo: Photo, format: str, **options: Any) -> bytes:
    first, *rest = map(to_pillow, photo.frames)
    if rest:
        options |= {"save_all": True, "append_images": rest, "duration": [round(x) for x in photo.durations]}
    first.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()
