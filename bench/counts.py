"""The report for a machine with no GPU: what the Triton path would launch and move, and what its kernels cost."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from pixie_fast import reference
from pixie_fast.evaluation.perceptual import random_lpips
from pixie_fast.tuning.parity import MODES

from . import compiler, costs, traffic
from .cases import CASES, Case

SIZE = (1, 1088, 1920)
RESTORMER_SIZE = (1, 720, 1280)
STEP_SIZE = (8, 256, 256)
LIGHT = 168  # registers a thread, with which a multiprocessor still holds twelve warps


def fused_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    """As on a GPU. On meta tensors, torch would build the scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]


def count(name: str, compile_kernels: bool) -> dict[str, Any]:
    """One case in bf16, at `SIZE`; or the parts of the training step. Every figure is for one pixel of the image."""
    if name != "step":
        size = RESTORMER_SIZE if name == "restormer" else SIZE
        with torch.device("meta"):
            case = CASES[name](*size)
        return count_case(name, case, size, name != "model_with_encoder", ("fast", "eager"), compile_kernels)
    lpips = random_lpips()
    with torch.device("meta"):
        image = torch.rand(STEP_SIZE[0], 3, *STEP_SIZE[1:])
        parts = {
            "encoder": Case(reference.Encoder(pretrained=False), {"image": image}),
            "model": replace(CASES["model"](*STEP_SIZE), frozen=("image", "tokens")),
            "LPIPS": Case(lpips, {"output": image, "target": image}, frozen=("target",)),
        }
    found = [
        count_case(f"step: {part}", case, STEP_SIZE, part != "encoder", ("fast",), compile_kernels)
        for part, case in parts.items()
    ]
    return {table: [row for each in found for row in each[table]] for table in ("totals", "kernels")}


def count_case(
    name: str, case: Case, size: tuple[int, ...], backward: bool, sides: tuple[str, ...], compile_kernels: bool
) -> dict[str, Any]:
    pixels = math.prod(size)
    with mock.patch.object(F, "scaled_dot_product_attention", fused_attention):
        traffic.trace(case, MODES["bf16"], backward=False)  # a first call also does what is done once
        traces = {side: traffic.trace(case, MODES["bf16"], fast=side == "fast", backward=backward) for side in sides}
    totals, kernels = [], []
    for direction in ("forward", "backward")[: 1 + backward]:
        row: dict[str, Any] = {"case": name, "pass": direction}
        for side, trace in traces.items():
            launches = getattr(trace, direction)
            row |= {f"{side}_launches": len(launches), f"{side}_bytes": sum(x.bytes for x in launches) / pixels}
        if compile_kernels:
            launches = getattr(traces["fast"], direction)
            rows = [{"case": name, "pass": direction, **kernel} for kernel in kernel_rows(launches, pixels)]
            ours = sum(kernel["bound_us"] for kernel in rows)
            row["library_us"] = 1e6 * sum(costs.library_bound(x) for x in launches if x.kernel is None)
            row["bound_us"] = ours + row["library_us"]
            row["heavy_share"] = sum(kernel["heavy_us"] for kernel in rows) / ours
            kernels += rows
        totals.append(row)
    return {"totals": totals, "kernels": kernels}


def kernel_rows(launches: list[traffic.Launch], pixels: int = math.prod(SIZE)) -> list[dict[str, Any]]:
    """One row for each kernel and width, summed over its launches."""
    groups = defaultdict(list)
    for launch in launches:
        if launch.kernel is not None:
            groups[launch.name.removesuffix("_kernel"), launch.settings.get("CHANNELS")].append(launch)
    rows = []
    for (name, channels), group in groups.items():
        estimates = [costs.estimate(launch) for launch in group]
        binaries = [compiler.examine(launch, "sm_90") for launch in group]
        rows.append(
            {
                "kernel": name,
                "channels": channels,
                "launches": len(group),
                "bytes": sum(x.bytes for x in estimates) / pixels,
                "requested_bytes": sum(x.requested_bytes for x in estimates) / pixels,
                "instructions": sum(x.instructions.total() for x in estimates) / pixels,
                "tensor_multiply_adds": sum(x.multiply_adds for x in estimates) / pixels,
                "registers": max(x.registers for x in binaries),
                "spilled_bytes": max(x.spilled_bytes for x in binaries),
                "shared_kb": max(x.shared_bytes for x in binaries) / 1024,
                "wide_access": all(x.wide_access for x in binaries),
                "bound_us": sum(x.bound()[0] for x in estimates) * 1e6,
                "heavy_us": sum(x.bound()[0] for x, y in zip(estimates, binaries, strict=True) if y.registers > LIGHT)
                * 1e6,
                "bound_by": max(x.bound() for x in estimates)[1],
            }
        )
    return rows
