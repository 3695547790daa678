"""Everything that decides a run's weights, apart from its data and the model's arguments."""

import math
from dataclasses import dataclass
from typing import Any

EDGE_STEP = 4  # from one scale of edges to the next
SMALLEST_CROP = 16
RETAKES = ("camera", "night", "lit", "even")
SHARES = (
    "gt_mean", "vary_exposure", "whole_scenes", "smooth_scenes", "whole_prompts", "shuffle_prompts", "skies", "tints",
    *RETAKES,
)  # fmt: skip

BUNDLED: dict[str, Any] = {
    "steps": 1000, "batch": 4, "crop": 192, "lr": 4e-4, "warmup": 20, "muon": True, "patch_lr": 0.05, "clip": 1.0,
    "ema": 0.995, "lpips": 0.0, "ssim": 0.5, "edges": 0.5, "edge_scales": 3, "frame": 5.0, "gt_mean": 0.1,
    "whole_scenes": 0.3, "smooth_scenes": 0.1, "skies": 0.03, "tints": 0.05, "whole_prompts": 1.0,
    "shuffle_prompts": 0.5, "camera": 0.32, "night": 0.11, "lit": 0.08, "even": 0.15,
}  # fmt: skip
FINE_TUNE = BUNDLED | {
    "steps": 200, "lr": 1.5e-4, "ema": 0.95, "gt_mean": 0.0, "camera": 0.1, "night": 0.05, "lit": 0.05, "even": 0.05,
    "holdout": 0.15, "keep_best": True,
}  # fmt: skip
NAMED: dict[str, dict[str, Any]] = {"paper": {}, "bundled": BUNDLED, "fine-tune": FINE_TUNE}  # departures from `Recipe`


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's, but for the batch size, which it does not give.

    A stored run that lacks an option trained with its default, so these never change.
    """

    steps: int = 120_000
    batch: int = 8
    crop: int = 256
    lr: float = 3e-4
    final_lr: float = 1e-7
    lpips: float = 0.1
    ssim: float = 0.0
    edges: float = 0.0
    edge_scales: int = 1
    frame: float = 0.0
    gt_mean: float = 0.0
    muon: bool = False
    patch_lr: float = 1.0
    warmup: int = 0
    clip: float = 0.0
    ema: float = 0.0
    vary_exposure: float = 0.0
    whole_scenes: float = 0.0
    smooth_scenes: float = 0.0
    whole_prompts: float = 0.0
    shuffle_prompts: float = 0.0
    skies: float = 0.0
    tints: float = 0.0
    camera: float = 0.0
    night: float = 0.0
    lit: float = 0.0
    even: float = 0.0
    retakes: int = 1
    holdout: float = 0.03
    keep_best: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        least = {"steps": 1, "batch": 1, "crop": SMALLEST_CROP, "edge_scales": 1, "retakes": 1}
        for name, value in vars(self).items():
            if not least.get(name, 0) <= value < math.inf:
                raise ValueError(f"{flag(name)} must be at least {least.get(name, 0)}, got {value}")
            if value > 1 and name in SHARES:
                raise ValueError(f"{flag(name)} must be at most 1, got {value}")
            if value >= 1 and name in ("ema", "holdout"):
                raise ValueError(f"{flag(name)} must be below 1, got {value}")
        if round(sum(getattr(self, name) for name in RETAKES), 6) > 1:
            raise ValueError(f"{', '.join(map(flag, RETAKES))} must add up to at most 1")
        if self.edge_scales > most_edge_scales(self.crop):
            raise ValueError(f"--edge-scales {self.edge_scales} is too many for --crop {self.crop}")

    def learning_rate(self, step: int) -> float:
        """For the step after `step` others."""
        cosine = self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * step / self.steps)) / 2
        return cosine * min(1, (step + 1) / (self.warmup + 1))


def most_edge_scales(crop: int) -> int:
    return int(math.log(max(crop // 2, 1), EDGE_STEP)) + 1


def combined(defaults: dict[str, Any], given: dict[str, Any]) -> Recipe:
    """A named recipe with the user's changes. It takes fewer scales of edges if the crop has no room for its own."""
    both = defaults | given
    scales = min(both.get("edge_scales", 1), most_edge_scales(both.get("crop", Recipe.crop)))
    both |= {"edge_scales": scales} | given
    return Recipe(**both)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
