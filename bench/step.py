"""The whole step of `pixie-fast train` with the default recipe: encoder, model, L1 and LPIPS, backward and Adam."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pixie_fast.training import replay
from pixie_fast.training.batches import Batch
from pixie_fast.training.loss import Loss
from pixie_fast.training.recipe import Recipe
from pixie_fast.training.run import make_repeatable
from pixie_fast.training.state import State
from pixie_fast.training.step import Step, Work


@contextmanager
def repeatable() -> Iterator[None]:
    """As `train` runs. It costs time, so no baseline is held to it."""
    was_on, benchmark = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    make_repeatable()
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = benchmark


class Training:
    """On one batch that is already on the device. `prepare` gets the model and the loss, and may compile them."""

    def __init__(self, model: Any, prepare: Callable[[nn.Module], Any], image: Tensor, bf16: bool) -> None:
        recipe = Recipe()
        loss = Loss(recipe, pretrained=False).to(image.device)
        self.step = Step(State(model, recipe), prepare(model), prepare(loss), None, bf16)
        self.batch = Batch({"low": image, "target": torch.rand_like(image)})

    def call(self, graphs: bool) -> Callable[[], object]:
        """A warm call that takes one step."""
        work: Work = self.step.work
        for _ in range(2):
            inputs = self.step.begin(self.batch)
            results = replay.warm_up(work, inputs) if graphs else work(inputs)
        if results["skipped"]:
            raise FloatingPointError("the step is not finite, so the optimizer has no work")
        work = replay.record(work, inputs) if graphs else work
        return lambda: work(self.step.begin(self.batch))
