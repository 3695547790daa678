"""The options of the two halves of a denoising block, and the widths of other people's models, on every route."""

import pytest
import torch

import pixie_fast
from bench import cases
from pixie_fast.kernels import planar, planar_backward
from pixie_fast.kernels.common import launch
from pixie_fast.ops import banded
from pixie_fast.tuning.parity import MODES, check

from ..support import DEVICE, slow_for

FP32, BOTH = MODES["fp32"], ("weight", "bias")
OPTIONS = {  # each has the convolutions' biases and a bias-free norm, unless it says otherwise
    "mdta": {"heads": 2},
    "gdfn": {},
    "mdta-no-biases": {"heads": 1, "biases": False},
    "mdta-alone": {"heads": 1, "norm": (), "residual": False},
    "gdfn-alone": {"norm": (), "residual": False, "biases": False},
    "gdfn-no-norm": {"norm": ()},
    "ungated": {"norm": BOTH, "gated": False, "residual": False},
}


def half(name, *size, **options):
    """The input's mean is far from zero, so that it shows whether the norm takes it out."""
    case = cases.half(*size, **{"hidden": 21} | OPTIONS[name] | options).to(DEVICE)
    case.inputs["x"].add_(1)
    return case


@pytest.fixture
def planar_in_fp32(monkeypatch):
    """The route only runs in 16 bits, whose bound is too loose to show a small fault."""
    monkeypatch.setattr(planar, "covers", lambda x, pointwise, backward=False: True)
    monkeypatch.setattr(planar_backward, "settings", lambda *key: launch.settings(*key) | {"PACKED": 0, "STAGES": 1})


@pytest.mark.parametrize("name", OPTIONS)
def test_stored_route(name, launches):
    check(half(name, 2, 3, 18, 12), FP32)
    assert "dconv_pointwise_kernel" in launches


@pytest.mark.parametrize("name", slow_for(OPTIONS, "gdfn-no-norm", "mdta-no-biases", "gdfn-alone"))
def test_planar_route(name, launches, planar_in_fp32):
    """44 channels are three parts, the last with padding. As one head, they are a wide one."""
    check(half(name, 2 if name == "mdta" else 1, 3, 34, 44), FP32)
    assert "dconv_planar_bwd_kernel" in launches and "dconv_pointwise_kernel" not in launches


@pytest.mark.parametrize("name", slow_for(OPTIONS, "gdfn-no-norm", "mdta-no-biases", "gdfn-alone", "mdta-alone"))
def test_wide_maps(name, launches):
    check(half(name, 2, 2, 5, 136), FP32)
    assert "dconv_weights_kernel" in launches and "dconv_pointwise_kernel" not in launches


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("mode", ["fp32", "autocast-bf16"])
@pytest.mark.parametrize("tile", [1 << 11, 1 << 20])
def test_portable_path(name, mode, tile, small_tiles):
    counts = small_tiles(tile)
    with pixie_fast.backend("torch"):
        check(half(name, 2, 11, 13, 12), MODES[mode])
    assert (max(counts) > 4) == (tile < 1 << 20)


@pytest.mark.parametrize("name", slow_for(["mdta", "ungated"], "mdta"))
def test_in_bands(name, launches, monkeypatch):
    monkeypatch.setattr(banded, "needed_bands", lambda x, dconv: banded.bands(x, 10))
    check(half(name, 1, 5, 5, 136), FP32, backward=False)
    assert launches.count("dconv_weights_kernel") >= 3


@pytest.mark.parametrize("name", slow_for(OPTIONS, *list(OPTIONS)[:-1]))
@pytest.mark.parametrize("mode", slow_for(["autocast-bf16", "fp16"], "fp16"))
def test_16_bits(name, mode, launches):
    check(half(name, 1, 5, 14, 48), MODES[mode])
    assert "dconv_planar_bwd_kernel" in launches


PUBLISHED = [(48, 1), (96, 1), (96, 2), (160, 4), (192, 4), (320, 4), (384, 8), (704, 4)]
IN_CI = [(96, 1, "bf16"), (96, 2, "tf32"), (384, 8, "bf16"), (704, 4, "fp32")]


@pytest.mark.parametrize(
    ("channels", "heads", "mode"),
    [
        pytest.param(*x, mode, marks=pytest.mark.slow if (*x, mode) in IN_CI else pytest.mark.exhaustive)
        for x in PUBLISHED
        for mode in ("fp32", "tf32", "bf16")
    ],
)
def test_published_widths(channels, heads, mode, launches):
    """Restormer's and PromptIR's. The hidden width is cut, past 96 channels, for the interpreter's sake."""
    for name, options in (("mdta", {"heads": heads}), ("gdfn", {"hidden": 255 if channels == 96 else 45})):
        check(half(name, 1, 3, 7, channels, biases=False, **options), MODES[mode])
    assert ("dconv_planar_bwd_kernel" in launches) == (channels <= 96 and mode == "bf16")


@pytest.mark.parametrize("channels", [12, 136])
def test_only_the_biases_learn(channels, launches):
    case = half("gdfn", 1, 2, 5, channels)
    for name, parameter in case.reference.named_parameters():
        parameter.requires_grad_(name.endswith("_bias"))
    check(cases.OpCase(case.reference, case.inputs, frozen=("x",)), FP32)
    assert "dconv_pointwise_bwd_kernel" not in launches


def test_wrong_options_are_named():
    x, vector, weights = torch.ones(1, 8, 2, 2), torch.ones(8), pixie_fast.reference.GDFN(8, 1).weights
    with pytest.raises(TypeError, match=r"^weight must be a floating-point tensor"):
        pixie_fast.ops.layer_norm_gdfn(x, None, vector, weights)
    with pytest.raises(ValueError, match=r"^pointwise_bias must have shape \[16\]"):
        pixie_fast.ops.layer_norm_gdfn(x, vector, None, weights, pixie_fast.ops.Biases(vector, vector, vector))
    with pytest.raises(ValueError, match=r"^project_in_weight must have shape \[8, 8, 1, 1\]"):
        pixie_fast.ops.layer_norm_gdfn(x, vector, None, weights, gated=False)
