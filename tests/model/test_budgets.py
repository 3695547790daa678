"""The counted budgets, at 1088 x 1920 in bf16 and without the encoder. Counts are the same on every machine."""

import functools

import pytest
import torch

from bench import cases, traffic
from pixie_fast.tuning.parity import MODES

PIXELS = 1088 * 1920
PASS = PIXELS * 32 * 2  # one read or write of a 32-channel map


@functools.cache
def trace(name, mode="bf16", **options):
    torch.use_deterministic_algorithms(False)  # which would fill every new tensor
    with torch.device("meta"):
        case = cases.CASES[name](1, 1088, 1920)
    return traffic.trace(case, MODES[mode], **options)


def moved(launches):
    return sum(launch.bytes for launch in launches)


def test_the_counter_on_a_known_case():
    assert moved(trace("gated_residual").forward) == 4 * PASS
    assert moved(trace("gated_residual", fast=False).forward) == 6 * PASS
    assert trace("gated_residual").saved_bytes == 2 * PASS


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("name", "passes"), [("dppb", 4), ("denoising_block", 5.5)])
def test_block_traffic(name, passes, training):
    saved = training and name == "dppb"  # the map between its steps
    assert 2 <= moved(trace(name, backward=training).forward) / PASS - saved <= passes


@pytest.mark.parametrize("training", [False, True])
def test_model_traffic_and_launches(training):
    forward = trace("model", backward=training).forward
    assert moved(forward) / PIXELS <= 7500
    assert len(forward) <= 250


def test_no_map_changes_layout():
    """Only the image itself, its tokens and the weights are ever copied."""
    copies = [x for x in trace("model", backward=False).forward if "copy" in x.name or x.name == "aten.clone"]
    assert max(x.bytes for x in copies) <= 2 * PIXELS * 3 * 2


def test_saved_for_backward():
    assert 1000 <= trace("model", "fp32").saved_bytes / PIXELS <= 5000


@pytest.mark.parametrize(("mode", "budget"), [("fp32", 512), ("bf16", 256)])
@pytest.mark.parametrize(
    ("backend", "size"),
    [("triton", (2001, 2001)), ("triton", (4000, 6000)), pytest.param("torch", (2001, 2001), marks=pytest.mark.slow)],
)
def test_peak_memory_above_4_megapixels(backend, size, mode, budget):
    """The first size has the most padding and the least room for fixed costs."""
    torch.use_deterministic_algorithms(False)
    with torch.device("meta"):
        case = cases.model(1, *size)
    assert budget / 2 <= traffic.peak_bytes(case, MODES[mode], backend) / (size[0] * size[1]) <= budget


def test_backward_traffic():
    backward = trace("model").backward
    assert moved(backward) / PIXELS <= 18_000
    assert len(backward) <= 400
    assert moved(trace("denoising_block").backward) / PASS <= 33
    assert moved(trace("dppb").backward) / PASS <= 11.5


def test_the_field_op_never_builds_the_upsampled_map():
    field = trace("modulation_field")
    assert moved(field.forward) <= 1.11 * 6 * PASS and moved(field.backward) <= 1.3 * 6 * PASS


def test_scc_never_builds_the_folded_map():
    assert moved(trace("scc_attention").forward) <= 2.1 * PASS


@pytest.mark.slow
def test_restormer():
    torch.use_deterministic_algorithms(False)
    with torch.device("meta"):
        case = cases.restormer(1, 720, 1280)
    ours, eager = (traffic.trace(case, MODES["bf16"], fast=fast) for fast in (True, False))
    assert moved(ours.forward) <= moved(eager.forward) / 5
    assert moved(ours.backward) <= moved(eager.backward) / 3


@pytest.mark.parametrize("mode", ["bf16", "tf32"])
def test_restormer_holds_three_maps_of_a_large_photo(mode):
    """Of 96 channels: a stage's input, which the model's own code holds, and an op's input and result."""
    torch.use_deterministic_algorithms(False)
    with torch.device("meta"):
        case = cases.restormer(1, 3000, 4000, depths=(2, 1, 1, 1))
    with MODES[mode].multiplying():
        assert 3 <= traffic.peak_bytes(case, MODES[mode]) / (12e6 * 96 * MODES[mode].dtype.itemsize) <= 3.3
