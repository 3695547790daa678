"""The encoder on the kernels, against timm's own forward."""

import pytest
import torch
from torch import nn

from pixie_fast import reference
from pixie_fast.model import encoder
from pixie_fast.reference.encoder import DINOV2, DINOV3
from pixie_fast.tuning.blocks import Case
from pixie_fast.tuning.parity import MODES, check

from ..support import DEVICE, slow_for

REGISTERS = "vit_small_patch14_reg4_dinov2.lvd142m"


@torch.no_grad()
def random_case(name):
    """A fresh model's layer scales are 1e-5, which would hide every fault."""
    module = reference.Encoder(name, pretrained=False)
    for key, parameter in module.vit.named_parameters():
        if parameter.dim() == 1 or "token" in key or "pos_embed" in key:
            parameter.normal_(1 if "norm" in key and key.endswith("weight") else 0, 0.3)
        elif "qkv" in key:
            parameter.mul_(3)
    return Case(module, {"image": torch.rand(2, 3, 32, 48)}).to(DEVICE)


@pytest.mark.parametrize("name", slow_for([DINOV3, DINOV2, REGISTERS], REGISTERS))
@pytest.mark.parametrize("mode", slow_for(["fp32", "autocast-fp16", "bf16"], "bf16"))
def test_parity(name, mode, launches):
    check(random_case(name), MODES[mode], backward=False)
    assert launches.count("layer_norm_kernel") == 28
    assert launches.count("rotary_kernel") == (12 if name == DINOV3 else 0)


def test_a_changed_encoder_runs_timms_forward(launches):
    changes = [
        lambda vit: setattr(vit.rope, "normalize_coords", "max"),
        lambda vit: setattr(vit.blocks[5].attn, "q_norm", nn.LayerNorm(64).to(DEVICE)),
        lambda vit: setattr(vit.blocks[1].norm2, "bias", None),
        lambda vit: vit.blocks[0].register_forward_hook(lambda layer, inputs, out: 2 * out),
    ]
    plain = random_case(DINOV3)
    assert encoder.is_plain(plain.reference.vit)
    for change in changes:
        case = plain.to(DEVICE)
        change(case.reference.vit)
        assert torch.equal(case.fast()(*case.inputs.values()), case.reference(*case.inputs.values()))
    assert not launches
