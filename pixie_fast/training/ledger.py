"""Each step's losses, and whether it was skipped. They stay on the device until they are read."""

from typing import NamedTuple

import torch
from torch import Tensor

from .batches import Tensors

MOST_SKIPPED = 20  # steps in a row


class Entry(NamedTuple):
    step: int
    losses: dict[str, float] | None  # None if the step was skipped


class Ledger:
    def __init__(self) -> None:
        self.unread: dict[int, Tensor] = {}
        self.names: list[str] = []
        self.skipped, self.latest = 0, 0  # how many in a row, up to which step

    def add(self, step: int, results: Tensors) -> None:
        self.names, self.unread[step] = list(results), torch.stack(list(results.values()))

    def read(self) -> list[Entry]:
        """Waits for the device. No step counts after `MOST_SKIPPED` in a row, so when they are read changes nothing."""
        rows, entries = torch.stack(list(self.unread.values())).tolist() if self.unread else [], []
        for step, row in zip(self.unread, rows, strict=True):
            if self.skipped < MOST_SKIPPED:
                losses = dict(zip(self.names, row, strict=True))
                self.skipped, self.latest = self.skipped + 1 if losses.pop("skipped") else 0, step
                entries.append(Entry(step, None if self.skipped else losses))
        self.unread.clear()
        return entries

    def check(self) -> None:
        """Stops the run if too many of the steps that were read were skipped."""
        if self.skipped == MOST_SKIPPED:
            raise FloatingPointError(
                f"The loss was not finite for {MOST_SKIPPED} steps, up to {self.latest}. "
                "The last checkpoint is unchanged"
            )
