"""The training loop."""

import os
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..core import devices
from ..data import pairs
from ..model import PixIE
from ..model.trial import checked_backend
from . import folder, processes, samples, scenes
from .loss import Loss
from .monitor import Monitor
from .prompts import Prompts
from .recipe import Recipe
from .state import State

MOST_SKIPPED = 20  # steps in a row


@dataclass(frozen=True)
class Operation:
    """How a run is carried out. These may change when it resumes."""

    validate_every: int
    save_minutes: float
    until: int | None = None
    device: str | None = None
    bf16: bool | None = None
    workers: int | None = None


def make_repeatable() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def default_workers(device: torch.device) -> int:
    """A CPU that trains has no core to spare, and takes far longer over a step than over its pictures."""
    share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else max(1, min(14, share - 2))


def train(
    data: Path, targets: Path | None, run: Path, recipe: Recipe, arguments: dict[str, Any], init: str | None,
    how: Operation,
) -> int:  # fmt: skip
    """Starts or resumes the run in the folder `run`, and returns the step that it reached."""
    device = devices.choose(how.device)
    if not (found := pairs.find(data, "train", targets)):
        raise ValueError(f"{data} has no folders of pairs, such as low and high. Name the targets with --targets")
    with ExitStack() as stack:
        group = stack.enter_context(processes.join(device))
        if recipe.batch % group.size:
            raise ValueError(f"--batch {recipe.batch} cannot be shared equally among {group.size} processes")
        training, validation, fingerprint = scenes.prepare(found, recipe)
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
            monitor = stack.enter_context(
                closing(Monitor(run, state, validation, how.validate_every, how.save_minutes))
            )
        group.share(state.tensors().values())

        steps = range(int(state.step), min(how.until or recipe.steps, recipe.steps))
        workers = default_workers(device) if how.workers is None else how.workers
        shares = samples.shares(steps, recipe.batch, group.rank, group.size)
        crops = samples.Samples(training, recipe)
        batches = DataLoader(crops, batch_sampler=shares, num_workers=workers, pin_memory=device.type == "cuda")
        prompts = Prompts(model, crops)
        wrapped, bf16, skipped = group.wrap(model), devices.has_bf16(device) if how.bf16 is None else how.bf16, 0
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            stack.enter_context(checked_backend(model, backward=True))
        for numbers, batch in zip(shares, batches, strict=True):
            low, target = (x.to(device, non_blocking=True) for x in batch)
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                losses = loss(wrapped(low, prompts(low, numbers)), target)
            # A loss that is not finite makes every gradient NaN, so that all processes skip the step together.
            losses["total"].backward(1 + 0 * losses["total"].detach())
            skipped = 0 if state.advance() else skipped + 1
            if skipped == MOST_SKIPPED:
                raise FloatingPointError(
                    f"The loss was not finite for {skipped} steps, up to {state.step}. The last checkpoint is unchanged"
                )
            if monitor is not None:
                monitor.after_step(None if skipped else losses, last=int(state.step) == steps.stop)
        return int(state.step)
