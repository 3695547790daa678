"""Sizes under `torch.export`, which turns every test of a size into a limit on the program's inputs."""

import math
from typing import Any

import torch


def is_symbolic(size: int) -> bool:
    """A sum of sizes is, if any of them is."""
    return isinstance(size, torch.SymInt)


def opaque(size: Any) -> Any:
    """The same size, of which the exporter knows only that it is positive. It then assumes nothing else."""
    if is_symbolic(size):
        size = torch.full((1,), size).sum().item()
        torch._check(size >= 1)
    return size


def whole_root(number: Any) -> Any:
    """ONNX has no square root of a size, only of a tensor."""
    return torch.full((1,), number).sqrt().long().sum().item() if is_symbolic(number) else int(math.sqrt(number))
