"""Scores a data set's test split."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

from ..data import images, pairs
from ..data.pairs import Pair
from ..data.pixels import Pixels
from ..model import PixIE
from .metrics import FullReference, NoReference, Scores, enhanced
from .perceptual import SMALLEST_SIDE


def check_picture(path: Path) -> None:
    pairs.check_whole(path)
    images.read(path)


def check_pair(pair: Pair) -> None:
    pairs.check_whole(pair.low, pair.target)
    low, _ = pair.read()
    if min(low.shape[:2]) < SMALLEST_SIDE:
        raise ValueError(f"{pair.low} is {pairs.size(low)}, and the metrics need {SMALLEST_SIDE} pixels a side")


def method(weights: str | None, outputs: Path | None, device: torch.device) -> Callable[[Pixels], Pixels]:
    if outputs is not None:
        return lambda output: output
    model = PixIE.from_pretrained(weights).to(device)
    return lambda low: enhanced(model, low, device)


def each(files: dict[str, Path], score: Callable[[str], Scores]) -> dict[str, Scores]:
    """The scores for each name. Only a perfect output's PSNR may be other than finite."""
    rows = {}
    for name, path in tqdm(files.items(), "scoring", leave=False, disable=None):
        try:
            rows[name] = score(name)
            for metric, value in rows[name].items():
                if not math.isfinite(value) and not (metric.endswith("psnr") and value == math.inf):
                    raise FloatingPointError(f"its {metric} is {value}")
        except FloatingPointError as error:
            raise FloatingPointError(f"{path} cannot be scored: {error}") from error
    return rows


def evaluate(
    data: Path, targets: Path | None, weights: str | None, outputs: Path | None, lpips: bool, device: torch.device
) -> dict[str, Scores]:
    """Each image's scores: of the model with `weights`, in fp32, or else of the files in `outputs`."""
    if weights is not None and outputs is not None:
        raise ValueError("Give --weights or --outputs, not both")
    if found := pairs.find(data, "test", targets):
        if outputs is not None:
            found = pairs.match(pairs.by_name(outputs, "test"), {pair.name: pair.target for pair in found}, "output")
        pairs.survey(found, check_pair)
        enhance, score = method(weights, outputs, device), FullReference(device, lpips)
        named = {pair.name: pair for pair in found}

        def against_target(name: str) -> Scores:
            low, target = named[name].read()
            return score(enhance(low), target)

        return each({pair.name: pair.low for pair in found}, against_target)

    files = pairs.by_name(data, "test")
    if outputs is not None:
        inputs, files = files, pairs.by_name(outputs, "test")
        pairs.refuse([f"{path} has no output" for name, path in inputs.items() if name not in files])
        files = {name: files[name] for name in inputs}
    pairs.survey(list(files.values()), check_picture)
    judge, enhance = NoReference(device), method(weights, outputs, device)
    return each(files, lambda name: judge(enhance(images.read(files[name]))))
