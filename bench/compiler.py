"""Compiles a recorded launch for a GPU that is not here, exactly as launching it would. This hooks private API.

TRITON_INTERPRET must not be set in this process.
"""

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from pixie_fast.kernels.common.launch import family_of, target_of

from .traffic import Launch

# The most shared memory that one program may have.
SHARED_LIMITS = {
    target: size << 10
    for target, size in {
        "sm_80": 163,
        "sm_86": 99,
        "sm_90": 227,
        "sm_120": 99,
        "gfx942": 64,
        "gfx1201": 64,
    }.items()
}


@dataclass
class Binary:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    warps: int
    wide_access: bool  # it has 128-bit loads from, or stores to, global memory
    tensor_cores: bool
    atomics: bool
    assembly: str = field(repr=False)


def is_nvidia(target: str) -> bool:
    return target.startswith("sm_")


def build(launch: Launch, target: str) -> Any:
    """Triton's compiled kernel. Launches that share their code get the same object."""
    lanes = 64 if family_of(target) == "cdna" else 32
    gpu = GPUTarget("cuda", int(target[3:]), lanes) if is_nvidia(target) else GPUTarget("hip", target, lanes)
    driver = SimpleNamespace(
        get_current_target=lambda: gpu, get_current_device=lambda: target, get_current_stream=lambda device: 0
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        return launch.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.settings)


def precompile(launches: Iterable[Launch], device: torch.device) -> None:
    """Fills Triton's cache on all cores. A launch compiles on one, and reports what fails here."""
    if device.type == "cuda":
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for launch in launches:
                build(launch, target_of(device))


def examine(launch: Launch, target: str) -> Binary:
    return examine_kernel(build(launch, target), target)


@functools.cache
def examine_kernel(kernel: Any, target: str) -> Binary:
    if is_nvidia(target):
        tools = triton.knobs.nvidia
        usage, assembly = (
            dump(kernel, tools.cuobjdump.path, "-res-usage"),
            dump(kernel, tools.nvdisasm.path, "-c", "-gi"),
        )
        registers, spilled = number(r"REG:(\d+)", usage), number(r"STACK:(\d+)", usage)
        patterns = (r"\b(LDG|LDGSTS|STG)\S*\.128", r"\bHG?MMA", r"\b(ATOMG?|REDG?)\.")
    else:
        assembly = kernel.asm["amdgcn"]
        registers, spilled = number(r"\.vgpr_count:\s+(\d+)", assembly), number(r"ScratchSize: (\d+)", assembly)
        patterns = (r"(global|buffer)_(load|store)_(dwordx4|b128)", r"v_(mfma|wmma)", r"(global|buffer)_atomic")
    wide, tensor_cores, atomics = (re.search(pattern, assembly) is not None for pattern in patterns)
    meta = kernel.metadata
    return Binary(registers, spilled, meta.shared, meta.num_warps, wide, tensor_cores, atomics, assembly)


def dump(kernel: Any, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout


def number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])
