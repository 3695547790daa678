"""Sweeps the kernels' launch settings on a GPU. It reports the best, and changes nothing."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from triton.errors import TritonError
from triton.runtime.jit import KernelInterface

from pixie_fast.kernels.common import launch as launching

from . import compiler, timing
from .cases import Case
from .measure import PARITY_SIZE, Settings, build
from .parity import MODES, check, evaluate
from .traffic import Launch

Change = dict[str, int]
BLOCKS = [(name, scale) for scale in range(3) for name in ("denoising_block", "dppb")]
OWN_HIDDEN_LOOP = ("dppb_ffn_kernel", "gdfn_fwd_kernel")  # no grid or buffer depends on their BLOCK_H
SUM_PROGRAMS = (256, 512, 1024, 2048)
LEAST_GAIN = 1.03  # less may be noise


def identity(launch: Launch) -> str:
    """The same for two launches of one compiled kernel, whatever the image's size."""
    return f"{launch.name} {sorted(launch.settings.items())} {[x is None for x in launch.args]}"


def changes(launch: Launch) -> list[Change]:
    """One setting at a time, of those that leave the grid and the buffers valid."""
    now = {"num_warps": 4, "num_stages": 3} | launch.settings  # Triton's defaults
    values = {"num_warps": (2, 4, 8, 16), "num_stages": (1, 2, 3), "maxnreg": (128,)}
    values |= {"BLOCK_H": (16, 32)} if launch.name in OWN_HIDDEN_LOOP else {}
    return [
        {name: value}
        for name, options in values.items()
        for value in options
        if name in now and value != now[name] and (name != "num_warps" or value in (now[name] // 2, now[name] * 2))
    ]


@contextmanager
def intercepted(chosen: dict[str, Change]) -> Iterator[list[Launch]]:
    """Lists the launches inside, and runs them with the `chosen` changes."""
    launches: list[Launch] = []

    def bind(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        def run(*args: Any, **settings: Any) -> None:
            launches.append(launch := Launch(kernel.fn.__name__, 0, kernel, grid, args, settings))
            replay(launch.changed(chosen.get(identity(launch), {})))

        return run

    with mock.patch.object(KernelInterface, "__getitem__", bind):
        yield launches


def replay(launch: Launch) -> None:
    launch.kernel.run(*launch.args, grid=launch.grid, warmup=False, **launch.settings)


def microseconds(call: timing.Call, settings: Settings) -> float:
    call()
    return 1e6 * timing.percentiles(timing.as_graph(call) if settings.graphs else call, settings.device, 0.03)[1]


def trial(launch: Launch, change: Change, settings: Settings) -> dict[str, Any]:
    try:
        return {"change": change, "us": microseconds(functools.partial(replay, launch.changed(change)), settings)}
    except TritonError as error:  # it does not compile, or does not fit
        return {"change": change, "status": str(error).strip().partition("\n")[0]}


def block(name: str, scale: int, size: tuple[int, int, int], settings: Settings) -> Case:
    """As in the model, at `size` on the finest scale."""
    sides = (-(-side // 64) * 64 >> scale for side in size[1:])
    options = {"channels": 32 << scale} | ({"heads": 1 << scale} if name == "denoising_block" else {})
    return build(name, (size[0], *sides), settings, **options)


def sweep(name: str, scale: int, size: tuple[int, int, int], settings: Settings, seconds: float) -> dict[str, Any]:
    """One block, forward and backward. The slowest launches go first, for as long as there is time."""
    deadline, mode, case = time.monotonic() + seconds, MODES[settings.mode], block(name, scale, size, settings)
    with intercepted({}) as launches:
        evaluate(case, mode, fast=True)
    launches[:] = {identity(launch): launch for launch in launches}.values()
    rows, chosen = [], {}
    for us, launch in sorted(((trial(x, {}, settings)["us"], x) for x in launches), key=lambda pair: -pair[0]):
        candidates = changes(launch) if time.monotonic() < deadline else []
        compiler.precompile([launch.changed(change) for change in candidates], settings.device)
        trials = [trial(launch, change, settings) for change in candidates]
        row = {"kernel": launch.name, "settings": launch.settings, "us": us, "trials": trials}
        if gains := [x for x in trials if "us" in x and x["us"] * LEAST_GAIN < us]:
            best = min(gains, key=lambda x: x["us"])
            row |= {"best": best["change"], "best_us": best["us"]}
            chosen[identity(launch)] = best["change"]
        rows.append(row)
    launches.clear()

    sums = {}
    for count in SUM_PROGRAMS:
        with mock.patch.object(launching, "SUM_PROGRAMS", count), intercepted({}) as launches:
            evaluate(case, mode, fast=True)
        sums[count] = sum(trial(launch, {}, settings)["us"] for launch in launches)
    try:
        with intercepted(chosen):
            check(block(name, scale, PARITY_SIZE, settings), mode)
    except AssertionError as error:
        return {"status": f"the best settings have {error}", "kernels": rows, "sum_programs_us": sums}
    return {"status": "ok", "kernels": rows, "sum_programs_us": sums}
