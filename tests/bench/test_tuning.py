"""The sweep of launch settings, with a made-up clock. Without a GPU its launches run in the interpreter."""

import json
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.errors import OutOfResources

import pixie_fast
from bench import cases, measure, run, tuning
from bench.parity import MODES, check

from ..support import DEVICE, python

SETTINGS = measure.Settings(DEVICE, "bf16", graphs=False, duration=0.01)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """The FFN kernel is the slowest, gains from two changes, and does not fit with a third."""

    def clock(call, settings):
        (launch,) = call.args
        if launch.name != "dppb_ffn_kernel":
            return 10 - 0.1 * (launch.settings.get("num_stages") == 1)
        if launch.settings["num_warps"] == 16:
            raise OutOfResources(2, 1, "shared memory")
        return 100 - 30 * (launch.settings["BLOCK_H"] == 16) - 10 * (launch.settings["num_stages"] == 3)

    def block(*arguments):
        return cases.dppb(1, 16, 32, 8, attention=False).to(DEVICE, torch.bfloat16)

    monkeypatch.setattr(tuning, "microseconds", clock)
    monkeypatch.setattr(tuning, "block", block)
    with pixie_fast.backend("triton"):
        yield


def test_the_best_change_is_found_and_checked(monkeypatch):
    ran, replay = [], tuning.replay
    monkeypatch.setattr(tuning, "replay", lambda launch: (ran.append(launch), replay(launch)))
    result = tuning.sweep("dppb", 0, (1, 16, 32), SETTINGS, seconds=1000)
    slowest, *others = result["kernels"]
    assert (result["status"], slowest["us"], slowest["best"], slowest["best_us"]) == ("ok", 100, {"BLOCK_H": 16}, 70)
    assert ["shared memory" in x["status"] for x in slowest["trials"] if "us" not in x] == [True]
    assert others and all(row["trials"] and "best" not in row for row in others)
    assert [x.settings["BLOCK_H"] for x in ran if x.name == "dppb_ffn_kernel"][-2:] == [32, 16]
    assert list(result["sum_programs_us"]) == [256, 512, 1024, 2048]


def test_a_fast_change_that_is_wrong_is_said_to_be(monkeypatch):
    monkeypatch.setattr(tuning, "SUM_PROGRAMS", ())
    monkeypatch.setattr(
        tuning, "changes", lambda launch: [{"BLOCK_H": 16, "HIDDEN": 16}] * ("ffn_kernel" in launch.name)
    )
    assert "have no parity" in tuning.sweep("dppb", 0, (1, 16, 32), SETTINGS, seconds=1000)["status"]


def test_no_trials_past_the_deadline(monkeypatch):
    monkeypatch.setattr(tuning, "SUM_PROGRAMS", ())
    rows = tuning.sweep("dppb", 0, (1, 16, 32), SETTINGS, seconds=0)["kernels"]
    assert rows and not any(row["trials"] for row in rows)


@pytest.mark.parametrize(("op", "size"), [("layer_norm_gdfn", (1, 3, 9, 32)), ("layer_norm_gdfn", (1, 3, 9, 64))])
def test_every_hidden_block_is_valid(op, size):
    case = cases.CASES[op](*size).to(DEVICE)
    with tuning.intercepted({}) as launches:
        check(case, MODES["bf16"], backward=False)
    (launch,) = (x for x in launches if x.name in tuning.OWN_HIDDEN_LOOP)
    (change,) = (x for x in tuning.changes(launch) if "BLOCK_H" in x)
    with tuning.intercepted({tuning.identity(launch): change}):
        check(case, MODES["bf16"], backward=False)


def test_the_command_sweeps_before_it_compiles_baselines(tmp_path, monkeypatch, capsys):
    order = []

    def work(worker, function, *arguments):
        if function is tuning.sweep:
            order.append(arguments[:2])
            return function(*arguments[:3], SETTINGS, arguments[4])
        order.append(arguments[1])
        return {"status": "out of memory"}

    monkeypatch.setattr(tuning, "BLOCKS", [("denoising_block", 0), ("dppb", 1)])
    monkeypatch.setattr(tuning, "SUM_PROGRAMS", (512,))
    monkeypatch.setattr(run.Worker, "run", work)
    monkeypatch.setattr(
        run, "torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True), device=torch.device)
    )
    monkeypatch.setattr(run, "describe", lambda settings: measure.describe(SETTINGS))
    run.main(case=["dppb"], variant=["compile", "pixie_fast"], backward=False, tune=True, out=tmp_path / "a.json")
    assert order == ["pixie_fast", ("dppb", 1), "compile"]
    (block,) = json.loads((tmp_path / "a.json").read_text())["tuning"]
    assert block["block"] == "dppb C=64" and block["kernels"][0]["best"] == {"BLOCK_H": 16}
    assert "{'BLOCK_H': 16}" in capsys.readouterr().out


def test_precompiling_fills_the_cache_that_a_launch_reads(tmp_path):
    script = """
import triton
from bench import cases, compiler, parity, traffic
compiler.target_of = lambda device: "sm_90"
launches = traffic.trace(cases.gated_residual(1, 8, 8), parity.MODES["bf16"]).kernels
compiler.precompile([launches[0].changed({"BLOCK_C": 3}), *launches], None)
triton.knobs.compilation.listener = lambda cache_hit, **rest: print(cache_hit)
for launch in launches:
    launch.kernel.device_caches.clear()
    compiler.build(launch, "sm_90")
"""
    assert python("-c", script, TRITON_CACHE_DIR=str(tmp_path)).split() == ["True", "True"]
