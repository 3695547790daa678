"""The parity rule across the edges of tiles and bands."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import pixie_fast
from bench import cases, memory
from pixie_fast.model import stream
from pixie_fast.ops import banded
from pixie_fast.portable.pixel_block import modulate
from pixie_fast.tuning.parity import MODES, check, evaluate

from ..model.test_parity import ABLATIONS, tiny
from ..ops.test_faults import leaves_of
from ..support import DEVICE

FP32 = MODES["fp32"]
# The size of each case, and bytes that cut it into tiles with every mix of borders.
TILED = {
    "modulation_field": ((2, 80, 96, 8), 8192),
    "rms_norm_modulate": ((2, 25, 28, 16), 4096),
    "scc_attention": ((2, 80, 96, 8), 32768),
    "dppb": ((2, 80, 96, 8), 32768),
    "layer_norm_mdta": ((2, 25, 28, 16, 2), 4096),
    "layer_norm_gdfn": ((2, 25, 28, 16), 4096),
    "denoising_block": ((2, 25, 28, 16, 2), 4096),
}
every_case = pytest.mark.parametrize("name", TILED)


def both_passes(case, mode=FP32):
    """Inference takes other operators, and more sweeps, than training."""
    check(case.to(DEVICE), mode, backward=False)
    check(case.to(DEVICE), mode)


@every_case
@pytest.mark.parametrize("mode", [name for name in MODES if name != "tf32"])
def test_ops(name, mode, small_tiles):
    counts = small_tiles(TILED[name][1])
    both_passes(cases.CASES[name](*TILED[name][0]), MODES[mode])
    assert min(counts) >= 8


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(2, 14), st.integers(2, 14), st.integers(1, 3), st.integers(1, 300))
def test_odd_denoising_blocks(small_tiles, batch, height, width, heads, pixels):
    small_tiles(pixels * 4 * heads * 4)
    both_passes(cases.denoising_block(batch, height, width, 4 * heads, heads))


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(4, 7), st.booleans(), st.booleans(), st.integers(1, 30))
def test_odd_dppbs(small_tiles, batch, rows, columns, continuous, attention, patches):
    small_tiles(patches * 256 * 5 * 4)
    both_passes(cases.dppb(batch, 16 * rows, 16 * columns, 5, continuous=continuous, attention=attention))


@pytest.mark.parametrize("patch", [1, 5, 8, 10, 32])
@pytest.mark.parametrize("grid", [(1, 1), (5, 7)])
def test_any_patch(patch, grid, small_tiles):
    small_tiles(patch * patch * 3 * 4)
    both_passes(cases.modulation_field(2, grid[0] * patch, grid[1] * patch, 3, patch))


@pytest.mark.parametrize("mode", ["fp32", pytest.param("autocast-bf16", marks=pytest.mark.slow)])
def test_model(mode, small_tiles):
    counts = small_tiles(1 << 16 if mode == "fp32" else 1 << 15)
    both_passes(tiny(1, 150, 190, depth=1), MODES[mode])
    assert max(counts) >= 9 and min(counts) > 1


@pytest.mark.parametrize("mode", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_rms_norm_modulate_overwrites_only_its_own_map(mode, layout):
    case = cases.rms_norm_modulate(2, 9, 13, 24).to(DEVICE, MODES[mode].dtype, memory_format=layout)
    before = {name: x.clone() for name, x in case.inputs.items()}
    out = evaluate(case, MODES[mode], fast=True, backward=False)
    assert out["output"].is_contiguous(memory_format=layout)
    assert all(torch.equal(x, before[name]) for name, x in case.inputs.items())
    check(case, MODES[mode], backward=False, got=out)


@pytest.mark.parametrize("option", ABLATIONS)
def test_ablations(option, small_tiles):
    small_tiles(1 << 15)
    check(tiny(2, depth=1, **{option: False}), FP32, backward=False)


@every_case
def test_each_gradient_alone(name, small_tiles):
    small_tiles(8 * TILED[name][1])
    case = cases.CASES[name](*TILED[name][0]).to(DEVICE, torch.float64)
    leaves, module = [*case.inputs.values(), *case.reference.parameters()], case.fast()
    for x in leaves:
        x.requires_grad_()
    everything = torch.autograd.grad(module(*case.inputs.values()).sum(), leaves)
    for leaf, want in zip(leaves, everything, strict=True):
        for x in leaves:
            x.requires_grad_(x is leaf)
        (got,) = torch.autograd.grad(module(*case.inputs.values()).sum(), leaf)
        assert (got - want).norm() <= 1e-10 * want.norm()


@every_case
@pytest.mark.parametrize("tiled", [False, True])
def test_second_derivative(name, tiled, small_tiles):
    """One pixel is all zero, where a norm has a kink unless its epsilon comes first."""
    small_tiles(8 * TILED[name][1] if tiled else 1 << 30)
    case = cases.CASES[name](*TILED[name][0]).to(DEVICE, torch.float64)
    next(iter(case.inputs.values()))[0, :, 1, 1] = 0
    leaves = [*(x.requires_grad_() for x in case.inputs.values()), *case.reference.parameters()]

    def second(module):
        grads = torch.autograd.grad(module(*case.inputs.values()).square().mean(), leaves, create_graph=True)
        return torch.cat([x.flatten() for x in torch.autograd.grad(sum(g.square().sum() for g in grads), leaves)])

    got, want = second(case.fast()), second(case.reference)
    assert (got - want).norm() <= 1e-9 * want.norm()


@every_case
def test_checkpointing_and_retain_graph(name, small_tiles):
    small_tiles(8 * TILED[name][1])
    module, inputs, leaves = leaves_of(cases.CASES[name](*TILED[name][0]).to(DEVICE))

    def forward(*inputs):
        with pixie_fast.backend("torch"):
            return module(*inputs).square().sum()

    loss = forward(*inputs)
    want = torch.autograd.grad(loss, leaves, retain_graph=True)
    for again in (loss, checkpoint(forward, *inputs, use_reentrant=False)):
        torch.testing.assert_close(torch.autograd.grad(again, leaves), want)


def test_a_hook_on_a_weight_fires_once(small_tiles):
    small_tiles(4096)
    case, seen = cases.denoising_block(1, 20, 20, 8).to(DEVICE), []
    case.reference.norm2.weight.register_hook(seen.append)
    evaluate(case, FP32, fast=True)
    assert len(seen) == 1


def test_hooks_on_blocks_fire_on_a_large_image(monkeypatch, small_tiles):
    """With every limit lowered, so that each step runs in tiles."""
    counts, case, seen = small_tiles(1 << 15), tiny(1, 128, 128, depth=1), []
    monkeypatch.setattr(stream, "LARGE", 0)
    fast = case.fast()
    for block in fast.scales[0].denoise:
        block.register_forward_hook(lambda block, inputs, out: seen.append(out.shape))
    with torch.no_grad():
        check(case, FP32, backward=False, got={"output": fast(*case.inputs.values())})
    assert seen == [(1, 8, 128, 128)] * 2 and min(counts) > 1


def test_training_after_inference_mode(small_tiles):
    """The field's bases outlive the call that made them."""
    small_tiles(7 * 256 * 3 * 4)
    case = cases.dppb(1, 112, 48, 3).to(DEVICE)
    with torch.inference_mode():
        case.fast()(*case.inputs.values())
    check(case, FP32)


def test_small_maps_on_one_thread_avoid_torchs_slow_dilated_convolution(one_thread):
    case = cases.model(1, 64, 64, token_dim=8)
    with torch.profiler.profile() as profile:
        evaluate(case, FP32, fast=True, backward=False)
    names = {event.name for event in profile.events()}
    assert "aten::conv2d" in names and "aten::slow_conv_dilated2d" not in names


def test_training_takes_a_third_of_eagers_memory(small_tiles):
    small_tiles(1 << 18)
    case = cases.model(1, 128, 128, width=16, token_dim=8).to(DEVICE)
    evaluate(case, FP32, fast=True, backward=False)
    ours, eager = (memory.peak_bytes(lambda f=fast: evaluate(case, FP32, fast=f), DEVICE) for fast in (True, False))
    assert ours <= eager / 3


@pytest.mark.parametrize("name", ["layer_norm_mdta", "layer_norm_gdfn"])
@pytest.mark.parametrize(("rows", "bands", "mode"), [(1, 10, "fp32"), (2, 6, "bf16"), (5, 2, "fp32")])
def test_kernels_in_bands(name, rows, bands, mode, launches, monkeypatch):
    case = cases.CASES[name](2, 5, 9, 40 if mode == "bf16" else 8, 2).to(DEVICE)
    monkeypatch.setattr(
        banded.planar, "covers", lambda x, pointwise, backward=False: False
    )  # as for a wide map in 16 bits
    monkeypatch.setattr(banded, "needed_bands", lambda x, dconv: banded.bands(x, 9 * rows))
    with pixie_fast.backend("triton"):
        check(case, MODES[mode])
    assert launches.count("mdta_apply_kernel") + launches.count("gdfn_fwd_kernel") == bands


@pytest.mark.slow
def test_large_model_on_the_kernels(launches, small_tiles, monkeypatch):
    """With every limit lowered, a small image takes the route of a 24 MP one."""
    counts = small_tiles(1 << 15)
    monkeypatch.setattr(stream, "LARGE", 0)
    monkeypatch.setattr(banded, "WHOLE_BYTES", 0)
    monkeypatch.setattr(banded, "BAND_BYTES", 1 << 18)
    with pixie_fast.backend("triton"):
        check(tiny(1, 60, 64, depth=1), FP32, backward=False)
    assert launches.count("bias_gelu_fwd_kernel") == counts[-1] > 1 and launches.count("gdfn_fwd_kernel") > 6


def test_a_black_map_with_a_large_scale_stays_finite_in_fp16():
    """The norm's factor is then 1,000, and must meet the zeros before the scale."""
    x = torch.zeros(1, 4, 4, 8, dtype=torch.float16)
    assert torch.equal(modulate(x, torch.full_like(x, 100), torch.ones_like(x)), torch.ones_like(x))
