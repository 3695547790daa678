"""The options that the paper's recipe does not have."""

import pytest
import torch

import pixie_fast
from pixie_fast.training.loss import Loss
from pixie_fast.training.optimizers import Optimizers
from pixie_fast.training.recipe import Recipe


@pytest.mark.parametrize(("gt_mean", "level", "l1"), [(0, 0.32, 0.18), (0.5, 0.32, 0.1), (1, 0.32, 0), (1, 0.1, 0.3)])
def test_gt_mean_forgives_a_share_of_the_exposure(gt_mean, level, l1):
    target = torch.full((2, 3, 16, 16), 0.5)
    output = torch.stack([target[0], torch.full_like(target[0], level)])
    assert Loss(Recipe(lpips=0, gt_mean=gt_mean))(output, target)["l1"] == pytest.approx(l1 / 2, abs=1e-6)


def test_edges_see_a_ripple_that_l1_does_not():
    loss, target = Loss(Recipe(lpips=0, edges=0.5)), torch.full((1, 3, 16, 16), 0.5)
    flat, rippled = (loss(target - 0.2 + height * (-1) ** torch.arange(16), target) for height in (0, 0.01))
    assert flat["total"] == pytest.approx(0.2) and rippled["l1"] == pytest.approx(0.2)
    assert rippled["total"] == pytest.approx(0.2 + 0.5 * 0.02)


def test_coarse_edges_weigh_a_blotch_more():
    target = torch.zeros(1, 3, 32, 32)
    blotch = target + 0.1 * (torch.arange(32) >= 16)
    assert Loss(Recipe(lpips=0, edges=1, edge_scales=3))(blotch, target)["edges"] == pytest.approx(
        0.1 / 31 + 0.1 / 7 + 0.1, rel=1e-5
    )
    with pytest.raises(ValueError, match="too many for --crop 31"):
        Recipe(crop=31, edge_scales=3)


def test_frame_sees_the_border_of_an_even_surface_and_weighs_a_corner_more():
    loss, even = Loss(Recipe(lpips=0, frame=1)), torch.full((1, 3, 64, 64), 0.5)

    def with_a_wrong_pixel(row, column, target=even):
        output = target + 0.2
        output[..., row, column] += 0.1
        return loss(output, target)["frame"]

    assert loss(even + 0.2, even)["frame"] < 1e-6 < with_a_wrong_pixel(30, 30)
    assert 2 * with_a_wrong_pixel(30, 30) < with_a_wrong_pixel(0, 30) < with_a_wrong_pixel(63, 63) / 5
    assert with_a_wrong_pixel(0, 30, even + 0.01 * torch.rand_like(even)) == 0


@pytest.mark.parametrize("muon", [False, True])
def test_each_parameter_moves_by_its_rule(muon):
    """Adam's first step is the learning rate in every element, and Muon's is near an orthogonal matrix."""
    model = pixie_fast.PixIE(encoder=None, width=8, token_dim=8)
    optimizers = Optimizers(model, Recipe(muon=muon, patch_lr=0.1))
    for x in model.parameters():
        x.detach().zero_()
        x.grad = 1 + torch.rand_like(x)
    optimizers.step(1.0)
    steps = model.state_dict()
    rates = {"stem": 1, "prompt": 1, "scales.0.blocks.0.modulation": 1, "scales.0.denoise.0.ffn.dwconv": 1}
    rates |= {"scales.1.up": 0.1, "scales.0.blocks.3.attn.expand": 0.1, "scales.2.blocks.0.attn.mdta.qkv": 0.1}
    for name, rate in rates.items():
        torch.testing.assert_close(step := steps[f"{name}.weight"], torch.full_like(step, -rate))
    for name in ("fusion.conv1", "scales.0.denoise.0.attn.qkv", "scales.1.blocks.0.ffn.fc1"):
        values = torch.linalg.svdvals(steps[f"{name}.weight"].flatten(1))
        assert (values[-1] > 0.3 * values[0]) == muon
    assert all(x.any() for x in steps.values())


@pytest.mark.parametrize("has_bf16", [False, True])
def test_muon_multiplies_in_bf16_only_where_the_hardware_does(has_bf16, monkeypatch):
    model = pixie_fast.PixIE(encoder=None, width=8, dppb=False, denoise=False)
    optimizers = Optimizers(model, Recipe(muon=True))
    weight = model.fusion.conv1.weight
    weight.detach().zero_()
    weight.grad = torch.randn_like(weight)
    gradient, dtypes, addmm = weight.grad.flatten(1).clone(), set(), torch.addmm
    monkeypatch.setattr("pixie_fast.training.optimizers.has_bf16", lambda device: has_bf16)
    monkeypatch.setattr(torch, "addmm", lambda x, *args, **kwargs: dtypes.add(x.dtype) or addmm(x, *args, **kwargs))
    optimizers.step(1.0)
    assert dtypes == {torch.bfloat16 if has_bf16 else torch.float32}
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    assert torch.cosine_similarity(-weight.flatten(), (left @ right).flatten(), dim=0) > 0.95
    torch.testing.assert_close(optimizers.tensors()["muon.fusion.conv1.weight.momentum_buffer"], 0.05 * gradient)
