"""CUDA graph capture, and branches within a graph."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


@functools.cache
def capture_stream(index: int) -> torch.cuda.Stream:
    """torch hands out its streams in turn, so one of ordinary priority might be another thread's too."""
    return torch.cuda.Stream(index, priority=-1)


@functools.cache
def branch_stream(trunk: torch.cuda.Stream, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(trunk.device, priority=-1)


def capture(call: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
    """A function that replays `call` on the current device, and the result that it fills.

    This thread must have made the call before. Other threads may go on using the GPU.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(capture_stream(torch.cuda.current_device())):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = call()
        finally:
            graph.capture_end()
    return graph.replay, result


def can_branch(x: Tensor) -> bool:
    """Whether inference on `x` is being captured. Outside a graph, the host is too slow to feed a second stream."""
    return x.is_cuda and not torch.is_grad_enabled() and torch.cuda.is_current_stream_capturing()


def in_branches(calls: Sequence[Callable[[], Result]], inputs: Iterable[Tensor | None]) -> list[Result]:
    """Makes independent calls on a stream each, so that small kernels share the GPU. They read only `inputs`."""
    trunk, held, results = torch.cuda.current_stream(), list(inputs), []
    branches = [branch_stream(trunk, number) for number in range(1, len(calls))]
    for branch in branches:
        branch.wait_stream(trunk)
    try:
        for stream, call in zip([trunk, *branches], calls, strict=True):
            with torch.cuda.stream(stream):
                results.append(call())
    finally:
        for branch in branches:
            trunk.wait_stream(branch)
    del held  # only now may another stream reuse their memory
    return results
