"""Everything that decides a run's weights, apart from its data and the model's arguments."""

import math
from dataclasses import dataclass

EDGE_STEP = 4  # from one scale of edges to the next
SHARES = (
    "gt_mean", "vary_exposure", "whole_scenes", "smooth_scenes", "whole_prompts", "shuffle_prompts", "skies", "tints"
)  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's. The batch size, which it does not give, is ours."""

    steps: int = 120_000
    batch: int = 8
    crop: int = 256
    lr: float = 3e-4
    final_lr: float = 1e-7
    lpips: float = 0.1
    ssim: float = 0.0
    edges: float = 0.0
    edge_scales: int = 1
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
    holdout: float = 0.03
    seed: int = 0

    def __post_init__(self) -> None:
        least = {"steps": 1, "batch": 1, "crop": 16, "edge_scales": 1}
        for name, value in vars(self).items():
            if not least.get(name, 0) <= value < math.inf:
                raise ValueError(f"{flag(name)} must be at least {least.get(name, 0)}, got {value}")
            if value > 1 and name in SHARES:
                raise ValueError(f"{flag(name)} must be at most 1, got {value}")
            if value >= 1 and name in ("ema", "holdout"):
                raise ValueError(f"{flag(name)} must be below 1, got {value}")
        if self.edge_scales > math.log(self.crop // 2, EDGE_STEP) + 1:
            raise ValueError(f"--edge-scales {self.edge_scales} is too many for --crop {self.crop}")

    def learning_rate(self, step: int) -> float:
        """For the step after `step` others."""
        cosine = self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * step / self.steps)) / 2
        return cosine * min(1, (step + 1) / (self.warmup + 1))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
