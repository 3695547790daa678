"""Image files: which ones a folder holds, and their pixels."""

from pathlib import Path

import numpy as np
import OpenImageIO as oiio
from numpy.typing import NDArray

Pixels = NDArray[np.float32]  # [H, W, 3], RGB in [0, 1]

SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))


def list_images(folder: Path) -> list[Path]:
    """Those in `folder` and below it."""
    own = [x for x in folder.iterdir() if x.suffix.lower() in SUFFIXES and not is_hidden(x.name) and not x.is_dir()]
    return sorted(own) + [path for below in subfolders(folder) for path in list_images(below)]


def upright(pixels: NDArray, orientation: int) -> NDArray:
    """Applies an EXIF orientation."""
    rows, columns = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 6, 7), (2, 3, 7, 8)))
    pixels = pixels[::rows, ::columns]
    return pixels.swapaxes(0, 1) if 5 <= orientation <= 8 else pixels


def read(path: Path) -> Pixels:
    """The upright picture, whatever its format, depth and colour mode. Alpha is left out."""
    oiio.attribute("imageinput:strict", 1)  # or a truncated file is padded out
    oiio.attribute("threads", 1)  # files are read side by side, also in forked processes, which have no thread pool
    config = oiio.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)
    file = oiio.ImageInput.open(str(path), config)
    if file is None:
        raise ValueError(f"{path} cannot be read: {oiio.geterror().splitlines()[0]}")
    try:
        spec, pixels = file.spec(), file.read_image(oiio.UINT16)
        if (cause := file.geterror()) or pixels is None:
            raise ValueError(f"{path} cannot be read: {cause.partition(chr(10))[0] or 'it is damaged'}")
        orientation = spec.get_int_attribute("Orientation", 1)
    finally:
        file.close()
    colours = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)
    return np.ascontiguousarray(upright(colours, orientation), dtype=np.float32) / np.float32(65535)
