"""The model, between images of any depth and channels and results of the same kind."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import devices
from ..core.precision import without_tf32
from ..data.pixels import BT601, colours
from ..model import PixIE, native
from ..model.stream import LARGE
from ..model.trial import checked_backend
from ..ops.routing import Route, route
from ..reference.model import padded_size
from . import failures, memory, replay
from .options import check_strength

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FIXED_BYTES = 500_000_000  # the encoder, and tiles
LEAST_BYTES = 120  # for each pixel, however narrow the model


@dataclass(frozen=True)
class Engine:
    model: PixIE
    precision: str = "auto"
    strength: float = 1.0
    coarse: bool = False  # whether the result will be rounded to 8 bits, or compressed, whatever its dtype

    def __post_init__(self) -> None:
        if self.precision not in ("auto", *PRECISIONS):
            raise ValueError(f"precision must be auto, {', '.join(PRECISIONS)}, got {self.precision!r}")
        check_strength(self.strength)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """`[B, 1 to 4, H, W]`, as `check_values` allows. Alpha is passed through."""
        for dtype in self.dtypes_for(images):
            if self.device.type == "cpu" and self.bytes_needed(images, dtype) > memory.available():
                continue
            try:
                return self.enhance(images, dtype)
            except (RuntimeError, MemoryError) as error:
                if not failures.is_shortage(error):
                    raise
        raise self.shortage(images, dtype)

    def dtypes_for(self, images: Tensor) -> list[torch.dtype]:
        """The first that fits in memory is used. fp16 is within a grey level of fp32, and bf16 within a few."""
        if self.precision != "auto":
            return [PRECISIONS[self.precision]]
        if images.dtype != torch.uint8 and not self.coarse:
            return [torch.float32]
        if self.device.type == "cpu":
            return [torch.float32, torch.bfloat16]
        return [torch.float16 if devices.has_bf16(self.device) else torch.float32]  # where the kernels run

    def enhance(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        """Pixels travel as they are, which for most photos is a quarter of the bytes of fp32."""
        pixels = devices.moved(images, self.device) if images.is_cpu else images.to(self.device)
        narrow = dtype if dtype.itemsize == 2 else None
        # The cache of an outer autocast would put stale weights in a graph.
        casting = torch.autocast(self.device.type, narrow, enabled=narrow is not None, cache_enabled=False)
        with casting, without_tf32 if self.precision == "fp32" else nullcontext(), checked_backend(self.model):
            if pixels.is_cuda:
                small = 0 < len(pixels) * padded_pixels(*pixels.shape[2:]) <= LARGE
                tf32 = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision  # type: ignore[attr-defined]
                settings = dtype, tf32, self.strength, getattr(self.model, "native_pixels", None)
                key = settings if small and route("PixIE", next(self.model.parameters())) is Route.KERNELS else None
                result = replay.run(self.model, self.develop, pixels, key, self.bytes_needed(pixels, dtype))
            else:
                result, finite = self.develop(pixels)
                result = result if finite else None
        if result is not None:
            return devices.moved(result, images.device)
        if dtype == torch.float16:  # its range is narrow
            return self.enhance(images, torch.float32)
        raise FloatingPointError("the model's output is not finite: its weights are damaged")

    def develop(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The result on the model's device, and whether it is finite. It never waits for that device."""
        count, scale = colours(images.shape[1]), 1 if images.is_floating_point() else torch.iinfo(images.dtype).max
        low = images[:, :count].float().div(scale)
        visible = images[:, count:].float() > 0 if count < images.shape[1] else None
        low = low if visible is None else filled(low, visible)
        lit = native.enhanced(self.model, low.expand(-1, 3, -1, -1))
        del low
        finite = lit.isfinite().all()
        lit.clamp_(0, 1)
        if count == 1:
            lit = sum(weight * x for weight, x in zip(BT601, lit.split(1, dim=1), strict=True)).clamp_(0, 1)  # type: ignore[union-attr]
        if self.strength != 1 or visible is not None:
            low = images[:, :count].float().div(scale)
            lit = low.lerp(lit, self.strength) if visible is None else low.lerp(lit, self.strength * visible.float())
        result = images.clone()
        result[:, :count] = (lit if scale == 1 else lit.mul_(scale).round_()).to(images.dtype)
        return result, finite

    def bytes_needed(self, images: Tensor, dtype: torch.dtype) -> int:
        """From the measured peaks: about three maps of the model's width, and a few of the image."""
        padded = len(images) * padded_pixels(*images.shape[2:])
        return FIXED_BYTES + padded * max(3 * self.model.config.width * dtype.itemsize + 24, LEAST_BYTES)

    def shortage(self, images: Tensor, dtype: torch.dtype) -> MemoryError:
        batch, _, height, width = images.shape
        less = f", or {self.bytes_needed(images, torch.bfloat16) / 1e9:.1f} GB with precision bf16"
        return MemoryError(
            f"there is not enough memory on {self.device}: {f'{batch} images of ' * (batch > 1)}{width} x {height} "
            f"pixels need about {self.bytes_needed(images, dtype) / 1e9:.1f} GB{less * (dtype.itemsize > 2)}"
        )


def filled(low: Tensor, visible: Tensor) -> Tensor:
    """Hidden pixels take the colours of the visible ones around them, so that a cut-out has no edge to the model."""
    weights = visible.float()
    levels = [torch.cat([low * weights, weights], dim=1)]
    while max(levels[-1].shape[2:]) > 1:
        levels.append(F.adaptive_avg_pool2d(levels[-1], (-(-levels[-1].shape[2] // 2), -(-levels[-1].shape[3] // 2))))
    around = low.new_zeros((*low.shape[:2], 1, 1))
    for level in reversed(levels):
        around = level[:, :-1] + (1 - level[:, -1:]) * F.interpolate(around, level.shape[2:], mode="bilinear")
    return around


def padded_pixels(*sides: int) -> int:
    return math.prod(padded_size(*sides))


def check_values(images: Tensor) -> None:
    if not images.is_floating_point():
        if images.dtype not in (torch.uint8, torch.uint16):
            raise TypeError(f"an image must be uint8, uint16 or floating-point, got {images.dtype}")
    elif images.numel():
        least, most = (float(x) for x in images.aminmax())
        if math.isnan(least):
            raise ValueError("the image has NaN values")
        if least < 0 or most > 1:
            raise ValueError(f"a floating-point image must lie in [0, 1], but this one spans [{least:.9g}, {most:.9g}]")
