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

import pixie_fast
from pixie_fast.core.devices import has_bf16
from pixie_fast.core.graphs import capture
from pixie_fast.reference.model import pad
from pixie_fast.tuning import timing
from pixie_fast.tuning.parity import MODES, check

from . import memory, runtimes
from .cases import CASES, Case
from .plan import COMMANDS, COMPILED, KEPT, OURS, RUNTIMES, Workload

PARITY_SIZE = (2, 64, 128)  # the float64 reference does not fit at the timed sizes
LAYOUTS = {"nchw": torch.contiguous_format, "channels-last": torch.channels_last}
STEP_MODES = {"fp32": "fp32", "tf32": "tf32", "bf16": "autocast-bf16", "autocast-bf16": "autocast-bf16"}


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


def built_as(workload: Workload) -> str:
    return "model_with_encoder" if workload.case in COMMANDS else workload.case


def tune_settings(device: torch.device, seconds: float) -> dict[str, Any]:
    from pixie_fast.tuning import search  # which needs Triton

    rows = [
        {"block": str(x.workload), "before_us": 1e6 * x.before, "after_us": 1e6 * x.after}
        | {"changes": {key.kernel: settings for key, settings in x.changes.items()}}
        for x in search.tune(torch.device(device.type, torch.cuda.current_device()), seconds)
    ]
    return {"status": "ok", "rows": rows}


@functools.cache
def parity(name: str, settings: Settings) -> float:
    case, mode = build(name, PARITY_SIZE, settings), MODES[settings.mode]
    if settings.device.type == "cuda":
        from . import compiler, traffic  # they need Triton

        kernels = traffic.trace(case, mode, target=compiler.target_of(settings.device)).kernels
        compiler.precompile(kernels, settings.device)
    return check(case, mode)


def set_up(variant: str, settings: Settings) -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would log each start and stop
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(settings.threads or torch.get_num_threads())
    torch.compiler.reset()
    if variant == KEPT:
        runtimes.keep_memory()


def measure(workload: Workload, variant: str, settings: Settings) -> dict[str, Any]:
    """The figures of one row, or as its `status` the reason why there are none."""
    set_up(variant, settings)
    if variant in RUNTIMES:
        if gap := runtime_gap(workload, variant, settings):
            return {"status": gap}
        return {"status": "ok", "version": version(variant), **times(in_runtime(workload, variant, settings), settings)}
    if workload.case == "step":  # `train` keeps its weights in fp32
        if settings.mode not in STEP_MODES:
            return {"status": f"train does not run in {settings.mode}"}
        settings = replace(settings, mode=STEP_MODES[settings.mode])
    try:
        checked = {"parity_error_over_bound": parity(built_as(workload), settings)} if variant == OURS else {}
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


def operands(workload: Workload, variant: str, settings: Settings) -> tuple[Any, list[torch.Tensor]]:
    """The variant's module, not yet compiled, and its inputs."""
    case = build(built_as(workload), workload.size, settings)
    if variant != OURS:
        case = case.to(memory_format=LAYOUTS["nchw" if variant in ("eager", "compile-nchw") else "channels-last"])
    elif settings.layout is not None:  # the weights stay as they are built
        inputs_in_layout = {name: x.clone(memory_format=LAYOUTS[settings.layout]) for name, x in case.inputs.items()}
        case = replace(case, inputs=inputs_in_layout)
    module: Any = case.fast() if variant == OURS else case.reference
    inputs = [x.detach().requires_grad_(workload.backward and not case.whole_model) for x in case.inputs.values()]
    if variant != OURS and isinstance(getattr(module, "encoder", None), pixie_fast.reference.Encoder):
        keep_rotary_table(module.encoder, inputs[0])
    return module, inputs


def one_pass(module: Any, inputs: list[torch.Tensor], backward: bool, settings: Settings) -> tuple[timing.Call, int]:
    """A warm call, and the bytes that no implementation can avoid.

    Forward reads its operands and writes its result. Backward reads the operands and the result's gradient, and writes
    the operands' gradients.
    """
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]

    def forward() -> torch.Tensor:
        with torch.set_grad_enabled(backward), MODES[settings.mode].casting(settings.device):
            return module(*inputs)

    grad = torch.randn_like(forward())
    call: timing.Call = (lambda: torch.autograd.grad(forward(), leaves, grad)) if backward else forward
    if backward:
        call()
    moved = sum(x.nbytes for x in (*inputs, *module.parameters(), grad))
    return call, moved + backward * (moved + sum(x.nbytes for x in leaves))


def time_variant(workload: Workload, variant: str, settings: Settings) -> dict[str, Any]:
    module, inputs = operands(workload, variant, settings)
    if workload.case == "step":
        return time_step(module, inputs[0], variant, settings)
    module = prepared(module, variant, settings)
    if workload.case == "enhance":
        return times(enhancing(module, inputs[0], variant == OURS, settings), settings)
    call, needed = one_pass(module, inputs, workload.backward, settings)
    measured = times(capture(call)[0] if settings.graphs else call, settings)
    peak = memory.peak_bytes(call, settings.device)  # last: the profiler leaves a CPU's heap in pieces
    return {**measured, "gb_per_s": needed / measured["p50_ms"] / 1e6, "peak_mb": peak / 1e6}


def runtime_gap(workload: Workload, name: str, settings: Settings) -> str | None:
    if settings.device.type != "cpu" or workload.backward or workload.case in COMMANDS:
        return "it is timed only for a forward pass on a CPU"
    if settings.mode != "fp32" and not ("bf16" in settings.mode and name == "openvino" and has_bf16(settings.device)):
        return f"it does not run in {settings.mode} here"
    return None


def in_runtime(workload: Workload, name: str, settings: Settings) -> timing.Call:
    case = build(workload.case, workload.size, replace(settings, mode="fp32")).to(memory_format=LAYOUTS["nchw"])
    return runtimes.runner(name, case.reference, list(case.inputs.values()), "bf16" in settings.mode)


def prepared(module: Any, variant: str, settings: Settings) -> Any:
    if variant in COMPILED or (variant == OURS and settings.compiled):
        tuning = "max-autotune-no-cudagraphs" if variant == "max-autotune" else "default"
        return torch.compile(module, mode=tuning, dynamic=False)
    return module


def time_step(model: Any, image: torch.Tensor, variant: str, settings: Settings) -> dict[str, float]:
    from . import step  # which imports all that training needs

    bf16 = MODES[settings.mode].autocast is not None
    with step.repeatable() if variant == OURS else pixie_fast.backend("torch"):  # no kernel in a baseline's loss
        training = step.Training(model, lambda module: prepared(module, variant, settings), image, bf16)
        measured = times(training.call(settings.graphs), settings)
        return {**measured, "peak_mb": memory.peak_bytes(training.call(graphs=False), settings.device) / 1e6}


def times(call: timing.Call, settings: Settings) -> dict[str, float]:
    found = timing.percentiles(call, settings.device, settings.duration)
    return {f"p{share}_ms": 1000 * x for share, x in zip((20, 50, 80), found, strict=True)}


def keep_rotary_table(encoder: Any, image: torch.Tensor) -> None:
    """timm builds it on the host in every call, which would slow a baseline and keep it out of a CUDA graph."""
    table = encoder.vit.rope.get_embed(shape=encoder.grid(*pad(image).shape[2:]))
    encoder.vit.rope.get_embed = lambda shape: table


def enhancing(module: Any, image: torch.Tensor, ours: bool, settings: Settings) -> timing.Call:
    """From an array of 8 bits to another. A baseline gets the same steps around its model, and its own graph."""
    from pixie_fast.enhancing.engine import PRECISIONS, Engine

    array, mode = (255 * image).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy(), MODES[settings.mode]
    if ours:
        precision = next(name for name, dtype in PRECISIONS.items() if dtype == (mode.autocast or mode.dtype))
        call: timing.Call = functools.partial(pixie_fast.enhance, array, weights=module, precision=precision)
        call(), call()
        return call
    fixed = torch.from_numpy(array).permute(0, 3, 1, 2).to(settings.device)

    @torch.no_grad()
    def develop() -> torch.Tensor:
        with mode.casting(settings.device):
            return Engine(module).develop(fixed)[0]

    develop()
    replay, result = capture(develop) if settings.graphs else (develop, None)

    def baseline() -> object:
        fixed.copy_(torch.from_numpy(array).permute(0, 3, 1, 2))
        out: Any = replay()
        return (out if result is None else result).cpu().numpy()

    return baseline
