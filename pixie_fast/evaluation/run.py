"""Scores a data set's test split."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from ..data import images, pairs
from ..data.pairs import Pair
from ..data.pixels import Pixels
from ..model.pixie import for_photos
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


class Method(NamedTuple):
    """A model, or else the folder of another method's outputs."""

    weights: str | None
    encoder: str | None
    outputs: Path | None

    def on(self, device: torch.device) -> Callable[[Pixels], Pixels]:
        if self.outputs is not None:
            return lambda output: output
        model = for_photos(self.weights, device, self.encoder)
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


def evaluate(data: Path, targets: Path | None, method: Method, lpips: bool, device: torch.device) -> dict[str, Scores]:
    """Each image's scores."""
    if (outputs := method.outputs) is not None and (method.weights or method.encoder):
        raise ValueError(f"Give {'--weights' if method.weights else '--encoder'} or --outputs, not both")
    if found := pairs.find(data, "test", targets):
        if outputs is not None:
            found = pairs.match(pairs.by_name(outputs, "test"), {pair.name: pair.target for pair in found}, "output")
        pairs.survey(found, check_pair)
        enhance, score = method.on(device), FullReference(device, lpips)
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
    judge, enhance = NoReference(device), method.on(device)
    return each(files, lambda name: judge(enhance(images.read(files[name]))))
