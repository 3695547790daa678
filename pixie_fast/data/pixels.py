"""What an array of pixels means, wherever it came from. Its channels are grey, grey and alpha, RGB, or RGBA."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Pixels = NDArray[np.float32]  # [H, W, 3], RGB in [0, 1]

BT601 = (0.299, 0.587, 0.114)


def colours(channels: int) -> int:
    """How many of the first channels are not alpha."""
    return 3 if channels >= 3 else 1


def full_scale(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def upright(pixels: NDArray, orientation: int) -> NDArray:
    """Applies an EXIF orientation."""
    rows, columns = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 6, 7), (2, 3, 7, 8)))
    pixels = pixels[::rows, ::columns]
    return pixels.swapaxes(0, 1) if 5 <= orientation <= 8 else pixels


def profile_space(profile: bytes | None) -> bytes:
    """What an ICC profile describes, such as `RGB`, `GRAY` or `CMYK`."""
    return (profile or b"")[16:20].strip()


def describes(profile: bytes | None, grey: bool) -> bool:
    """Whether a profile still holds for pixels that have been made grey or RGB."""
    return profile_space(profile) == (b"GRAY" if grey else b"RGB")


def inks_to_srgb(image: Image.Image) -> Image.Image:
    """A CMYK image by its own profile, if it has one: inks are far from the complements of red, green and blue."""
    if profile_space(profile := image.info.get("icc_profile", b"")) != b"CMYK":
        return image.convert("RGB")
    try:
        result = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    except ImageCms.PyCMSError as error:
        raise ValueError(f"its CMYK profile cannot be applied: {error}") from error
    assert result is not None
    return result
