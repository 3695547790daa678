"""What the first process does between steps: progress, curves, validation and checkpoints."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ..data.pairs import Pair
from ..evaluation.metrics import FullReference, average, enhanced
from . import folder
from .ledger import Entry
from .state import State

CURVE_STEPS = 20
PICTURES = 4


class Monitor:
    def __init__(
        self, run: Path, state: State, validation: Sequence[Pair], validate_every: int, save_minutes: float
    ) -> None:
        self.run, self.state, self.validation = run, state, validation
        self.validate_every, self.save_seconds, self.saved_at = validate_every, 60 * save_minutes, time.monotonic()
        self.curves = SummaryWriter(run / "logs", purge_step=int(state.step) + 1)
        self.bar = tqdm(total=state.recipe.steps, initial=int(state.step), unit="step", disable=None)
        self.losses: list[dict[str, float]] = []

    def is_save_due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.save_seconds

    def report(self, entries: Sequence[Entry]) -> None:
        for step, losses in entries:
            if losses is None:
                self.bar.write(f"Step {step} was skipped: its loss or gradient is not finite")
            else:
                self.losses.append(losses)

    def after_step(self, skipped: bool, last: bool) -> None:
        """Once every step up to this one has been reported."""
        step = int(self.state.step)
        if self.losses and (step % CURVE_STEPS == 0 or last):
            self.draw_losses(step)
        due = self.validation and (step % self.validate_every == 0 or step == self.state.recipe.steps)
        is_best = due and self.validate(step)  # a resumed run has to know of it
        if is_best or last or (not skipped and self.is_save_due()):
            self.save()

    def draw_losses(self, step: int) -> None:
        means = average(self.losses)
        self.losses.clear()
        for name, value in means.items():
            self.curves.add_scalar(f"loss/{name}", value, step)
        self.curves.add_scalar("learning_rate", self.state.recipe.learning_rate(step - 1), step)
        self.bar.set_postfix(loss=f"{means['total']:.4f}")

    def validate(self, step: int) -> bool:
        """Returns whether these weights are the best so far."""
        device = self.state.device
        score, rows = FullReference(device, lpips=False), []
        for index, pair in enumerate(self.validation):
            low, target = pair.read()
            try:
                output = enhanced(self.state.published, low, device)
            except FloatingPointError as error:
                raise FloatingPointError(
                    f"Training diverged by step {step}: for {pair.low}, {error}. The last checkpoint is unchanged"
                ) from error
            rows.append(score(output, target))
            if index < PICTURES:
                self.curves.add_image(f"validation/{index}", np.hstack([low, output, target]), step, dataformats="HWC")
        means = average(rows)
        for name, value in means.items():
            self.curves.add_scalar(f"validation/{name}", value, step)
        self.bar.write(
            f"Step {step}: validation PSNR {means['psnr']:.2f}, SSIM {means['ssim']:.3f}, "
            f"GT-mean PSNR {means['gt_mean_psnr']:.2f}"
        )
        if is_best := bool(means["psnr"] > self.state.best_psnr and self.state.is_finite()):
            self.state.best_psnr.fill_(means["psnr"])
            self.state.published.save_pretrained(self.run / "best")
        return is_best

    def save(self) -> None:
        self.curves.flush()
        folder.save(self.run, self.state)
        self.saved_at = time.monotonic()

    def close(self) -> None:
        self.bar.close()
        self.curves.close()
