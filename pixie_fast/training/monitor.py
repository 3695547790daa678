"""What the first process does between steps: progress, curves, validation and checkpoints."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ..data.pairs import Pair
from ..evaluation.metrics import FullReference, average, enhanced
from . import folder
from .ledger import Entry
from .state import State
from .stopping import Request

CURVE_STEPS = 20
PICTURES = 4


@contextmanager
def curves_in(logs: Path, first_step: int) -> Iterator[SummaryWriter]:
    """TensorBoard's thread prints a traceback for a failed write, which the writer's next call raises anyway."""

    def quiet(failure: threading.ExceptHookArgs) -> None:
        if not (isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
            hook(failure)

    hook, threading.excepthook = threading.excepthook, quiet
    try:
        with folder.writing(logs):
            curves = SummaryWriter(logs, purge_step=first_step)
        try:
            yield curves
        finally:
            with folder.writing(logs):
                curves.close()
    finally:
        threading.excepthook = hook


class Monitor:
    def __init__(
        self, run: Path, state: State, curves: SummaryWriter, validation: Sequence[Pair], validate_every: int,
        save_minutes: float, stop: Request,
    ) -> None:  # fmt: skip
        self.run, self.state, self.curves, self.validation, self.stop = run, state, curves, validation, stop
        self.validate_every, self.save_seconds, self.saved_at = validate_every, 60 * save_minutes, time.monotonic()
        self.saved_step = int(state.step)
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

    def catch_up(self) -> None:
        """With the validation of the first weights, or one that a stop cut short."""
        if self.state.owes_validation:
            self.validate(int(self.state.step))
            self.save()

    def draw_losses(self, step: int) -> None:
        means = average(self.losses)
        self.losses.clear()
        for name, value in means.items():
            self.curves.add_scalar(f"loss/{name}", value, step)
        self.curves.add_scalar("learning_rate", self.state.recipe.learning_rate(step - 1), step)
        self.bar.set_postfix(loss=f"{means['total']:.4f}")

    def validate(self, step: int) -> bool:
        """Returns whether these weights are the best so far. If the last are not, `keep_best` replaces them."""
        device = self.state.device
        score, rows = FullReference(device, lpips=False), []
        for index, pair in enumerate(self.validation):
            if self.stop.signal:  # a scheduler waits only seconds
                self.state.owes_validation = True
                return False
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
        means, self.state.owes_validation = average(rows), False
        for name, value in means.items():
            self.curves.add_scalar(f"validation/{name}", value, step)
        self.bar.write(
            f"Step {step}: validation PSNR {means['psnr']:.2f}, SSIM {means['ssim']:.3f}, "
            f"GT-mean PSNR {means['gt_mean_psnr']:.2f}"
        )
        if step == 0:
            self.state.first_psnr = means["psnr"]
        if is_best := bool(means["psnr"] > self.state.best_psnr and self.state.is_finite()):
            self.state.best_psnr.fill_(means["psnr"])
            folder.publish(self.run / "best", self.state)
        elif self.state.recipe.keep_best and step == self.state.recipe.steps and (self.run / "best").exists():
            folder.return_to_best(self.run, self.state)
        return is_best

    def save(self) -> None:
        folder.save(self.run, self.state)
        self.saved_at, self.saved_step = time.monotonic(), int(self.state.step)
        self.curves.flush()

    def before_stop(self) -> None:
        if self.saved_step != int(self.state.step):
            self.save()

    def close(self) -> None:
        self.bar.close()
