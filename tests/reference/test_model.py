"""The reference is the paper's model, with the stored names and the start that the docs promise."""

import math

import pytest
import torch
import torch.nn.functional as F

from bench.cases import randomise
from pixie_fast import reference
from pixie_fast.reference import functional
from pixie_fast.reference.model import pad


def attention_multiply_adds(inputs, outputs):
    *lead, queries, width = inputs[0].type().sizes()
    return 2 * math.prod(lead) * queries * inputs[1].type().sizes()[-2] * width


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("attn_dim", "millions", "gflops"),
    [
        (16, 11.84, 65.09),
        *(pytest.param(*row, marks=pytest.mark.slow) for row in [(32, 19.23, 66.04), (64, 34.07, 67.96)]),
    ],
)
def test_table_4(attn_dim, millions, gflops, random_encoders):
    nn = pytest.importorskip("fvcore.nn")
    torch.use_deterministic_algorithms(False)
    model = reference.PixIE(attn_dim=attn_dim)
    counter = nn.FlopCountAnalysis(model, torch.rand(1, 3, 256, 256))
    counter.set_op_handle("aten::scaled_dot_product_attention", attention_multiply_adds)
    counter.set_op_handle("aten::upsample_bilinear2d", lambda inputs, outputs: 0)
    assert nn.parameter_count(model)[""] == pytest.approx(millions * 1e6, rel=0.005)
    assert 2 * counter.total() == pytest.approx(gflops * 1e9, rel=0.005)


def test_stored_names_and_shapes():
    state = reference.PixIE(encoder=None).state_dict()
    assert sum(x.numel() for x in state.values()) == 11_832_681
    assert {name: list(state[name].shape) for name in SHAPES} == SHAPES


SHAPES = {
    "prompt.weight": [256, 1536, 1, 1],
    "stem.weight": [32, 3, 3, 3],
    "scales.1.down.2.weight": [16, 32, 3, 3],
    "scales.2.merge.1.weight": [128, 256, 1, 1],
    "scales.0.denoise.0.norm1.bias": [32],
    "scales.2.denoise.1.attn.temperature": [4, 1, 1],
    "scales.1.denoise.0.attn.qkv_dwconv.weight": [192, 1, 3, 3],
    "scales.0.denoise.0.ffn.project_in.weight": [170, 32, 1, 1],
    "scales.0.embed.conv5.weight": [12, 32, 5, 5],
    "scales.0.blocks.3.smooth.weight": [192, 1, 3, 3],
    "scales.0.blocks.0.attn.compress.weight": [16, 8192, 1, 1],
    "scales.0.blocks.0.attn.mdta.project_out.weight": [16, 16, 1, 1],
    "scales.0.blocks.0.ffn.fc2.bias": [32],
    "scales.2.up.weight": [512, 128, 3, 3],
    "fusion.conv1.weight": [64, 96, 3, 3],
}


@pytest.mark.parametrize("options", [{}, {"continuous": False}, {"attention": False}])
def test_a_fresh_dppb_is_the_identity_and_learns(options):
    block, x = reference.DPPB(8, **options), torch.randn(1, 8, 32, 32)
    out = block(x, torch.randn(1, 256, 2, 2))
    assert torch.equal(out, x)
    out.square().sum().backward()
    assert block.modulation.weight.grad.abs().sum() > 0


def test_a_fresh_field_has_unit_scale():
    block = reference.DPPB(8)
    field = functional.modulation_field(block.modulation(torch.randn(1, 256, 2, 2)), *block.weights[:2])
    assert [chunk.unique().tolist() for chunk in field.chunk(6, dim=1)] == [[1], [0], [0], [1], [0], [0]]


def test_icnr_starts_with_no_checkerboard():
    up = reference.PixIE(encoder=None, width=8).scales[2].up(torch.randn(1, 32, 3, 3))
    torch.testing.assert_close(up, F.interpolate(up[:, :, ::4, ::4], scale_factor=4))
    expanded = reference.SCC(4)(torch.randn(1, 4, 32, 32))
    torch.testing.assert_close(expanded, F.interpolate(expanded[:, :, ::16, ::16], scale_factor=16))


def test_formulas_agree_with_torchs_own_layers():
    x, weight, bias = torch.randn(2, 8, 3, 5), torch.randn(8), torch.randn(8)
    pixels = x.movedim(1, -1)
    torch.testing.assert_close(
        functional.layer_norm(x, weight, bias), F.layer_norm(pixels, [8], weight, bias).movedim(-1, 1)
    )
    torch.testing.assert_close(
        functional.rms_norm_modulate(x, 2 * x, x), 2 * x * F.rms_norm(pixels, [8], eps=1e-6).movedim(-1, 1) + x
    )
    down = reference.model.Down(8)
    x = torch.randn(1, 8, 4, 6)
    torch.testing.assert_close(down(x), F.pixel_unshuffle(F.conv2d(x, down.weight, padding=1), 2))


def test_padding_reflects_or_else_replicates():
    image = torch.rand(1, 3, 40, 3)
    padded = pad(image)
    assert padded.shape == (1, 3, 64, 64)
    assert torch.equal(padded[:, :, 40:, :3], image[:, :, 15:39].flip(2))
    assert torch.equal(padded[:, :, :40, 3:], image[:, :, :, 2:].expand(-1, -1, -1, 61))


@pytest.mark.parametrize("option", ["denoise", "mrpe", "dppb", "prompted", "continuous", "attention"])
def test_an_ablation_uses_every_parameter_that_it_keeps(option):
    full = reference.PixIE(encoder=None, width=8, token_dim=4)
    model = randomise(reference.PixIE(encoder=None, width=8, token_dim=4, **{option: False}))
    tokens = torch.randn(1, 4, 3, 3) if model.config.uses_tokens else None
    model(torch.rand(1, 3, 70, 70), tokens).square().sum().backward()
    assert model.state_dict().keys() != full.state_dict().keys()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()] == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"width": 20}, ValueError, "width must be a multiple of 8"),
        ({"attn_dim": 0}, ValueError, "attn_dim must be positive"),
        ({"max_prompt_tokens": -1}, ValueError, "max_prompt_tokens must be positive"),
        ({"denoise": "no"}, TypeError, "denoise must be bool"),
        ({"width": 32.0}, TypeError, "width must be int"),
    ],
)
def test_wrong_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        reference.PixIE(encoder=None, **options)
