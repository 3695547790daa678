"""How weights do on the inputs that people have: JPEGs, large photos, lit ones, black and even surfaces."""

import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import typer
from PIL import Image

import pixie_fast
from pixie_fast.core.filters import filtered
from pixie_fast.data import pairs
from pixie_fast.enhancing.api import Picture
from pixie_fast.evaluation.metrics import CPU, FullReference, average
from pixie_fast.training import scenes
from pixie_fast.training.recipe import Recipe

Enhance = Callable[[Image.Image], Image.Image]
RIM = 24  # pixels in from each border


def as_jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return Image.open(file)


def enlarged(enhance: Enhance, image: Image.Image) -> Image.Image:
    large = image.resize((4 * image.width, 4 * image.height), Image.Resampling.BICUBIC)
    return enhance(large).resize(image.size, Image.Resampling.BICUBIC)


def scored(name: str, found: Sequence[pairs.Pair], result: Callable[[Image.Image, Image.Image], Image.Image]) -> None:
    score, rows = FullReference(CPU, lpips=False), []
    for pair in found:
        low, target = (Image.fromarray(np.rint(255 * x).astype(np.uint8)) for x in pair.read())
        rows.append(
            score(*(np.divide(x, 255, dtype=np.float32) for x in map(np.asarray, (result(low, target), target))))
        )
    means = average(rows)
    print(f"{name:28} PSNR {means['psnr']:.2f}, GT-mean {means['gt_mean_psnr']:.2f}, SSIM {means['ssim']:.3f}")


def on_a_ramp(enhance: Callable[[np.ndarray], np.ndarray], upright: bool) -> tuple[float, float, float]:
    """In grey levels, the most that the inside, a side and a corner of a dark ramp depart from their 17 x 17 mean."""
    steps = np.linspace(0.02, 0.12, 384 if upright else 576, dtype=np.float32)
    lit = 255 * enhance((steps[:, None, None] if upright else steps[:, None]) * np.ones((384, 576, 3), np.float32))
    off = np.abs(lit - filtered(lit, np.full(17, 1 / 17), same_size=True)).max(2)
    rows, columns = (np.minimum(np.arange(side), np.arange(side)[::-1]) < RIM for side in off.shape)
    borders = rows[:, None].astype(int) + columns
    return off[borders == 0].max(), off[borders == 1].max(), off[borders == 2].max()


def main(
    data: Annotated[Path, typer.Argument(help="LOL-v1, or another set of pairs.")],
    weights: str | None = None,
    held_out: Annotated[
        bool, typer.Option(help="Score the scenes that training holds out, not the test split.")
    ] = True,
    large: Annotated[int, typer.Option(min=0, help="How many pairs are also enlarged four times.")] = 3,
) -> None:
    found = scenes.prepare(pairs.find(data, "train"), Recipe()).validation if held_out else pairs.find(data, "test")

    def enhance(image: Picture) -> Picture:
        return pixie_fast.enhance(image, weights=weights, precision="fp32")

    scored("as they are", found, lambda low, _: enhance(low))
    scored("as JPEGs of quality 85", found, lambda low, _: enhance(as_jpeg(low)))
    scored("the targets, lit already", found, lambda _, target: enhance(target))
    if large:
        scored(f"the first {large}", found[:large], lambda low, _: enhance(low))
        scored("those enlarged four times", found[:large], lambda low, _: enlarged(enhance, low))
    print(f"{'black':28} at most {enhance(np.zeros((400, 600, 3), np.uint8)).max((0, 1))}")
    for name, upright in (("a ramp across", False), ("a ramp downward", True)):
        print("{:28} inside {:.2f}, at a side {:.2f}, in a corner {:.2f}".format(name, *on_a_ramp(enhance, upright)))


if __name__ == "__main__":
    typer.run(main)
