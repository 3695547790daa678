"""Times pixie_fast and each baseline in turns on a CPU, so that a shared machine's changing speed cancels out."""

import statistics
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch
import typer

from bench import measure, plan
from bench.cases import CASES
from bench.run import one_of, parse_size
from bench.worker import Worker
from pixie_fast.tuning import timing
from pixie_fast.tuning.parity import MODES

CPU = torch.device("cpu")
LONGEST = 4 * 3600  # seconds for one baseline
SHORTEST = 0.05  # seconds in a turn
REST = 0.05  # and between two, in which the last process's threads stop spinning

ready: list[timing.Call] = []  # in a worker


def prepare(workload: plan.Workload, variant: str, settings: measure.Settings) -> dict[str, Any]:
    ready.clear()
    measure.set_up(variant, settings)
    if variant not in plan.RUNTIMES:
        module, inputs = measure.operands(workload, variant, settings)
        module = measure.prepared(module, variant, settings)
        ready.append(measure.one_pass(module, inputs, workload.backward, settings)[0])
    elif gap := measure.runtime_gap(workload, variant, settings):
        return {"status": gap}
    else:
        ready.append(measure.in_runtime(workload, variant, settings))
    return {"status": "ok"}


def take_turn() -> dict[str, Any]:
    time.sleep(REST)
    samples: list[float] = []
    while sum(samples) < SHORTEST:
        samples.append(timing.seconds(ready[0], CPU))
    return {"status": "ok", "ms": 1000 * statistics.median(samples)}


def compared(workers: dict[str, Worker], workload: plan.Workload, settings: measure.Settings, turns: int) -> str:
    """`workers` has ours, then a baseline's."""
    steps = [(name, prepare, workload, name, settings) for name in workers]
    results = []
    for name, *step in steps + turns * [(name, take_turn) for name in workers]:
        results.append(workers[name].run(*step))  # type: ignore[arg-type]
        if results[-1]["status"] != "ok":
            for worker in workers.values():  # a failure ends both processes
                worker.close()
            return f"{name}: {results[-1]['status']}"
    ours, theirs = ([result["ms"] for result in results[first::2]] for first in (2, 3))
    low, middle, high = statistics.quantiles([b / a for a, b in zip(ours, theirs, strict=True)], method="inclusive")
    times = f"{statistics.median(ours):.2f} ms against {statistics.median(theirs):.2f}"
    return f"{times}: {middle:.2f}x, with quartiles {low:.2f} and {high:.2f}"


def main(
    case: Annotated[list[str] | None, typer.Option(help=f"{', '.join(CASES)}. Default: model.")] = None,
    variant: Annotated[list[str] | None, typer.Option(help="Baselines. Default: the three strongest.")] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Forward and backward.")] = False,
    size: Annotated[list[str] | None, typer.Option(help="BATCHxHEIGHTxWIDTH, in place of each case's own.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: all cores.")] = None,
    mode: Annotated[str, typer.Option(help=f"{', '.join(MODES)}.")] = "fp32",
    turns: Annotated[int, typer.Option(min=2, help="For each side.")] = 7,
) -> None:
    """Prints each side's median time, and the median of the turns' ratios."""
    cases, baselines = case or ["model"], variant or [plan.KEPT, *plan.RUNTIMES]
    one_of("--case", cases, CASES)
    one_of("--variant", baselines, plan.VARIANTS[1:])
    one_of("--mode", [mode], MODES)
    settings = measure.Settings(CPU, mode, graphs=False, duration=0, threads=threads)
    work = plan.workloads(cases, [backward], [parse_size(text, cases) for text in size or []], gpu=False, quick=False)
    print(measure.describe(settings)["hardware"])
    for baseline in baselines:
        deadline = time.monotonic() + LONGEST
        with closing(Worker(deadline)) as ours, closing(Worker(deadline)) as theirs:
            for workload in work:
                result = compared({plan.OURS: ours, baseline: theirs}, workload, settings, turns)
                print(f"{workload}, {baseline}: {result}", flush=True)


if __name__ == "__main__":
    typer.run(main)
