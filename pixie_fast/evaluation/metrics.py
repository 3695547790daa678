"""The metrics, by the conventions of the low-light literature."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.filters import filtered, gaussian
from ..core.precision import without_tf32
from ..data.pixels import BT601, Pixels
from ..model import PixIE, native
from ..model.trial import checked_backend
from ..ops.routing import backend
from .perceptual import LPIPS

Scores = dict[str, float]

CPU = torch.device("cpu")
NIQE_BLOCK = 96


def as_batch(pixels: Pixels, device: torch.device) -> Tensor:
    return torch.from_numpy(pixels).to(device)[None].permute(0, 3, 1, 2)


def to_8_bits(pixels: np.ndarray) -> Pixels:
    return (np.rint(pixels.clip(0, 1) * 255) / 255).astype(np.float32)


@torch.no_grad()
@without_tf32
def enhanced(model: PixIE, low: Pixels, device: torch.device) -> Pixels:
    """The output as an 8-bit file would hold it."""
    with checked_backend(model):
        output = native.enhanced(model, as_batch(low, device))[0].permute(1, 2, 0).cpu().numpy()
    if not np.isfinite(output).all():  # before clipping, which would hide an infinity
        raise FloatingPointError("the model's output is not finite")
    return to_8_bits(output)


def gt_mean(output: Pixels, target: Pixels) -> Pixels:
    """`output` scaled to the target's mean grey. It is clipped, but not rounded again."""
    grey, wanted = (x.mean((0, 1), dtype=np.float64) @ BT601 for x in (output, target))
    return output if grey == 0 else (output * np.float32(wanted / grey)).clip(0, 1)


def psnr(output: Pixels, target: Pixels) -> float:
    error = np.square(output - target).mean(dtype=np.float64)
    return math.inf if error == 0 else -10 * math.log10(error)


def ssim(output: Pixels, target: Pixels) -> float:
    """Wang et al.'s, for each channel, over the places where the window fits."""
    means = []
    for x, y in zip(*(np.moveaxis(z, 2, 0).astype(np.float64, order="C") for z in (output, target)), strict=True):
        a, b, squares, product = (filtered(z, gaussian(1.5, 5)) for z in (x, y, x * x + y * y, x * y))
        light = (2 * a * b + 0.01**2) / (a * a + b * b + 0.01**2)
        means.append(np.mean(light * (2 * (product - a * b) + 0.03**2) / (squares - a * a - b * b + 0.03**2)))
    return float(np.mean(means))


class FullReference:
    """PSNR, SSIM and, if asked, LPIPS: plain, then after GT-mean."""

    def __init__(self, device: torch.device, lpips: bool) -> None:
        self.device, self.lpips = device, LPIPS().to(device) if lpips else None

    @torch.no_grad()
    @without_tf32
    @backend("torch")  # no trial has vouched for the kernels here
    def __call__(self, output: Pixels, target: Pixels) -> Scores:
        output, target = to_8_bits(output), to_8_bits(target)
        scores: Scores = {}
        wanted = () if self.lpips is None else self.lpips.features(as_batch(target, self.device))
        for prefix, x in (("", output), ("gt_mean_", gt_mean(output, target))):
            scores |= {f"{prefix}psnr": psnr(x, target), f"{prefix}ssim": ssim(x, target)}
            if self.lpips is not None:
                distance = self.lpips.between(self.lpips.features(as_batch(x, self.device)), wanted)
                scores[f"{prefix}lpips_vgg"] = distance.item()
        return scores


class NoReference:
    """NIQE and CLIP-IQA, from pyiqa."""

    def __init__(self, device: torch.device) -> None:
        try:
            import pyiqa
        except ModuleNotFoundError as error:
            raise ValueError(
                "No targets were found. Name their folder with --targets, or for NIQE and CLIP-IQA install pyiqa, "
                "whose licence is non-commercial: pip install pyiqa"
            ) from error
        self.device = device
        try:  # NIQE takes BasicSR's grey, not pyiqa's of full range. It needs float64, which Apple's GPUs lack
            self.niqe: Any = pyiqa.create_metric("niqe", device=CPU, color_space="ycbcr")
            self.clipiqa: Any = pyiqa.create_metric("clipiqa", device=device)
        except OSError as error:
            raise OSError(f"pyiqa could not download the weights of its metrics: {error}") from error

    @torch.no_grad()
    @without_tf32
    def __call__(self, output: Pixels) -> Scores:
        output = to_8_bits(output)
        try:
            niqe = self.niqe(as_batch(output, CPU)).item()
        except RuntimeError as error:
            if min(output.shape[:2]) >= NIQE_BLOCK and not isinstance(error, torch.linalg.LinAlgError):
                raise
            raise FloatingPointError(f"NIQE needs blocks of {NIQE_BLOCK} x {NIQE_BLOCK} that are not flat") from error
        return {"niqe": niqe, "clipiqa": self.clipiqa(as_batch(output, self.device)).item()}


def average(rows: list[Scores]) -> Scores:
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
