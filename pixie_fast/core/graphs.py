"""CUDA graph capture."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


@functools.cache
def capture_stream(index: int) -> torch.cuda.Stream:
    """torch hands out its streams in turn, so one of ordinary priority might be another thread's too."""
    return torch.cuda.Stream(index, priority=-1)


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
