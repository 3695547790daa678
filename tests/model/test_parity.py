"""The whole fast model against the reference."""

import copy

import pytest
import torch
import torch.nn.functional as F

import pixie_fast
from bench import cases
from pixie_fast import reference
from pixie_fast.tuning.parity import MODES, check, conditioned

from ..support import DEVICE, slow_for

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
ABLATIONS = ["denoise", "mrpe", "dppb", "prompted", "continuous", "attention"]


def tiny(batch=1, height=50, image_width=70, depth=4, **options):
    """The interpreter takes seconds a block, so most tests keep only `depth` of the four DPPBs at each scale."""
    case = cases.model(batch, height, image_width, **{"width": 8, "token_dim": 8} | options)
    for scale in case.reference.scales:
        del scale.blocks[depth if DEVICE.type == "cpu" else 4 :]
    return case.to(DEVICE)


@pytest.mark.parametrize(
    ("mode", "image_width"),
    [
        ("fp32", 60),
        pytest.param("autocast-bf16", 60, marks=slow),
        *(pytest.param(m, 70, marks=exhaustive) for m in MODES),
    ],
)
def test_kernels(mode, image_width, launches, long_loops):
    check(tiny(image_width=image_width, depth=1), MODES[mode])
    gdfn = "gdfn_planar_kernel" if "16" in mode else "gdfn_fwd_kernel"
    assert {"dppb_ffn_kernel", "dppb_ffn_bwd_kernel", gdfn, "gelu_conv_bwd_kernel"} <= set(launches)


@exhaustive
@pytest.mark.parametrize(("width", "attn_dim"), [(16, 32), (64, 64)])
def test_other_widths(width, attn_dim, launches, long_loops):
    check(tiny(1, 64, 64, depth=1, width=width, attn_dim=attn_dim), MODES["fp32"], backward=width < 64)
    assert "dppb_ffn_kernel" in launches


@pytest.mark.parametrize("option", ABLATIONS)
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=exhaustive)])
def test_ablations(option, backend, launches, long_loops):
    with pixie_fast.backend(backend):
        check(tiny(depth=1, **{option: False}), MODES["fp32"])
    assert bool(launches) == (backend == "triton")


PORTABLE_MODES = [name for name in MODES if name != "tf32"]


@pytest.mark.parametrize("mode", slow_for(PORTABLE_MODES, *PORTABLE_MODES[1:]))
def test_portable_path(mode):
    case = tiny(2, 70, 130)
    if "bf16" in mode:  # plain noise cancels these sums to within the rounding of bf16
        case = conditioned(case, [f"scales.0.denoise.{block}.attn.temperature" for block in range(2)])
    with pixie_fast.backend("torch"):
        check(case, MODES[mode])


@pytest.mark.parametrize("size", slow_for([(0, 20, 30), (1, 1, 1), (1, 200, 3)], (1, 1, 1)))
def test_odd_sizes(size, launches):
    with pixie_fast.backend("torch" if size[1] > 64 else "triton"):
        check(tiny(*size, depth=1), MODES["fp32"], backward=size[0] == 0)


def test_tokens_on_any_grid():
    case = tiny()
    case.inputs["tokens"] = torch.randn(1, 8, 7, 3, device=DEVICE)
    check(case, MODES["fp32"])


@slow
@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_flat_image_in_fp16_is_finite(value, backend):
    model = pixie_fast.PixIE(encoder=None, width=8, prompted=False).to(DEVICE, torch.float16)
    size = (400, 600) if backend == "torch" or DEVICE.type == "cuda" else (64, 64)
    with pixie_fast.backend(backend), torch.no_grad():
        assert model(torch.full((1, 3, *size), value, device=DEVICE, dtype=torch.float16)).isfinite().all()


@slow
def test_training_follows_the_reference_step_for_step(launches, long_loops):
    """From the real initialisation, where every gate is zero and has to open."""
    eager = reference.PixIE(encoder=None, width=8, token_dim=8).to(DEVICE)
    for scale in eager.scales:
        del scale.blocks[1:], scale.denoise[1:], scale.merge[1:], scale.down[2:]
    fast = pixie_fast.fuse(copy.deepcopy(eager))
    target = F.interpolate(torch.rand(1, 3, 4, 4), size=64, mode="bicubic").to(DEVICE)
    image, tokens = 0.2 * target + 0.01 * torch.randn_like(target), torch.randn(1, 8, 4, 4, device=DEVICE)

    def train(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        for _ in range(4 if DEVICE.type == "cpu" else 20):
            loss = F.mse_loss(model(image, tokens), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    want = list(train(eager))
    assert list(train(fast)) == pytest.approx(want, rel=1e-4 if DEVICE.type == "cpu" else 1e-2)
    assert want[-1] < 0.8 * want[0] and "dppb_ffn_bwd_kernel" in launches
