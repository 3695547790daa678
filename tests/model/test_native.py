"""Photos that are far larger than those that the weights were trained on."""

import pytest
import torch

import pixie_fast
from pixie_fast.evaluation.metrics import CPU, enhanced
from pixie_fast.model import native


@pytest.fixture
def model():
    model = pixie_fast.PixIE(width=8, dppb=False, denoise=False).requires_grad_(False)
    model.native_pixels = 16 * 24
    return model


def test_up_to_three_times_the_native_side_the_model_alone_decides(model):
    low = torch.rand(1, 3, 48, 72)
    assert torch.equal(native.enhanced(model, low), model(low))
    model.native_pixels = None
    assert torch.equal(native.enhanced(model, large := torch.rand(1, 3, 64, 96)), model(large))


def test_enhance_and_evaluate_take_light_from_the_copy_and_detail_from_the_photo(model):
    model.register_forward_hook(lambda _, inputs, output: inputs[0] + (0.3 if output.shape[2] == 16 else 0.1))
    low = 0.2 * torch.rand(3, 64, 96)
    torch.testing.assert_close(pixie_fast.enhance(low, weights=model), low + 0.3)
    scored = torch.from_numpy(enhanced(model, low.permute(1, 2, 0).numpy(), CPU))
    torch.testing.assert_close(scored.permute(2, 0, 1), low + 0.3, atol=0.51 / 255, rtol=0)


def test_more_contrast_in_the_copy_draws_no_halo_at_an_edge():
    edge = 0.1 + 0.5 * (torch.arange(128) >= 61).float().expand(1, 3, 64, 128)
    wanted = 1.5 * edge - 0.1
    assert (native.relit_(edge.clone(), native.shrunk(wanted, (8, 16))) - wanted).abs().max() < 0.03  # 0.12 by adding


def test_the_encoder_runs_once_and_its_tokens_keep_their_places(random_encoders):
    model, seen = pixie_fast.PixIE(width=8, denoise=False).requires_grad_(False), []
    model.native_pixels = 32 * 48
    model.encoder.register_forward_hook(lambda _, inputs, tokens: seen.append(tokens))
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    with pixie_fast.backend("torch"):
        assert native.enhanced(model, torch.rand(1, 3, 128, 192)).shape == (1, 3, 128, 192)
    made, for_copy, for_photo = seen
    assert for_copy is made and torch.equal(for_photo, made[:, :, :2, :3])


def test_the_native_size_is_stored_with_the_weights(model, tmp_path):
    model.save_pretrained(tmp_path)
    assert pixie_fast.PixIE.from_pretrained(tmp_path).native_pixels == 16 * 24
