"""The training loop."""

import os
import signal
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ..core import devices
from ..data import pairs
from ..evaluation.perceptual import random_lpips
from ..model import PixIE
from ..model.trial import checked_backend
from . import earlier, folder, processes, replay, samples, scenes, stopping
from .batches import Batch, Batches, Tensors
from .ledger import Ledger
from .loss import Loss
from .monitor import CURVE_STEPS, Monitor, curves_in
from .prompts import Prompts
from .recipe import Recipe
from .state import State
from .step import Step, Work


@dataclass(frozen=True)
class Operation:
    """How a run is carried out. These may change when it resumes."""

    validate_every: int
    save_minutes: float
    until: int | None = None
    device: str | None = None
    bf16: bool | None = None
    workers: int | None = None


class Outcome(NamedTuple):
    step: int
    signal: int  # that stopped the run, or 0


def make_repeatable() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def default_workers(device: torch.device) -> int:
    """A CPU that trains has no core to spare, and takes far longer over a step than over its pictures."""
    share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else max(1, min(14, share - 2))


def data_of_run(data: Path, targets: Path | None, run: Path, recipe: Recipe, group: processes.Processes) -> scenes.Data:
    """The training split; or the pairs that an earlier release chose, if the run began with those."""
    stored = folder.fingerprint(run) if group.rank == 0 else None
    found: list[pairs.Pair] = []

    def as_it_began() -> scenes.Data | None:
        try:
            before = earlier.find(data, targets) if group.any(stored is not None) else []
            prepared = scenes.prepare(before, recipe, whole=False) if before else None
        except (OSError, ValueError):
            return None
        if prepared is None or not group.any(prepared.fingerprint == stored):
            return None
        if {pair.low for pair in before} != {pair.low for pair in found}:
            warnings.warn(
                f"{run} goes on with the {len(before)} pairs that an earlier release chose. A new run would "
                "take others, so check that these hold no test pictures",
                stacklevel=1,
            )
        return prepared

    try:
        if not (found := pairs.find(data, "train", targets)):
            raise ValueError(f"{data} has no folders of pairs, such as low and high. Name the targets with --targets")
        prepared = scenes.prepare(found, recipe)
    except ValueError:
        if (kept := as_it_began()) is None:
            raise
        return kept
    return (group.any(stored not in (None, prepared.fingerprint)) and as_it_began()) or prepared


def train(
    data: Path, targets: Path | None, run: Path, recipe: Recipe, arguments: dict[str, Any], init: str | None,
    how: Operation,
) -> Outcome:  # fmt: skip
    """Starts or resumes the run in the folder `run`."""
    device, stop = devices.choose(how.device), stopping.Request()
    with ExitStack() as stack:
        group = stack.enter_context(processes.join(device))
        if recipe.batch % group.size:
            raise ValueError(f"--batch {recipe.batch} cannot be shared equally among {group.size} processes")
        training, validation, fingerprint = data_of_run(data, targets, run, recipe, group)
        make_repeatable()
        torch.manual_seed(recipe.seed)
        model = PixIE(**arguments) if init is None else PixIE.from_pretrained(init, **arguments)
        if model.config.uses_tokens and model.encoder is None:
            raise ValueError(f"{init} has no encoder to make its prompts: name one with --encoder")
        state, loss, monitor = State(model.to(device).train(), recipe), Loss(recipe).to(device), None
        if group.rank == 0:
            settings = {**asdict(recipe), **asdict(model.config), "init": init, "data": fingerprint}
            stack.enter_context(folder.claim(run, settings))
            folder.restore(run, state)
            print(f"Training on {len(training)} pairs and validating on {len(validation)}, from step {state.step}")
            curves = stack.enter_context(curves_in(run / "logs", int(state.step) + 1))
            monitor = Monitor(run, state, curves, validation, how.validate_every, how.save_minutes, stop)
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
            take_steps(lambda batch: work(step.begin(batch)), steps, loaded, how.validate_every, monitor, group, stop)
        return Outcome(int(state.step), stop.signal)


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
