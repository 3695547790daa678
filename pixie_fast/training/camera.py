"""What cameras and phones do to a picture, `[3, H, W]`, between the sensor and the file."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor

from ..core.filters import filtered, gaussian
from ..data.pixels import BT601


def blurred(x: Tensor, sigma: float) -> Tensor:
    taps = gaussian(sigma, int(4 * sigma + 0.5))
    return torch.from_numpy(np.stack([filtered(channel, taps, same_size=True) for channel in x.numpy()]))


def grey(x: Tensor) -> Tensor:
    return torch.tensordot(x.new_tensor(BT601), x, 1)[None]


def as_image(x: Tensor) -> Image.Image:
    return Image.fromarray(x.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).numpy())


def from_image(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def noisy(x: Tensor, rng: np.random.Generator) -> Tensor:
    """Up to 4 grey levels in the dark, shared between neighbours and channels as demosaicing leaves it."""
    noise = blurred(torch.from_numpy(rng.standard_normal(x.shape, dtype=np.float32)), rng.uniform(0.3, 0.9))
    noise = noise.mean(0).lerp(noise, rng.uniform(0.2, 1))
    return x + noise / noise.std() * rng.uniform(0, 2) ** 2 / 255 * (0.3 + 8 * x.clamp(0, 0.15)).sqrt()


def denoised(x: Tensor, rng: np.random.Generator) -> Tensor:
    """Colour is smeared, and a median turns grain into worms."""
    x = x.lerp(from_image(as_image(x).filter(ImageFilter.MedianFilter(3))), rng.uniform(0, 1))
    return grey(x) + blurred(x - grey(x), rng.uniform(0.5, 3))


def resized(x: Tensor, side: int) -> Tensor:
    return F.interpolate(x[None], (side, side), mode="bicubic", antialias=True)[0].clamp(0, 1)


def sharpened(x: Tensor, rng: np.random.Generator) -> Tensor:
    return x + rng.uniform(0.2, 1.2) * (grey(x) - blurred(grey(x), rng.uniform(0.7, 2)))


def compressed(x: Tensor, rng: np.random.Generator) -> Tensor:
    quality, subsampling = round(rng.triangular(60, 90, 98)), rng.choice(["4:2:0", "4:2:2", "4:4:4"], p=[0.7, 0.2, 0.1])
    as_image(x).save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=str(subsampling))
    return from_image(Image.open(file))


def developed(x: Tensor, side: int, processed: bool, rng: np.random.Generator) -> Tensor:
    """The file's pixels, `side` square. Without `processed`, they are only resized and stored."""
    x = resized(denoised(x, rng) if processed and rng.random() < 0.6 else x, side)
    x = sharpened(x, rng) if processed and rng.random() < 0.5 else x
    return from_image(as_image(x)) if processed and rng.random() < 0.25 else compressed(x, rng)
