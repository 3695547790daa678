"""The benchmark of the whole training step."""

from dataclasses import replace

import pytest
import torch

from bench import cases, counts, measure, plan
from pixie_fast import reference
from pixie_fast.training.state import State

from ..support import DEVICE

WORKLOAD = plan.Workload("step", (1, 32, 32), backward=True)
SETTINGS = measure.Settings(DEVICE, "bf16", graphs=DEVICE.type == "cuda", duration=0.01)


def test_the_step_is_one_workload_at_the_size_of_training():
    assert plan.workloads(["step"], [False, True], [], gpu=True, quick=False) == [replace(WORKLOAD, size=(8, 256, 256))]
    assert measure.measure(WORKLOAD, "eager", replace(SETTINGS, mode="fp16")) == {
        "status": "train does not run in fp16"
    }


@pytest.mark.parametrize("variant", [plan.OURS, "eager", "compile"])
def test_every_variant_trains_fp32_weights_and_only_ours_is_held_to_repeat(variant, monkeypatch):
    compiled, seen, advance = [], set(), State.advance

    def watched(self):
        grad = self.model.stem.weight.grad
        seen.add((type(self.model) is reference.PixIE, grad.dtype, torch.are_deterministic_algorithms_enabled()))
        return advance(self)

    torch.use_deterministic_algorithms(False)
    monkeypatch.setitem(
        cases.CASES, "model_with_encoder", lambda *x: cases.model(*x, width=8, denoise=False, dppb=False)
    )
    monkeypatch.setattr(measure, "parity", lambda name, settings: 0)
    monkeypatch.setattr(torch, "compile", lambda module, **options: compiled.append(type(module).__name__) or module)
    monkeypatch.setattr(State, "advance", watched)
    row = measure.measure(WORKLOAD, variant, SETTINGS)
    assert row["status"] == "ok" and row["p50_ms"] > 0 and row["peak_mb"] > 0
    assert seen == {(variant != plan.OURS, torch.float32, variant == plan.OURS)}
    assert compiled == ["PixIE", "Loss"] * (variant == "compile")
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_count_has_each_part_of_the_step():
    rows = {(row["case"], row["pass"]): row for row in counts.count("step", compile_kernels=False)["totals"]}
    assert [name.removeprefix("step: ") for name, way in rows if way == "backward"] == ["model", "LPIPS"]
    assert len(rows) == 5 and all(row["fast_bytes"] > 500 for row in rows.values())
