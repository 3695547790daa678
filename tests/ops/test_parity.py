"""Outputs and gradients of every op, on the kernels and on the portable path, by the parity rule."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import pixie_fast
from bench import cases
from pixie_fast.kernels import dppb_backward, dppb_step_backward, planar, planar_backward
from pixie_fast.kernels.common import launch
from pixie_fast.tuning.parity import MODES, check

from ..support import DEVICE, every_op, slow_for

# Each case crosses a tile's edge on both axes, and has padded channels.
TYPICAL = {
    "modulation_field": (1, 32, 144, 24),
    "rms_norm_modulate": (2, 9, 13, 24),
    "gated_residual": (2, 9, 13, 24),
    "bias_gelu": (2, 21, 31, 24),
    "scc_attention": (2, 48, 80, 12),
    "layer_norm_mdta": (1, 7, 66, 24),
    "layer_norm_gdfn": (1, 7, 66, 12),
    "dppb": (1, 32, 64, 16),
}
DCONV_BACKWARD = {"dconv_pointwise_kernel", "dconv_depthwise_bwd_kernel", "dconv_pointwise_bwd_kernel"}
MDTA = DCONV_BACKWARD | {
    f"mdta_{name}_kernel" for name in ("gram", "softmax", "apply", "apply_bwd", "softmax_bwd", "qkv_bwd")
}
SCC = MDTA | {"scc_compress_kernel", "scc_expand_kernel", "scc_weight_bwd_kernel"}
KNOTS = {"field_knots_kernel", "field_tokens_bwd_kernel"}
KERNELS = {
    "modulation_field": KNOTS | {"field_fwd_kernel", "field_terms_bwd_kernel"},
    "rms_norm_modulate": {"rms_norm_modulate_fwd_kernel", "rms_norm_modulate_bwd_kernel"},
    "gated_residual": {"gated_residual_fwd_kernel", "gated_residual_bwd_kernel"},
    "bias_gelu": {"bias_gelu_fwd_kernel", "bias_gelu_bwd_kernel"},
    "scc_attention": SCC,
    "layer_norm_mdta": MDTA,
    "layer_norm_gdfn": DCONV_BACKWARD | {"gdfn_fwd_kernel", "gdfn_gate_bwd_kernel"},
    "dppb": KNOTS
    | MDTA
    | {f"dppb_{name}_kernel" for name in ("compress", "ffn", "ffn_bwd", "expand_bwd", "compress_bwd")},
}
SHARED = {"dconv_pointwise_bwd_kernel", "mdta_softmax_kernel", "mdta_softmax_bwd_kernel"}  # by both routes
PLANAR = {  # in 16 bits, these take the place of the others
    "layer_norm_mdta": {f"mdta_{name}_kernel" for name in ("planar_gram", "mix", "planar_apply", "mix_bwd")},
    "layer_norm_gdfn": {"gdfn_planar_kernel"},
}
FP32, BF16 = MODES["fp32"], MODES["bf16"]
batches = st.integers(1, 2)


def run(case, mode=FP32, **options):
    check(case.to(DEVICE), mode, **options)


@every_op
@pytest.mark.parametrize("mode", MODES)
def test_kernels(op, mode, launches, long_loops):
    run(cases.CASES[op](*TYPICAL[op]), MODES[mode])
    if op in PLANAR and "16" in mode:
        assert KERNELS[op] & set(launches) == KERNELS[op] & SHARED
        assert PLANAR[op] | {"dconv_planar_bwd_kernel"} <= set(launches)
    elif op in PLANAR and mode == "tf32":  # only forward is planar
        assert PLANAR[op] - {"mdta_mix_bwd_kernel"} | DCONV_BACKWARD <= set(launches)
    else:
        assert KERNELS[op] <= set(launches)


@every_op
@pytest.mark.parametrize("mode", [name for name in MODES if name != "tf32"])
def test_portable_path(op, mode, launches):
    with pixie_fast.backend("torch"):
        run(cases.CASES[op](*TYPICAL[op]), MODES[mode])
    assert not launches


@pytest.mark.parametrize("op", ["rms_norm_modulate", "gated_residual", "bias_gelu"])
@given(batch=batches, height=st.integers(1, 23), width=st.integers(1, 23), channels=st.integers(3, 200))
def test_odd_pointwise(op, batch, height, width, channels, launches):
    run(cases.CASES[op](batch, height, width, channels))


@given(batches, st.integers(1, 3), st.integers(1, 18), st.integers(1, 40), st.sampled_from([8, 16, 32]))
def test_odd_fields(launches, batch, rows, columns, channels, patch):
    run(cases.modulation_field(batch, rows * patch, columns * patch, channels, patch))


@pytest.mark.slow
@given(batches, st.integers(2, 9), st.integers(2, 19), st.integers(1, 9), st.integers(2, 40), st.integers(1, 6))
@example(batch=2, rows=9, columns=35, channels=3, attn_dim=5, patch=2)  # several tiles of tokens in each program
def test_odd_scc(launches, batch, rows, columns, channels, attn_dim, patch):
    run(cases.scc_attention(batch, rows * patch, columns * patch, channels, attn_dim, patch))


@pytest.mark.slow
@given(batches, st.integers(2, 9), st.integers(2, 19), st.integers(3, 19), st.integers(1, 3))
def test_odd_mdta(launches, batch, height, width, head, heads):
    run(cases.layer_norm_mdta(batch, height, width, head * heads, heads))


@given(batches, st.integers(1, 9), st.integers(1, 19), st.integers(3, 35), st.sampled_from([1.0, 2.66]))
def test_odd_gdfn(launches, batch, height, width, channels, expansion):
    run(cases.layer_norm_gdfn(batch, height, width, channels, expansion))


@pytest.mark.slow
@given(batches, st.integers(1, 2), st.integers(2, 5), st.integers(3, 20), st.booleans())
@example(batch=2, rows=3, columns=9, channels=5, attention=True)  # two strips, and programs that take several rows
def test_odd_dppb(launches, long_loops, batch, rows, columns, channels, attention):
    run(cases.dppb(batch, 16 * rows, 16 * columns, channels, attention=attention))


@pytest.mark.parametrize("op", ["layer_norm_mdta", "layer_norm_gdfn"])
@pytest.mark.parametrize("family", slow_for(["hopper", "rdna"], "rdna"))
@given(batch=batches, height=st.integers(1, 19), width=st.integers(2, 70), half=st.integers(2, 16))
def test_planar_route_to_fp32_precision(op, family, batch, height, width, half, launches, monkeypatch):
    """It only runs in 16 bits, whose bound is too loose to show a small fault."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(launch, "family", lambda device: family)
    monkeypatch.setattr(planar, "covers", lambda x, pointwise, backward=False: not backward)
    run(cases.CASES[op](batch, height, width, 2 * half, 2), backward=False)
    assert {name for name in PLANAR[op] if "bwd" not in name} <= set(launches)


@pytest.mark.parametrize(
    ("op", "size", "settings"),
    [
        ("layer_norm_mdta", (2, 8, 33, 20, 2), {"RUN": 8}),
        ("layer_norm_gdfn", (2, 8, 33, 14), {"RUN": 2}),
        ("layer_norm_gdfn", (1, 2, 3, 5), {"RUN": 4, "apart": 1}),
        pytest.param("layer_norm_mdta", (1, 9, 37, 72, 3), {"RUN": 4, "apart": 1}, marks=pytest.mark.slow),
        pytest.param("layer_norm_mdta", (1, 1, 70, 32, 1), {"RUN": 2}, marks=pytest.mark.slow),
    ],
)
def test_planar_backward_to_fp32_precision(op, size, settings, launches, monkeypatch):
    monkeypatch.setattr(planar, "covers", lambda x, pointwise, backward=False: backward)
    monkeypatch.setattr(planar_backward, "settings", lambda *key: launch.settings(*key) | settings | {"PACKED": 0})
    run(cases.CASES[op](*size))
    assert "dconv_planar_bwd_kernel" in launches


@pytest.mark.parametrize(
    ("channels", "attn_dim", "mode"),
    [
        pytest.param(32, 64, "fp32", marks=pytest.mark.slow),
        (40, 16, "bf16"),
        pytest.param(72, 32, "fp32", marks=pytest.mark.slow),
        pytest.param(64, 32, "fp32", marks=pytest.mark.slow),
        pytest.param(128, 16, "bf16", marks=pytest.mark.slow),
    ],
)
def test_wide_dppb(channels, attn_dim, mode, launches):
    """Past 32 channels the FFN's weight gradients have their own kernel. Past a slice of 32 KB, so has SCC."""
    run(cases.dppb(1, 16, 48, channels, attn_dim=attn_dim), MODES[mode])
    assert "dppb_ffn_kernel" in launches
    assert "ffn_weight_bwd_kernel" in launches
    assert ("scc_weight_bwd_kernel" in launches) == (channels > 64 or attn_dim > 16)


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        ((2, 16, 48, 12), {"RESIDENT": 1, "BLOCK_H": 64, "TOKENS": 2}),
        ((1, 16, 80, 20), {"RESIDENT": 1, "BLOCK_H": 64, "TOKENS": 4, "BLOCK_C": 16}),
        ((1, 16, 32, 6), {"TWICE": 1, "BLOCK_H": 16, "slice_bytes": 0}),
    ],
)
def test_dppb_backward_to_fp32_precision(size, settings, launches, long_loops, monkeypatch):
    """With settings that only 16 bits take by default, whose bound is too loose to show a small fault."""

    def changed(*key):
        return {name: settings.get(name, value) for name, value in launch.settings(*key).items()}

    for module in (dppb_backward, dppb_step_backward):
        monkeypatch.setattr(module, "settings", changed)
    run(cases.dppb(*size))
    assert ("ffn_weight_bwd_kernel" in launches) == ("TWICE" in settings)


@pytest.mark.parametrize(
    "options", [pytest.param({"channels": 136}, marks=pytest.mark.slow), {"channels": 8, "continuous": False}]
)
def test_dppb_step_by_step(options, launches):
    run(cases.dppb(1, 32, 48, **options))
    assert KERNELS["rms_norm_modulate"] | KERNELS["gated_residual"] | SCC <= set(launches)


@pytest.mark.parametrize("mode", ["autocast-bf16", "autocast-fp16"])
@pytest.mark.parametrize("op", ["layer_norm_mdta", "bias_gelu", "dppb"])
def test_autocast_with_16_bit_maps_and_fp32_weights(op, mode, launches):
    """As inside the model, where the maps come out of a convolution."""
    case = cases.CASES[op](*TYPICAL[op]).to(DEVICE)
    inputs = [x.to(MODES[mode].autocast) for x in case.inputs.values()]
    with MODES[mode].casting(DEVICE):
        got, eager = case.fast()(*inputs), case.reference(*inputs)
    want = case.to(torch.float64).reference(*(x.double() for x in inputs))
    assert got.dtype == eager.dtype == MODES[mode].autocast
    assert (got - want).norm() <= 2 * (eager - want).norm()
