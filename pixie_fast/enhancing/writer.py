"""Writes a photo with what its source said of it."""

import shutil
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
from numpy.typing import NDArray

from ..data import files
from ..data.images import Photo, first_line, is_text
from ..data.pixels import full_scale

COMPRESSION = {"jpeg": "jpeg:95", "png": "zip:3", "tiff": "zip:3", "webp": "lossless:25", "bmp": "none"}
# Attributes that describe how the input was stored, and would be wrong or harmful on the output.
STORAGE = "(oiio(?!:ColorSpace|:Gamma)|tiff|jpeg|png|bmp|webp|ICCProfile):.*|planarconfig|Exif:Pixel[XY]Dimension"


def save(path: Path, photo: Photo, format: str) -> None:
    """Writes the whole file or none."""
    pixels = photo.pixels
    if not is_text(path):
        raise ValueError(f"{path} cannot be written: its path is not valid UTF-8")
    if format == "jpeg" and pixels.shape[2] in (2, 4):
        if (pixels[..., -1] != full_scale(pixels.dtype)).any():
            raise ValueError(f"{path} cannot be written: a JPEG cannot hold transparency")
        pixels = pixels[..., :-1]
    if (format, pixels.shape[2]) in (("webp", 1), ("webp", 2), ("bmp", 2)):  # which they do not have
        pixels = pixels[..., [0, 0, *range(pixels.shape[2])]]
    spec = oiio.ImageSpec(pixels.shape[1], pixels.shape[0], pixels.shape[2], pixels.dtype.name.removesuffix("32"))
    spec.extra_attribs = photo.metadata.extra_attribs
    spec.erase_attribute(STORAGE)
    if spec.nchannels == 2:
        spec.channelnames, spec.alpha_channel = ("Y", "A"), 1
    settings = {"oiio:UnassociatedAlpha": 1, "compression": COMPRESSION[format], "jpeg:subsampling": "4:4:4"}
    if "Orientation" in spec:
        settings["Orientation"] = 1
    if "ICCProfile" in spec:  # or the file would also say that it is sRGB
        settings["oiio:ColorSpace"] = "unknown"
    for name, value in settings.items():
        spec.attribute(name, value)
    with files.staged(path) as staging:
        try:
            encode(staging, np.ascontiguousarray(pixels), spec, format)
        except (OSError, ValueError) as error:
            raise OSError(f"{path} cannot be written: {error}") from error


def encode(path: Path, pixels: NDArray, spec: oiio.ImageSpec, format: str) -> None:
    """On a full disk, some of OpenImageIO's writers end the process, and others report success."""
    if shutil.disk_usage(path).free < (most := 1.1 * pixels.nbytes + 1e6):
        raise OSError(f"the disk needs up to {most / 1e6:.0f} MB free")
    file = oiio.ImageOutput.create(format)
    assert file is not None
    written = file.open(str(path), spec) and file.write_image(pixels)
    if not (file.close() and written):
        raise OSError(first_line(file.geterror()))
    written_file = oiio.ImageInput.open(str(path))
    whole = written_file is not None and written_file.read_image() is not None and not written_file.geterror()
    del written_file  # which closes it
    if not whole:
        raise OSError(f"it does not read back, so the disk may be full ({first_line(oiio.geterror())})")
