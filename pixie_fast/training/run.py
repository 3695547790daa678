"""The training loop."""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

from ..core import devices
from ..evaluation.perceptual import random_lpips
from ..model import PixIE
from ..model.trial import checked_backend
from . import folder, plan, processes, replay, samples, stopping
from .batches import Batch, Batches, Tensors
from .ledger import Ledger
from .loss import Loss
from .monitor import CURVE_STEPS, Monitor, curves_in
from .prompts import Prompts
from .recipe import Recipe
from .state import State
from .step import Step, Work

VALIDATE_EVERY = 2000
CANDIDATES = 4  # the fewest validations from which `keep_best` chooses, beside that of the first weights


@dataclass(frozen=True)
class Operation:
    """How a run is carried out. These may change when it resumes."""

    save_minutes: float
    validate_every: int | None = None
    until: int | None = None
    device: str | None = None
    bf16: bool | None = None
    workers: int | None = None


class Outcome(NamedTuple):
    step: int
    recipe: Recipe
    first_psnr: float | None  # on validation, as the next
    best_psnr: float
    signal: int  # that stopped the run, or 0


def make_repeatable() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def default_workers(device: torch.device) -> int:
    """A CPU that trains has no core to spare, and takes far longer over a step than over its pictures."""
    share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else max(1, min(14, share - 2))


def validation_interval(recipe: Recipe) -> int:
    return min(VALIDATE_EVERY, -(-recipe.steps // CANDIDATES)) if recipe.keep_best else VALIDATE_EVERY


def first_model(request: plan.Request, planned: plan.Plan) -> PixIE:
    torch.manual_seed(planned.recipe.seed)
    if request.init is None:
        return PixIE(**planned.arguments)
    model = PixIE.from_pretrained(request.init, **planned.arguments)
    if model.native_pixels is not None:
        model.native_pixels = max(model.native_pixels, planned.data.usual_pixels)
    return model


def train(request: plan.Request, run: Path, how: Operation) -> Outcome:
    """Starts or resumes the run in the folder `run`."""
    device, stop = devices.choose(how.device), stopping.Request()
    with ExitStack() as stack:
        group = stack.enter_context(processes.join(device))
        planned = plan.make(request, run, group.first(folder.stored_settings(run) if group.rank == 0 else {}))
        recipe, (training, validation, *_) = planned.recipe, planned.data
        if recipe.batch % group.size:
            raise ValueError(f"--batch {recipe.batch} cannot be shared equally among {group.size} processes")
        every = how.validate_every or validation_interval(recipe)
        make_repeatable()
        model = first_model(request, planned)
        if model.config.uses_tokens and model.encoder is None:
            raise ValueError(f"{request.init} has no encoder to make its prompts: name one with --encoder")
        state, loss, monitor = State(model.to(device).train(), recipe), Loss(recipe).to(device), None
        if group.rank == 0:
            stack.enter_context(folder.claim(run, planned.settings | asdict(model.config)))
            state.owes_validation = request.init is not None and bool(validation)
            folder.restore(run, state)
            print(
                f"Training on {len(training)} pairs and validating on {len(validation)}, from step {state.step} of "
                f"the recipe {planned.settings['recipe']}"
            )
            curves = stack.enter_context(curves_in(run / "logs", int(state.step) + 1))
            monitor = Monitor(run, state, curves, validation, every, how.save_minutes, stop)
            stack.enter_context(closing(monitor)).catch_up()
        group.share(state.tensors().values())

        steps = range(int(state.step), min(how.until or recipe.steps, recipe.steps))
        workers = default_workers(device) if how.workers is None else how.workers
        shares = samples.shares(steps, recipe.batch, group.rank, group.size)
        batches, prompts = Batches(samples.Samples(training, recipe), model.encoder), None
        if model.encoder is not None and batches.grid is not None:
            prompts = Prompts(model.encoder, batches, device)
        loader = DataLoader(batches, None, sampler=shares, num_workers=workers, pin_memory=device.type == "cuda")
        step = Step(state, group.wrap(model), loss, prompts, devices.has_bf16(device) if how.bf16 is None else how.bf16)
        with step.casting():
            stack.enter_context(checked_backend(model, True, random_lpips if recipe.lpips else None))
        work: Work = replay.Replayed(step.work, state) if group.size == 1 and replay.is_possible(device) else step.work
        with stop.listening(), stopping.loading(loader) as loaded:
            take_steps(lambda batch: work(step.begin(batch)), steps, loaded, every, monitor, group, stop)
        return Outcome(int(state.step), recipe, state.first_psnr, float(state.best_psnr), stop.signal)


def take_steps(
    take: Callable[[Batch], Tensors], steps: range, batches: Iterable[Batch], validate_every: int,
    monitor: Monitor | None, group: processes.Processes, stop: stopping.Request,
) -> None:  # fmt: skip
    """The host waits for the device only to log, validate or save."""
    ledger = Ledger()

    def read(check: bool) -> None:
        entries = ledger.read()
        if monitor is not None:
            monitor.report(entries)
        if check:
            ledger.check()

    for done, batch in zip(steps, batches, strict=True):
        ledger.add(step := done + 1, take(batch))
        if monitor is not None:
            monitor.bar.update()
        all_read = step % CURVE_STEPS == 0 or step % validate_every == 0 or step == steps.stop
        if all_read or (monitor is not None and monitor.is_save_due()):
            read(check=all_read)  # so that the processes stop together
            if monitor is not None:
                monitor.after_step(ledger.skipped > 0, last=step == steps.stop)
        if (all_read or group.is_free_to_ask) and group.any(bool(stop.signal)):
            stop.make(signal.SIGTERM)  # if only another process had one
            read(check=True)
            if monitor is not None:
                monitor.before_stop()
            return
