"""Scores as a table and as JSON."""

import json
import math

from rich import box
from rich.table import Column, Table
from rich.text import Text

from .metrics import Scores, average

HEADINGS = {"psnr": "PSNR", "ssim": "SSIM", "lpips_vgg": "LPIPS\n(VGG)", "niqe": "NIQE", "clipiqa": "CLIP-IQA"}


def table(scores: dict[str, Scores]) -> Table:
    def cells(row: Scores) -> list[str]:
        return [f"{value:.2f}" if name.endswith("psnr") else f"{value:.3f}" for name, value in row.items()]

    mean = average(list(scores.values()))
    result = Table(Column("Image", f"Mean of {len(scores)}", overflow="fold"), box=box.SIMPLE, show_footer=True)
    for name, footer in zip(mean, cells(mean), strict=True):
        heading = "GT-mean\n" * name.startswith("gt_mean_") + HEADINGS[name.removeprefix("gt_mean_")]
        result.add_column(heading, footer, justify="right")
    for name, row in scores.items():
        result.add_row(Text(name), *cells(row))
    return result


def as_json(scores: dict[str, Scores]) -> str:
    """JSON has no infinity, so the PSNR of a perfect output is null."""

    def finite(row: Scores) -> dict[str, float | None]:
        return {name: value if math.isfinite(value) else None for name, value in row.items()}

    rows = {name: finite(row) for name, row in scores.items()}
    return json.dumps({"mean": finite(average(list(scores.values()))), "images": rows}, indent=2) + "\n"
