"""One measurement: a workload in one variant. It runs in a worker process, which it may crash or outlast."""

import functools
import gc
import os
import platform
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from pixie_fast.core.graphs import capture
from pixie_fast.tuning import timing
from pixie_fast.tuning.parity import MODES, check

from . import memory
from .cases import CASES, Case
from .plan import COMPILED, OURS, Workload

PARITY_SIZE = (2, 64, 128)  # the float64 reference does not fit at the timed sizes
LAYOUTS = {"nchw": torch.contiguous_format, "channels-last": torch.channels_last}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    mode: str
    graphs: bool
    duration: float  # seconds of samples for each measurement
    threads: int | None = None  # on a CPU; None leaves torch's choice
    layout: str | None = None  # of our inputs; None is channels-last maps and a planar image
    compiled: bool = False  # whether ours goes through torch.compile too


def describe(settings: Settings) -> dict[str, Any]:
    """The hardware and versions."""
    if settings.device.type == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
        name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor())
        threads = settings.threads or torch.get_num_threads()
        hardware = f"{name} ({torch.backends.cpu.get_cpu_capability()}), {threads} thread{'s' * (threads > 1)}"
    backend = "triton" if settings.device.type == "cuda" else "portable path"
    packages = ["torch", "timm"] + ["triton"] * (platform.system() == "Linux")
    return {
        "hardware": hardware,
        "backend": backend + " under torch.compile" * settings.compiled,
        "mode": settings.mode,
        "layout": settings.layout,
        "cuda_graphs": settings.graphs,
        "copy_gb_per_s": memory.copy_bandwidth(settings.device) / 1e9,
        "versions": {"python": platform.python_version()} | {name: version(name) for name in packages},
    }


def build(name: str, size: tuple[int, ...], settings: Settings, **options: Any) -> Case:
    torch.manual_seed(0)
    with settings.device:
        return CASES[name](*size, **options).to(settings.device, MODES[settings.mode].dtype)


@functools.cache
def parity(name: str, settings: Settings) -> float:
    case, mode = build(name, PARITY_SIZE, settings), MODES[settings.mode]
    if settings.device.type == "cuda":
        from . import compiler, traffic  # they need Triton

        kernels = traffic.trace(case, mode, target=compiler.target_of(settings.device)).kernels
        compiler.precompile(kernels, settings.device)
    return check(case, mode)


def measure(workload: Workload, variant: str, settings: Settings) -> dict[str, Any]:
    """The figures of one row, or as its `status` the reason why there are none."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would log each start and stop
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(settings.threads or torch.get_num_threads())
    torch.compiler.reset()
    try:
        checked = {"parity_error_over_bound": parity(workload.case, settings)} if variant == OURS else {}
    except AssertionError as error:
        return {"status": str(error)}
    try:
        with MODES[settings.mode].multiplying():
            return {"status": "ok", **checked, **time_variant(workload, variant, settings)}
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            return {"status": "out of memory"}
        raise
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def time_variant(workload: Workload, variant: str, settings: Settings) -> dict[str, Any]:
    case, mode, device = build(workload.case, workload.size, settings), MODES[settings.mode], settings.device
    if variant != OURS:
        case = case.to(memory_format=LAYOUTS["nchw" if variant in ("eager", "compile-nchw") else "channels-last"])
    elif settings.layout is not None:  # the weights stay as they are built
        inputs_in_layout = {name: x.clone(memory_format=LAYOUTS[settings.layout]) for name, x in case.inputs.items()}
        case = replace(case, inputs=inputs_in_layout)
    module: Any = case.fast() if variant == OURS else case.reference
    inputs = [x.detach().requires_grad_(workload.backward and not case.whole_model) for x in case.inputs.values()]
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    if variant in COMPILED or (variant == OURS and settings.compiled):
        tuning = "max-autotune-no-cudagraphs" if variant == "max-autotune" else "default"
        module = torch.compile(module, mode=tuning, dynamic=False)

    def forward() -> torch.Tensor:
        with torch.set_grad_enabled(workload.backward), mode.casting(device):
            return module(*inputs)

    grad = torch.randn_like(forward())
    call: timing.Call = (lambda: torch.autograd.grad(forward(), leaves, grad)) if workload.backward else forward
    if workload.backward:
        call()
    p20, p50, p80 = timing.percentiles(capture(call)[0] if settings.graphs else call, device, settings.duration)
    peak = memory.peak_bytes(call, device)  # last: the profiler leaves a CPU's heap in pieces

    # What no implementation can avoid: forward reads its operands and writes its result; backward reads the operands
    # and the result's gradient, and writes the operands' gradients.
    operands = sum(x.nbytes for x in (*inputs, *case.reference.parameters()))
    needed = operands + grad.nbytes + workload.backward * (operands + grad.nbytes + sum(x.nbytes for x in leaves))
    times = {"p20_ms": 1000 * p20, "p50_ms": 1000 * p50, "p80_ms": 1000 * p80}
    return {**times, "gb_per_s": needed / p50 / 1e9, "peak_mb": peak / 1e6}
