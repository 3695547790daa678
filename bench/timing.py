"""Times one call, and measures its memory and the device's copy bandwidth."""

import itertools
import time
from collections.abc import Callable

import numpy as np
import torch

Call = Callable[[], object]


def seconds(call: Call, device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    begin.record()
    call()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1000


def percentiles(call: Call, device: torch.device, duration: float) -> list[float]:
    """The 20th, 50th and 80th percentile of a warm call's seconds, over three samples or more if under a minute."""
    once = max(seconds(call, device), 1e-6)
    repeats = max(1, int(0.002 / once))  # short calls run back to back, so that the timer's own cost vanishes

    def repeated() -> None:
        for _ in range(repeats):
            call()

    samples = [once] if once > 5 else []
    count = 1 if once > 60 else max(3, min(200, int(duration / once / repeats)))
    samples += [seconds(repeated, device) / repeats for _ in range(count - len(samples))]
    return np.percentile(samples, [20, 50, 80]).tolist()


def as_graph(call: Call) -> Call:
    """`call` as the replay of a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that torch allocates at once during `call`, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes), default=0)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second by a copy far larger than any cache."""
    source = torch.ones(1 << 28 if device.type == "cuda" else 1 << 26, device=device)
    target = source.clone()
    return 2 * source.nbytes / percentiles(lambda: target.copy_(source), device, 0.3)[1]
