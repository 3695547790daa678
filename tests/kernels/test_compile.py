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
]
RESTORMER = ("restormer", (2, 64, 128), {"depths": (1, 1, 1, 1)})
FAMILY = [  # PromptIR's widths, biases, and Retinexformer's network
    *(("denoising_block", SIZE, {"channels": channels, "heads": 4}) for channels in (160, 320, 704)),
    *(("restormer_half", SIZE, {"channels": 96, "heads": heads}) for heads in (0, 1)),
    *(("restormer_half", SIZE, {"channels": c, "hidden": 4 * c, "gated": False, "biases": False}) for c in (40, 160)),
]
# These only touch weights or partial sums.
SMALL_KERNELS = ("add_partials", "mdta_mix", "mdta_softmax", "mdta_cosines", "dconv_weights")
PLANAR_BACKWARD = {"dconv_planar_bwd_kernel", "mdta_mix_bwd_kernel", "mdta_cosines_bwd_kernel"}
PLANAR = {"gdfn_planar_kernel", "mdta_planar_gram_kernel", "mdta_planar_apply_kernel", "mdta_mix_kernel"}
UNUSED = {"gfx942": PLANAR_BACKWARD, "gfx1201": PLANAR | PLANAR_BACKWARD}


def compile_all(target, jobs):
    return json.loads(python("-m", "tests.kernels.compile_job", target, json.dumps(jobs)))


def assert_fits(found, target, mode, spill=0):
    def failing(fault):
        return [(x["kernel"], x["settings"]) for x in found if fault(x)]

    assert found
    assert failing(lambda x: x["shared_bytes"] > SHARED_LIMITS[target]) == []
    assert failing(lambda x: x["atomics"]) == []
    if "16" in mode:
        assert failing(lambda x: x["spilled_bytes"] > spill) == []
        assert failing(lambda x: x["dots"] and not x["tensor_cores"]) == []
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


@pytest.mark.parametrize(
    ("target", "mode"),
    [
        pytest.param(target, mode, marks=slow if (target, mode) == ("sm_90", "bf16") else exhaustive)
        for target in SHARED_LIMITS
        for mode in ("bf16", "tf32")
    ],
)
def test_restormer(target, mode):
    """Off Hopper and CDNA, a head of 96 channels leaves a few values no register."""
    spill = {"sm_90": 0, "gfx942": 0, "gfx1201": 512}.get(target, 128)
    assert_fits(compile_all(target, [(mode, *RESTORMER)]), target, mode, spill)


@exhaustive
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
@pytest.mark.parametrize("mode", ["bf16", "tf32"])
def test_restormer_s_family(target, mode):
    assert_fits(compile_all(target, [(mode, *job) for job in FAMILY]), target, mode, spill=512)
