"""Times each op, each block and the model beside the baselines. docs/benchmarks.md has the method."""

import os
import re
import sys
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

START = time.monotonic()
if __name__ == "__main__":
    os.environ.pop("TRITON_INTERPRET", None)  # the interpreter is never a speed, and cannot compile
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch
import typer
from rich.console import Console

from bench import plan, report
from bench.cases import CASES
from bench.measure import LAYOUTS, Settings, describe, measure, tune_settings
from bench.worker import Worker
from pixie_fast.ops.routing import HAS_TRITON
from pixie_fast.tuning.parity import MODES


def one_of(name: str, values: list[str], allowed: Any) -> None:
    if wrong := [value for value in values if value not in allowed]:
        raise typer.BadParameter(f"{wrong[0]!r} is not one of {', '.join(allowed)}", param_hint=name)


def parse_size(text: str, cases: list[str]) -> plan.Size:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)):
        raise typer.BadParameter(f"{text!r} is not BATCHxHEIGHTxWIDTH", param_hint="--size")
    batch, height, width = map(int, match.groups())
    if (height % 16 or width % 16) and (patched := {"modulation_field", "scc_attention", "dppb"} & {*(cases or CASES)}):
        raise typer.BadParameter(f"sides must be multiples of 16 for {', '.join(sorted(patched))}", param_hint="--size")
    if (height % 8 or width % 8) and "restormer" in cases:
        raise typer.BadParameter("sides must be multiples of 8 for restormer", param_hint="--size")
    return batch, height, width


def main(
    quick: Annotated[
        bool, typer.Option("--quick", help="Small inputs and few baselines, within three minutes.")
    ] = False,
    case: Annotated[list[str] | None, typer.Option(help=f"Only these: {', '.join(plan.NAMES)}.")] = None,
    variant: Annotated[list[str] | None, typer.Option(help=f"Only these: {', '.join(plan.VARIANTS)}.")] = None,
    backward: Annotated[bool | None, typer.Option("--backward/--forward", help="Only this pass.")] = None,
    size: Annotated[list[str] | None, typer.Option(help="BATCHxHEIGHTxWIDTH, in place of each case's own.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: all cores.")] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="Time to sample each row for. Default: 1.")] = None,
    mode: Annotated[str | None, typer.Option(help=f"{', '.join(MODES)}. Default: bf16 on a GPU, else fp32.")] = None,
    layout: Annotated[str | None, typer.Option(help=f"Of our inputs: {', '.join(LAYOUTS)}.")] = None,
    compiled: Annotated[bool, typer.Option("--compiled", help="Pass pixie_fast through torch.compile too.")] = False,
    graphs: Annotated[bool, typer.Option(help="On a GPU, replay every variant as a CUDA graph.")] = True,
    timings: Annotated[bool, typer.Option(help="Take the timings.")] = True,
    counts: Annotated[bool | None, typer.Option(help="Count the kernels' costs. Default: if there is no GPU.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help="First run `pixie-fast tune`, for half of the time.")] = False,
    minutes: Annotated[float | None, typer.Option(help="Time limit. Default: 10 on a GPU, else 60.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The JSON file; the plot goes beside it. Default: bench/out/.")
    ] = None,
) -> None:
    """Checks parity, then times pixie_fast beside eager PyTorch and torch.compile."""
    gpu, cases, variants = torch.cuda.is_available(), case or [], variant or []
    device, duration = torch.device("cuda" if gpu else "cpu"), seconds or (0.2 if quick else 1)
    mode = mode or ("bf16" if gpu else "fp32")
    settings = Settings(device, mode, gpu and graphs, duration, threads, layout, compiled)
    one_of("--case", cases, plan.NAMES)
    one_of("--variant", variants, plan.VARIANTS)
    one_of("--mode", [settings.mode], MODES)
    one_of("--layout", [layout] if layout else [], LAYOUTS)
    if tune and not gpu:
        raise typer.BadParameter("launch settings can be timed only on a GPU", param_hint="--tune")
    passes = [False, True] if backward is None else [backward]
    sizes = [parse_size(text, cases) for text in size or []]
    work = plan.workloads(cases, passes, sizes, gpu, quick)
    jobs = plan.schedule(work, variants, gpu, quick) if timings else []
    out = out or Path(__file__).with_name("out") / f"{datetime.now():%Y%m%d-%H%M%S}.json"
    out.parent.mkdir(parents=True, exist_ok=True)

    console, log = (
        Console(width=None if sys.stdout.isatty() else 180, highlight=False, markup=False),
        Console(stderr=True, markup=False),
    )
    if not gpu:
        console.print("No GPU: the timings are of the portable path. The Triton kernels are only counted.")
    results: dict[str, Any] = {"machine": describe(settings), "timings": [], "totals": [], "kernels": [], "tuning": []}
    limit = 60 * (minutes or (3 if quick else 10 if gpu else 60))
    with closing(Worker(START + limit - min(10, limit / 10))) as worker:
        if HAS_TRITON and (not gpu if counts is None else counts):
            from bench.counts import count

            usual = [name for name in (plan.QUICK if quick else CASES) if name != "model_with_encoder"]
            for name in [name for name in cases or usual if name != "enhance"]:
                counted = worker.run(count, name, not (quick and plan.is_whole(name)))
                log.print(f"counting {name}: {counted.get('status', 'ok')}")
                for part in ("totals", "kernels"):
                    results[part] += counted.get(part, [])
                report.save(results, out)

        if tune:
            found = worker.run(tune_settings, device, (worker.deadline - time.monotonic()) / 2)
            log.print(f"tuning: {found['status']}")
            results["tuning"] = found.get("rows", [])
        for index, (workload, name) in enumerate(jobs):
            if not gpu and index and (last := jobs[index - 1][1]) != name and last in (plan.OURS, plan.KEPT):
                worker.close()  # both change the heap for good
            row = {"workload": str(workload), "variant": name, **worker.run(measure, workload, name, settings)}
            log.print(f"{index + 1}/{len(jobs)} {workload}, {name}: {row['status']}")
            results["timings"].append(row)
            report.save(results, out)

    report.show(results, console)
    if any(row["status"] == "ok" for row in results["timings"]):
        report.plot(results, out.with_suffix(".png"))
    console.print(f"Saved {out}")
    if any(
        row["variant"] == plan.OURS and row["status"].startswith(("no parity", "failed")) for row in results["timings"]
    ):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
