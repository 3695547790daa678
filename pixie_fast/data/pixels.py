"""What an array of pixels means, wherever it came from. Its channels are grey, grey and alpha, RGB, or RGBA."""

import io

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image, ImageCms

Pixels = NDArray[np.float32]  # [H, W, 3], RGB in [0, 1]

BT601 = (0.299, 0.587, 0.114)
ROWS_FLIPPED, COLUMNS_FLIPPED = (3, 4, 6, 7), (2, 3, 7, 8)  # by these EXIF orientations


class Unsupported(ValueError):
    """A file is sound, but of a kind that cannot be used."""


def colours(channels: int) -> int:
    """How many of the first channels are not alpha."""
    return 3 if channels >= 3 else 1


def full_scale(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def upright(pixels: NDArray, orientation: int) -> NDArray:
    """Applies an EXIF orientation to `[..., H, W, C]`."""
    rows, columns = (-1 if orientation in flipped else 1 for flipped in (ROWS_FLIPPED, COLUMNS_FLIPPED))
    pixels = pixels[..., ::rows, ::columns, :]
    return pixels.swapaxes(-3, -2) if 5 <= orientation <= 8 else pixels


def upright_point(x: float, y: float, orientation: int, width: float, height: float) -> tuple[float, float]:
    """Where `upright` takes a point of a picture with these sides."""
    x, y = width - x if orientation in COLUMNS_FLIPPED else x, height - y if orientation in ROWS_FLIPPED else y
    return (y, x) if 5 <= orientation <= 8 else (x, y)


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


def straightened(pixels: NDArray) -> NDArray:
    """From colours that were multiplied by their alpha."""
    scale, alpha = full_scale(pixels.dtype), pixels[..., -1:].astype(np.float32)
    straight = (pixels[..., :-1] / np.where(alpha > 0, alpha / scale, 1)).clip(0, scale)
    return np.concatenate([straight if scale == 1 else straight.round(), alpha], axis=-1).astype(pixels.dtype)


def over(top: NDArray, under: NDArray) -> NDArray:
    """Lays one picture of integers, with straight alpha, over another."""
    scale = np.float32(full_scale(top.dtype))
    above = top[..., -1:] / scale
    below = under[..., -1:] / scale * (1 - above)
    mixed = (top[..., :-1] * above + under[..., :-1] * below) / np.maximum(above + below, 1e-9)
    return np.concatenate([mixed, scale * (above + below)], axis=-1).round().astype(top.dtype)


def widened(samples: NDArray, bits: int) -> NDArray:
    """Samples of any number of bits, in the full range of 8 bits if they fit, or else of 16."""
    dtype = np.dtype(np.uint8 if bits <= 8 else np.uint16)
    if bits == 8 * dtype.itemsize:
        return samples.astype(dtype, copy=False)
    return ((samples & (2**bits - 1)) * np.float32(full_scale(dtype) / (2**bits - 1))).round().astype(dtype)


def converted(pixels: NDArray, dtype: DTypeLike) -> NDArray:
    if pixels.dtype == dtype:
        return pixels
    scale = full_scale(np.dtype(dtype))
    pixels = pixels * np.float32(scale / full_scale(pixels.dtype))
    return (pixels if scale == 1 else pixels.round()).astype(dtype)


def to_pillow(pixels: NDArray) -> Image.Image:
    """In 8 bits."""
    return Image.fromarray(converted(pixels[..., 0] if pixels.shape[2] == 1 else pixels, np.uint8))


def plain(image: Image.Image) -> Image.Image:
    """In a mode that is an array of grey or RGB, with or without alpha."""
    if image.mode == "CMYK":
        return inks_to_srgb(image)
    if image.mode == "I":  # as which Pillow opens some 16-bit files
        if (pixels := np.asarray(image)).size and not 0 <= pixels.min() <= pixels.max() <= 65535:
            raise ValueError("an image of mode I must hold 16-bit values")
        return Image.fromarray(pixels.astype(np.uint16))
    if image.mode == "F" or image.mode.startswith("I"):
        return image
    mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * image.has_transparency_data
    return image if mode == image.mode else image.convert(mode)
