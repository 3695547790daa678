"""The benchmark's own logic. No test here asserts a speed."""

import importlib.util
import json
import os
import re
import time
from dataclasses import replace

import pytest
import torch
import typer
from typer.testing import CliRunner

from bench import measure, memory, plan, report, runtimes
from bench.worker import Worker
from pixie_fast import ops

from ..support import DEVICE, python

SETTINGS = measure.Settings(DEVICE, "fp32", graphs=False, duration=0.01)
WORKLOAD = plan.Workload("gated_residual", (1, 16, 16), backward=True)


@pytest.mark.slow
def test_turns_print_a_ratio_or_why_there_is_none():
    options = "--case gated_residual --backward --size 1x16x16 --turns 2 --variant eager --variant openvino"
    _, eager, runtime = python("bench/turns.py", *options.split()).splitlines()
    assert re.fullmatch(r"gated_residual 1x16x16 forward\+backward, eager: [\d.]+ ms against [\d.]+: [\d.]+x.*", eager)
    assert runtime.endswith("openvino: it is timed only for a forward pass on a CPU")


@pytest.mark.slow
def test_a_filtered_run_writes_its_table_json_and_plot(tmp_path):
    options = "--case rms_norm_modulate --variant pixie_fast --variant eager --forward --size 2x30x50 --quick --counts"
    printed = python("bench/run.py", *options.split(), "--out", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    ours, eager = results["timings"]
    assert ours["workload"] == "rms_norm_modulate 2x30x50 forward" and ours["parity_error_over_bound"] <= 1
    assert ours["p20_ms"] <= ours["p50_ms"] <= ours["p80_ms"]
    assert ours["over_eager"] == eager["p50_ms"] / ours["p50_ms"] and "over_compile" not in ours
    element = 4 if DEVICE.type == "cpu" else 2
    assert ours["gb_per_s"] * ours["p50_ms"] * 1e6 == pytest.approx(4 * 2 * 30 * 50 * 32 * element)
    forward = results["kernels"][0]
    assert forward["bytes"] == forward["requested_bytes"] == 4 * 32 * 2 and forward["bound_by"] == "memory"
    assert results["machine"]["versions"]["torch"] and results["machine"]["hardware"] in printed
    assert ("No GPU" in printed) == (DEVICE.type == "cpu") and "Counts, not timings" in printed
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_cost_of_kernels_with_one_loop_and_with_nested_loops():
    """GDFN at C = 32 runs three blocks of 32 + 32 hidden channels on cells of 4 x 4 pixels with their halos.

    It projects each block. Backward loops over tiles, and in each over the 192 padded hidden channels.
    """
    script = """
import json, torch
from bench import cases, counts, traffic
from pixie_fast.tuning.parity import MODES
with torch.device("meta"):
    case = cases.layer_norm_gdfn(*counts.SIZE)
launches = [x for x in traffic.trace(case, MODES["bf16"]).kernels if "gdfn" in x.name or "pointwise_bwd" in x.name]
print(json.dumps({row["kernel"]: row["tensor_multiply_adds"] for row in counts.kernel_rows(launches)}))
"""
    want = {"gdfn_planar": 3 * (64 * 32 * 6**2 / 4**2 + 32 * 32), "dconv_pointwise_bwd": 192 * 32}
    assert json.loads(python("-c", script)) == pytest.approx(want, rel=0.02)


def test_the_commands_are_timed_by_name():
    name, seconds, unit = python("bench/commands.py", "help").split()
    assert (name, unit) == ("--help", "s") and float(seconds) > 0


def test_a_wrong_op_is_not_timed(monkeypatch):
    monkeypatch.setattr(ops, "gated_residual", lambda x, gate, update: x + 1.001 * gate * update)
    measure.parity.cache_clear()
    row = measure.measure(WORKLOAD, plan.OURS, SETTINGS)
    assert row.keys() == {"status"} and row["status"].startswith("no parity")


@pytest.mark.parametrize(("layout", "planar"), [(None, False), ("nchw", True), ("channels-last", False)])
def test_our_inputs_come_in_the_chosen_layout(monkeypatch, layout, planar):
    seen, op = set(), ops.gated_residual
    monkeypatch.setattr(ops, "gated_residual", lambda *maps: seen.update(x.is_contiguous() for x in maps) or op(*maps))
    measure.time_variant(replace(WORKLOAD, backward=False), plan.OURS, replace(SETTINGS, layout=layout))
    assert seen == {planar}


@pytest.mark.parametrize("compiled", [False, True])
def test_ours_is_compiled_only_on_request(monkeypatch, compiled):
    seen = []
    monkeypatch.setattr(torch, "compile", lambda module, **options: seen.append(module.fast) or module)
    measure.time_variant(WORKLOAD, plan.OURS, replace(SETTINGS, compiled=compiled))
    assert seen == [True] * compiled


def test_out_of_memory_is_a_row():
    huge = plan.Workload("gated_residual", (1 << 20, 1 << 12, 1 << 12), backward=False)
    assert measure.measure(huge, "eager", SETTINGS) == {"status": "out of memory"}


def test_a_crash_an_error_and_a_deadline_are_rows():
    worker = Worker(time.monotonic() + 300)
    assert worker.run(os._exit, 9)["status"].startswith("killed")
    assert worker.run(int, "x")["status"].startswith("failed: ValueError")
    assert worker.run(dict, [("status", "ok")]) == {"status": "ok"}
    worker.deadline = time.monotonic() + 0.2
    assert worker.run(time.sleep, 1000) == worker.run(dict) == {"status": "out of time"}


def test_speed_ups_are_over_the_fastest_baseline_that_finished():
    times = {"pixie_fast": 2, "eager": 20, "eager-channels-last": 12, "compile": 8, "compile-nchw": 6}
    times |= {"openvino": 3, "onnxruntime": 5}
    rows = [
        {"workload": "w", "variant": name, "status": "ok", "p50_ms": ms, "gb_per_s": 50} for name, ms in times.items()
    ]
    rows.append({"workload": "w", "variant": "max-autotune", "status": "out of memory"})
    report.add_ratios({"timings": rows, "machine": {"copy_gb_per_s": 200}})
    assert (rows[0]["over_eager"], rows[0]["over_compile"], rows[0]["share_of_copy"]) == (6, 3, 0.25)
    assert rows[0]["over_runtimes"] == 1.5


def test_peak_memory():
    def call():
        kept = torch.ones(1 << 20, device=DEVICE)
        for _ in range(3):
            kept.neg()

    assert memory.peak_bytes(call, DEVICE) == pytest.approx(8 << 20, rel=0.01)


def test_a_gpu_run_takes_our_rows_before_any_compile():
    jobs = plan.schedule(plan.workloads([], [False, True], [], gpu=True, quick=False), [], gpu=True, quick=False)
    compiled = [variant in plan.COMPILED for _, variant in jobs]
    assert compiled == sorted(compiled)
    assert {variant for _, variant in jobs} == set(plan.VARIANTS) - {plan.KEPT, *plan.RUNTIMES}


@pytest.mark.slow
@pytest.mark.parametrize("name", plan.RUNTIMES)
def test_a_runtime_is_timed_only_if_its_output_is_right(name, monkeypatch):
    pytest.importorskip("onnxscript")
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}")
    work, settings = plan.Workload("layer_norm_gdfn", (1, 16, 16), False), replace(SETTINGS, device=torch.device("cpu"))
    assert measure.measure(work, name, settings)["p50_ms"] > 0
    assert "only for a forward pass" in measure.measure(replace(work, backward=True), name, settings)["status"]
    monkeypatch.setattr(runtimes, f"in_{name}", lambda model, inputs, bf16: inputs[0].numpy)
    with pytest.raises(ValueError, match="its output is off by"):
        measure.measure(work, name, settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--case nothing", "'nothing' is not one of"),
        pytest.param("--tune", "only on a GPU", marks=pytest.mark.skipif(DEVICE.type == "cuda", reason="has a GPU")),
        ("--size 3x4", "not BATCHxHEIGHTxWIDTH"),
        ("--size 1x20x20", "multiples of 16"),
    ],
)
def test_wrong_options_are_named(options, message):
    from bench.run import main

    app = typer.Typer(rich_markup_mode=None)
    app.command()(main)
    result = CliRunner().invoke(app, options.split())
    assert result.exit_code == 2 and message in result.output
