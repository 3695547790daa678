"""Replays a training step as a CUDA graph. Launching it from Python takes longer than running it."""

import gc
import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..core.graphs import capture, capture_stream
from .batches import Tensors
from .state import State
from .step import Work


def is_possible(device: torch.device) -> bool:
    return device.type == "cuda"


def warm_up(work: Work, inputs: Tensors) -> Tensors:
    """A direct call on the stream of a capture, since autograd's nodes and cuBLAS's workspaces keep to their stream."""
    gc.collect()  # a dead graph must not be freed during the capture
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream(torch.cuda.current_device())):
        results = work(inputs)
    torch.cuda.synchronize()
    return results


def record(work: Work, inputs: Tensors) -> Work:
    """`work` as a graph, after `warm_up`. Each call overwrites the results of the last."""
    fixed = {name: torch.zeros_like(x) for name, x in inputs.items()}
    torch.cuda.empty_cache()  # a graph has a pool of its own, and nothing can be freed while it is captured
    replay, results = capture(lambda: work(fixed))

    def replayed(inputs: Tensors) -> Tensors:
        for name, x in inputs.items():
            fixed[name].copy_(x)
        replay()
        return results

    return replayed


def assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for x, value in zip(tensors, values, strict=True):
        x.copy_(value)


def are_equal(tensors: Iterable[Tensor], others: Iterable[Tensor]) -> bool:
    return all(torch.equal(x, other) for x, other in zip(tensors, others, strict=True))


class Replayed:
    """`work`, from a graph if that repeats a direct step bit for bit. So the choice never changes a run's result."""

    def __init__(self, work: Work, state: State) -> None:
        self.work, self.state = work, state
        self.chosen: Work | None = None

    def __call__(self, inputs: Tensors) -> Tensors:
        return self.choose(inputs) if self.chosen is None else self.chosen(inputs)

    def choose(self, inputs: Tensors) -> Tensors:
        """Takes this step in both ways from the same state, and keeps the direct one's results."""
        live = list(self.state.tensors().values())
        before = [x.clone() for x in live]
        results = warm_up(self.work, inputs)
        if results["skipped"]:  # it changed nothing, so it can prove nothing
            return results
        after = [x.clone() for x in live]
        try:
            replayed = record(self.work, inputs)
            assign(live, before)
            if are_equal([*replayed(inputs).values(), *live], [*results.values(), *after]):
                self.chosen = replayed
                return results
            fault = "its replay differs from a direct step"
        except RuntimeError as error:
            fault = str(error.__context__ or error).partition("\n")[0]  # ending a broken capture fails in its turn
        warnings.warn(f"train goes on without a CUDA graph, which is slower: {fault}", stacklevel=1)
        self.chosen = self.work
        self.state.model.zero_grad()
        assign(live, after)
        return results
