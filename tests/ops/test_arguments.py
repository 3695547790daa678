"""Wrong arguments are named before any launch, and what no kernel covers takes the portable path."""

import threading
import warnings

import pytest
import torch

import pixie_fast
from bench import cases
from pixie_fast import ops, reference
from pixie_fast.ops import routing
from pixie_fast.tuning.parity import MODES, check

from ..support import DEVICE, python


def arguments():
    """For each op: a function of keyword tensors, and right values for them."""
    x = torch.randn(1, 8, 16, 32)
    mdta, gdfn = reference.MDTA(8, 2).weights._asdict(), reference.GDFN(8).weights._asdict()
    block = reference.DPPB(8).weights
    norm = {"x": x, "weight": torch.ones(8), "bias": torch.ones(8)}
    return {
        "modulation_field": (ops.modulation_field, {"m": x, "weight": torch.ones(8, 1, 3, 3), "bias": torch.ones(8)}),
        "rms_norm_modulate": (ops.rms_norm_modulate, {"x": x, "scale": x, "shift": x}),
        "gated_residual": (ops.gated_residual, {"x": x, "gate": x, "update": x}),
        "bias_gelu": (ops.bias_gelu, {"x": x, "bias": torch.ones(8)}),
        "scc_attention": (
            lambda x, **w: ops.scc_attention(x, ops.SCCWeights(**w)),
            {"x": x, **block.attention._asdict()},
        ),
        "layer_norm_mdta": (
            lambda x, weight, bias, **w: ops.layer_norm_mdta(x, weight, bias, ops.MDTAWeights(**w)),
            norm | mdta,
        ),
        "layer_norm_gdfn": (
            lambda x, weight, bias, **w: ops.layer_norm_gdfn(x, weight, bias, ops.GDFNWeights(**w)),
            norm | gdfn,
        ),
        "dppb": (
            lambda x, m, **w: ops.dppb(
                x, m, ops.DPPBWeights(**w, attention=ops.SCCWeights(*(t.to(DEVICE) for t in block.attention)))
            ),
            {"x": x, "m": torch.randn(1, 48, 1, 2), **dict(zip(block._fields[:6], block, strict=False))},
        ),
    }


WRONG = {
    "rank": (ValueError, lambda x: x[None]),
    "shape": (ValueError, lambda x: torch.cat([x, x], dim=-1)),
    "dtype": (TypeError, lambda x: x.half()),
    "integer": (TypeError, lambda x: x.long()),
    "device": (ValueError, lambda x: x.to("meta")),
    "not a tensor": (TypeError, lambda x: 1.0),
}


@pytest.mark.parametrize("op", arguments())
@pytest.mark.parametrize("fault", WRONG)
def test_the_wrong_argument_is_named(op, fault, launches):
    function, right = arguments()[op]
    right = {name: x.to(DEVICE) for name, x in right.items()}
    error, spoil = WRONG[fault]
    # The first argument sets the shape, dtype and device that the others must have.
    for name in list(right)[fault in ("shape", "dtype", "device") :]:
        with pytest.raises(error, match=f"^{name} "):
            function(**right | {name: spoil(right[name])})
    assert not launches


def test_partial_patches_and_wrong_heads_are_refused():
    x = torch.randn(1, 8, 16, 24)
    with pytest.raises(ValueError, match=r"^x must .* multiples of 16"):
        pixie_fast.SCC(8)(x)
    with pytest.raises(ValueError, match=r"^x must .* multiples of 16"):
        pixie_fast.DPPB(8)(x, torch.randn(1, 256, 1, 1))
    with pytest.raises(ValueError, match=r"^prompt must have shape \[1, 256, 1, 1\]"):
        pixie_fast.DPPB(8)(x[..., :16], torch.randn(1, 255, 1, 1))
    with pytest.raises(ValueError, match=r"^patch must"):
        ops.modulation_field(x, torch.ones(8, 1, 3, 3), torch.ones(8), patch=0)
    with pytest.raises(ValueError, match=r"^temperature has 3 heads"):
        ops.layer_norm_mdta(
            x, x[0, :, 0, 0], x[0, :, 0, 0], reference.MDTA(8).weights._replace(temperature=torch.ones(3, 1, 1))
        )


UNCOVERED = {
    "patch of 8, 16 or 32": lambda: cases.modulation_field(1, 6, 9, 8, patch=3),
    "64 channels in a token": lambda: cases.scc_attention(1, 32, 48, 2, attn_dim=72),
    "256 channels in a head": lambda: cases.layer_norm_mdta(1, 4, 5, 264),
    "1024 channels": lambda: cases.layer_norm_gdfn(1, 2, 2, 1032, 0.1),
    "4096 channels": lambda: cases.rms_norm_modulate(1, 2, 2, 4100),
    "torch.float64": lambda: cases.gated_residual(1, 4, 4, 8).to(torch.float64),
}


@pytest.mark.parametrize("reason", UNCOVERED)
def test_uncovered_input_warns_once_and_raises_under_triton(reason, monkeypatch):
    monkeypatch.setattr(routing, "KERNEL_DEVICES", (DEVICE.type,))
    monkeypatch.setattr(routing, "_warned", set())
    case = UNCOVERED[reason]().to(DEVICE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [case.fast()(*case.inputs.values()) for _ in range(2)]
    messages = [str(w.message) for w in caught if w.category is pixie_fast.PortablePathWarning]
    assert len(messages) == 1 and reason in messages[0]
    torch.testing.assert_close(outputs[1], case.reference(*case.inputs.values()))
    with pixie_fast.backend("triton"), pytest.raises(NotImplementedError, match=reason):
        case.fast()(*case.inputs.values())


def test_backend_nests_and_belongs_to_its_thread(launches):
    case = cases.gated_residual(1, 4, 4, 8).to(DEVICE)
    seen = []
    with pixie_fast.backend("torch"):
        thread = threading.Thread(
            target=lambda: seen.append(routing.route("op", case.inputs["x"]) is routing.Route.KERNELS)
        )
        thread.start()
        thread.join()
        check(case, MODES["fp32"])
    assert seen == [DEVICE.type == "cuda"] and not launches
    check(case, MODES["fp32"])
    assert launches
    with pytest.raises(ValueError, match="'triton' or 'torch'"), pixie_fast.backend("cuda"):
        pass


@pytest.mark.parametrize(
    ("preamble", "reason"), [("sys.modules['triton'] = None", "Triton is not installed"), ("", "need a GPU")]
)
def test_without_triton_or_a_gpu(preamble, reason):
    script = f"""
import sys
{preamble}
import torch, pixie_fast
model = pixie_fast.PixIE(encoder=None, width=8, token_dim=4)
image, tokens = torch.rand(1, 3, 20, 30), torch.rand(1, 4, 2, 2)
model(image, tokens).sum().backward()
assert not [name for name in sys.modules if name.startswith("pixie_fast.kernels")]
try:
    with pixie_fast.backend("triton"):
        model(image, tokens)
except NotImplementedError as error:
    print(error)
"""
    assert reason in python("-W", "error::UserWarning", "-c", script)
