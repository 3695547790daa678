"""Every kernel, as it is really launched, compiles for each target and fits it."""

import importlib
import json
import pkgutil

import pytest

import pixie_fast.kernels
from bench import cases
from bench.compiler import SHARED_LIMITS, is_nvidia

from ..support import python, slow_for

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
SIZE = (2, 64, 128)
OPS = [(build.__name__, SIZE, {}) for build in cases.OPS]
WIDE_DPPB = ("dppb", SIZE, {"channels": 64})
WIDE_BLOCK = ("denoising_block", SIZE, {"channels": 160, "heads": 5})  # past the planar route
ENCODER = ("encoder", (1, 32, 32), {})
BETWEEN_BLOCKS = ("model", SIZE, {"denoise": False, "dppb": False})
LPIPS = ("lpips", SIZE, {})
MODEL = [*OPS, ("model", SIZE, {})]
OTHERS = [
    ("model", SIZE, {"width": 64, "attn_dim": 64}),
    ("model", SIZE, {"width": 24, "attn_dim": 32}),
    ("dppb", SIZE, {"channels": 16}),
    ("dppb", SIZE, {"attention": False}),
    ("denoising_block", SIZE, {"channels": 16}),
    ("denoising_block", SIZE, {"channels": 96, "heads": 1}),
    ("denoising_block", SIZE, {"channels": 384, "heads": 8}),
]
# These only touch weights or partial sums.
SMALL_KERNELS = ("add_partials", "mdta_mix", "mdta_softmax")
NO_DOTS = (*SMALL_KERNELS, "rms_norm", "gated_residual", "bias_gelu", "field_knots_kernel", "field_tokens")
NO_DOTS += ("layer_norm", "rotary")
NO_DOTS += ("lpips",)
PLANAR_BACKWARD = {"dconv_planar_bwd_kernel", "mdta_mix_bwd_kernel"}
PLANAR = {"gdfn_planar_kernel", "mdta_planar_gram_kernel", "mdta_planar_apply_kernel", "mdta_mix_kernel"}
UNUSED = {"gfx942": PLANAR_BACKWARD, "gfx1201": PLANAR | PLANAR_BACKWARD}


def compile_all(target, jobs):
    return json.loads(python("-m", "tests.kernels.compile_job", target, json.dumps(jobs)))


def assert_fits(found, target, mode):
    def failing(fault):
        return [(x["kernel"], x["settings"]) for x in found if fault(x)]

    assert found
    assert failing(lambda x: x["shared_bytes"] > SHARED_LIMITS[target]) == []
    assert failing(lambda x: x["atomics"]) == []
    if "16" in mode:
        assert failing(lambda x: x["spilled_bytes"]) == []
        assert failing(lambda x: not x["tensor_cores"] and not x["kernel"].startswith(NO_DOTS)) == []
    if "16" in mode and is_nvidia(target):
        assert failing(lambda x: not x["wide_access"] and not x["kernel"].startswith(SMALL_KERNELS)) == []


def all_kernels():
    modules = pkgutil.walk_packages(pixie_fast.kernels.__path__, "pixie_fast.kernels.")
    return {
        name for module in modules for name in vars(importlib.import_module(module.name)) if name.endswith("_kernel")
    }


@pytest.mark.parametrize("target", slow_for(SHARED_LIMITS, "sm_80", "sm_86", "sm_120", "gfx942", "gfx1201"))
def test_every_kernel_in_bf16(target):
    found = compile_all(
        target, [("bf16", *job) for job in (*OPS, WIDE_DPPB, WIDE_BLOCK, ENCODER, BETWEEN_BLOCKS, LPIPS)]
    )
    assert_fits(found, target, "bf16")
    assert {x["kernel"] for x in found} >= all_kernels() - UNUSED.get(target, set())


@slow
def test_a_new_size_compiles_nothing():
    sizes = [SIZE, (1, 16, 16), (3, 48, 272), (16, 256, 256), (1, 4000, 6000)]
    jobs = [("bf16", name, size, {}) for size in sizes for name, _, _ in OPS]
    assert [x["kernel"] for x in compile_all("sm_90", jobs) if x["job"] >= len(OPS)] == []


@pytest.mark.parametrize("target", SHARED_LIMITS)
@pytest.mark.parametrize(
    ("mode", "backward"),
    [
        pytest.param("bf16", True, marks=slow),
        pytest.param("fp16", False, marks=slow),
        pytest.param("fp16", True, marks=exhaustive),
    ],
)
def test_the_whole_model(target, mode, backward):
    """`train` uses bf16, and `enhance` fp16."""
    assert_fits(compile_all(target, [(mode, *job, backward) for job in MODEL]), target, mode)


@pytest.mark.parametrize(
    ("target", "mode"),
    [
        pytest.param("sm_86", "tf32", marks=slow),
        pytest.param("gfx942", "fp32", marks=slow),
        pytest.param("sm_90", "autocast-bf16", marks=slow),
        pytest.param("sm_90", "tf32", marks=exhaustive),
        pytest.param("sm_86", "autocast-fp16", marks=exhaustive),
    ],
)
def test_other_modes(target, mode):
    assert_fits(compile_all(target, [(mode, *job) for job in MODEL]), target, mode)


@exhaustive
@pytest.mark.parametrize(
    ("target", "mode"), [("sm_86", "bf16"), ("sm_90", "bf16"), ("gfx942", "bf16"), ("sm_86", "tf32")]
)
def test_other_widths(target, mode):
    assert_fits(compile_all(target, [(mode, *job) for job in OTHERS]), target, mode)
