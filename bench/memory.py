"""Measures a call's memory, and the device's copy bandwidth."""

import itertools

import torch

from pixie_fast.tuning.timing import Call, percentiles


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
