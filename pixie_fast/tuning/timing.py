"""Times one call."""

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
