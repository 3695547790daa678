"""Results as tables, JSON and a plot."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pixie_fast.data.files import staged

from .plan import COMPILED, EAGER, OURS, RUNTIMES, VARIANTS

Row = dict[str, Any]
SHADES = "#d95f02", "#bdbdbd", "#737373", "#6baed6", "#c6dbef", "#2171b5", "#08306b", "#31a354", "#a1d99b"
COLOURS = dict(zip(VARIANTS, SHADES, strict=True))
RATIOS = {"over_eager": EAGER, "over_compile": COMPILED, "over_runtimes": RUNTIMES}


def by_workload(rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["workload"]].append(row)
    return {name: sorted(group, key=lambda row: VARIANTS.index(row["variant"])) for name, group in groups.items()}


def add_ratios(results: dict[str, Any]) -> None:
    """A speed-up is over the fastest baseline of its kind that finished."""
    for group in by_workload(results["timings"]).values():
        finished = {row["variant"]: row for row in group if row["status"] == "ok"}
        for row in filter(lambda row: "gb_per_s" in row, finished.values()):
            row["share_of_copy"] = row["gb_per_s"] / results["machine"]["copy_gb_per_s"]
        for ratio, baselines in RATIOS.items():
            times = [finished[name]["p50_ms"] for name in baselines if name in finished]
            if times and OURS in finished:
                finished[OURS][ratio] = min(times) / finished[OURS]["p50_ms"]


def save(results: dict[str, Any], path: Path) -> None:
    add_ratios(results)
    with staged(path) as staging:
        staging.write_text(json.dumps(results, indent=1) + "\n")


def table(title: str, columns: dict[str, str], rows: list[Row]) -> Table:
    """`columns` maps each heading to a format. A cell whose figures are missing stays empty."""
    headings = (
        Column(name, overflow="fold", justify="right" if ":" in form else "left") for name, form in columns.items()
    )
    result = Table(*headings, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        cells = []
        for form in columns.values():
            try:
                cells.append(Text(form.format(**{key: value for key, value in row.items() if value is not None})))
            except KeyError:
                cells.append(Text())
        result.add_row(*cells)
    return result


def headline(machine: Row) -> str:
    graphs = ", CUDA graphs" * machine["cuda_graphs"]
    layout = f", {machine['layout']} inputs" if machine["layout"] else ""
    return f"{machine['hardware']}, {machine['backend']}, {machine['mode']}{layout}{graphs}"


def show(results: dict[str, Any], console: Console) -> None:
    machine = results["machine"]
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    console.print(f"\n{headline(machine)}\n{versions}; copy bandwidth {machine['copy_gb_per_s']:.0f} GB/s")
    timings = [
        row | {"workload": None if index else name, "note": None if row["status"] == "ok" else row["status"]}
        for name, group in by_workload(results["timings"]).items()
        for index, row in enumerate(group)
    ]
    columns = {
        "workload": "{workload}",
        "variant": "{variant}",
        "median ms": "{p50_ms:.3f}",
        "p20-p80 ms": "{p20_ms:.3f}-{p80_ms:.3f}",
        "GB/s": "{gb_per_s:.1f}",
        "of copy": "{share_of_copy:.0%}",
        "peak MB": "{peak_mb:.0f}",
        "over eager": "{over_eager:.2f}x",
        "over compile": "{over_compile:.2f}x",
        "over runtimes": "{over_runtimes:.2f}x",
        "": "{note}",
    }
    if timings:
        console.print(table("Timings", columns, timings))
    if results["tuning"]:
        show_tuning(results["tuning"], console)
    if results["totals"]:
        show_counts(results, console)


def show_tuning(rows: list[Row], console: Console) -> None:
    columns = {"block": "{block}", "us": "{before_us:.0f}", "tuned": "{after_us:.0f}", "with": "{changes}"}
    console.print(table("Launch settings, now stored for this GPU", columns, rows))


def show_counts(results: dict[str, Any], console: Console) -> None:
    totals = {
        "case": "{case}",
        "pass": "{pass}",
        "launches": "{fast_launches:d}",
        "eager's": "{eager_launches:d}",
        "bytes": "{fast_bytes:,.0f}",
        "eager's ": "{eager_bytes:,.0f}",
        "est. H100 bound, us": "{bound_us:,.0f}",
        "in torch operators": "{library_us:,.0f}",
        "over 168 registers": "{heavy_share:.0%}",
    }
    kernels = {
        "case": "{case}",
        "kernel": "{kernel}",
        "C": "{channels:d}",
        "launches": "{launches:d}",
        "bytes": "{bytes:.0f}",
        "requested": "{requested_bytes:.0f}",
        "warp instr.": "{instructions:.0f}",
        "tensor MACs": "{tensor_multiply_adds:,.0f}",
        "registers": "{registers:d}",
        "spills": "{spilled_bytes:d}",
        "shared KB": "{shared_kb:.0f}",
        "est. bound, us": "{bound_us:.0f}",
        "by": "{bound_by}",
    }
    title = "Counts, not timings: the Triton path in bf16 at 1088 x 1920 (a step: 8 x 256 x 256), for one pixel"
    console.print(table(title, totals, results["totals"]))
    large = [row for row in results["kernels"] if row["bound_us"] >= 5]
    console.print(table("Counts for each kernel on sm_90; those bound under 5 us are only in the JSON", kernels, large))


def plot(results: dict[str, Any], path: Path) -> None:
    """Each variant's time, relative to the slowest of its workload."""
    groups = by_workload([row for row in results["timings"] if row["status"] == "ok"])
    height = sum(len(group) + 1 for group in groups.values())
    figure = Figure(figsize=(9, 1.4 + 0.13 * height), layout="constrained")
    axes, top, ticks, legend = figure.subplots(), 0, [], {}
    for group in groups.values():
        slowest = max(row["p50_ms"] for row in group)
        for index, row in enumerate(group):
            bars = axes.barh(top + index, row["p50_ms"] / slowest, height=1, color=COLOURS[row["variant"]])
            bars.set_label(row["variant"])
            axes.bar_label(
                bars, [f"{row['p50_ms']:{',.0f' if row['p50_ms'] >= 100 else '.3g'}} ms"], padding=2, fontsize=7
            )
            legend[row["variant"]] = bars
        ticks.append(top + (len(group) - 1) / 2)
        top += len(group) + 1
    axes.set_yticks(ticks, list(groups), fontsize=8)
    axes.set(xlim=(0, 1.15), ylim=(top, -1), xlabel="median time over the slowest variant's (shorter is better)")
    figure.suptitle(headline(results["machine"]), fontsize=10)
    figure.legend(handles=list(legend.values()), loc="outside lower center", ncols=6, fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)
