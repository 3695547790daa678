"""The search for launch settings. It changes one thing at a time, and times the whole block after each change."""

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
from triton.errors import TritonError

from ..core.graphs import capture
from ..data.files import staged
from ..kernels import configs, tuned
from ..kernels.common import launch
from ..kernels.configs import Key, Settings
from ..reference.model import SCALES
from . import blocks, parity, timing
from .blocks import Case

WIDTH = 32
PARITY_SIZE = (2, 48, 144)  # past a tile's edge on both axes; the float64 reference is too slow at the timed sizes
LEAST_GAIN = 1.01  # of a whole block; less may be noise
ROUNDS = 3


class Workload(NamedTuple):
    """A block as a model of this `width` has it at `scale`, in one precision and direction."""

    block: str
    scale: int
    dtype: torch.dtype
    backward: bool
    width: int = WIDTH

    def __str__(self) -> str:
        direction = "forward and backward" if self.backward else "forward"
        return (
            f"{self.block}, {self.width << self.scale} channels, {str(self.dtype).removeprefix('torch.')}, {direction}"
        )

    @property
    def size(self) -> tuple[int, int, int]:
        batch, height, width = (8, 256, 256) if self.backward else (1, 1088, 1920)
        return batch, height >> self.scale, width >> self.scale

    @property
    def mode(self) -> parity.Mode:
        return next(mode for mode in parity.MODES.values() if mode.dtype == self.dtype)

    def case(self, size: tuple[int, int, int], device: torch.device) -> Case:
        heads = {"heads": 1 << self.scale} if self.block == "denoising_block" else {}
        with device:
            return getattr(blocks, self.block)(*size, self.width << self.scale, **heads).to(self.dtype)


class Finding(NamedTuple):
    workload: Workload
    before: float  # seconds
    after: float
    changes: tuned.Table


PASSES = (torch.float16, False), (torch.bfloat16, False), (torch.bfloat16, True)  # those of `enhance` and `train`
WORKLOADS = [
    Workload(block, scale, dtype, backward)
    for dtype, backward in PASSES
    for scale in range(SCALES)
    for block in ("denoising_block", "dppb")
]
RESTORMER = [  # 96 channels in one head, which are most of its time, then the other levels
    Workload("denoising_block", scale, dtype, backward, width)
    for dtype, backward in PASSES
    for width, scale in ((96, 0), (48, 0), (48, 2), (48, 3))
]


def as_call(case: Case, backward: bool) -> timing.Call:
    module, inputs = case.fast(), [x.requires_grad_(backward) for x in case.inputs.values()]

    def call() -> None:
        with torch.set_grad_enabled(backward):
            out = module(*inputs)
        if backward:
            torch.autograd.grad(out, [*inputs, *module.parameters()], out.detach())

    return call


def seconds(call: timing.Call, device: torch.device) -> float:
    call()
    return timing.percentiles(capture(call)[0], device, 0.02)[1]


@contextmanager
def compiling() -> Iterator[set[Key]]:
    """Inside, kernels are compiled on all cores, and not run. It lists their keys. A launch reports what fails here."""
    with (
        torch.autograd.set_multithreading_enabled(False),  # the next is for this thread only
        ThreadPoolExecutor() as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
        launch.rehearsal() as keys,
    ):
        yield keys


@contextmanager
def trying(table: tuned.Table, key: Key, settings: Settings) -> Iterator[None]:
    previous = dict(table)
    table[key] = settings
    try:
        yield
    finally:
        table.clear()
        table.update(previous)


def has_parity(workload: Workload, device: torch.device) -> bool:
    try:
        parity.check(workload.case(PARITY_SIZE, device), workload.mode, backward=workload.backward)
    except (AssertionError, TritonError):
        return False
    return True


def improve(workload: Workload, call: timing.Call, key: Key, device: torch.device, deadline: float) -> bool:
    """Makes the best move of one kernel's settings that has parity, if any gains. Returns whether one did."""
    table, default = tuned.of(device), configs.defaults(key, launch.family(device))
    now = default | table.get(key, {})
    moved = [now | move for move in configs.MOVES[key.kernel] if move.keys() <= now.keys() and now | move != now]
    candidates = [{name: value for name, value in new.items() if value != default[name]} for new in moved]
    with compiling():
        for settings in candidates:
            with trying(table, key, settings):
                call()
    times = []
    for settings in candidates:
        if time.monotonic() < deadline:
            with trying(table, key, settings):
                try:
                    times.append((seconds(call, device), settings))
                except (TritonError, RuntimeError) as error:  # it does not compile, or does not fit
                    if isinstance(error, torch.AcceleratorError):
                        raise
    to_beat = seconds(call, device) / LEAST_GAIN
    for _, settings in sorted((pair for pair in times if pair[0] < to_beat), key=lambda pair: pair[0]):
        with trying(table, key, settings):
            passed = has_parity(workload, device)
        if passed:
            table[key] = settings
            return True
    return False


def tune(
    device: torch.device, limit: float, workloads: list[Workload] = WORKLOADS, done: Callable[[float], object] = float
) -> list[Finding]:
    """Searches for about `limit` seconds, from the stored settings on, and stores the best after each workload.

    `done` is told of progress, in workloads. Each has an equal share of the time that is left.
    """
    end, table, findings = time.monotonic() + limit, tuned.of(device), []
    owners: dict[Key, Workload] = {}
    for index, workload in enumerate(workloads):
        if (left := end - time.monotonic()) <= 0:
            break
        deadline, previous = time.monotonic() + left / (len(workloads) - index), dict(table)
        call = as_call(workload.case(workload.size, device), workload.backward)
        with compiling() as used:
            call()
        keys = [key for name in configs.MOVES for key in sorted(used) if key.kernel == name and key not in owners]
        owners |= dict.fromkeys(keys, workload)
        if not has_parity(workload, device):
            raise ValueError(f"On this GPU the kernels are wrong or fail to launch, so tuning stops at: {workload}")
        before, step = seconds(call, device), functools.partial(improve, workload, call)
        for _ in range(ROUNDS):
            keys = [key for key in keys if time.monotonic() < deadline and step(key, device, deadline)]
        changes = {key: settings for key, settings in table.items() if settings != previous.get(key, {})}
        findings.append(Finding(workload, before, seconds(call, device), changes))
        with staged(tuned.path(device)) as path:
            path.write_text(tuned.dumps(table, device))
        done(1)
    return findings
