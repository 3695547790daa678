"""The bundled weights, with their real encoder."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.ndimage import gaussian_filter, uniform_filter
from skimage import data
from skimage.io import imread

import pixie_fast
from pixie_fast.cli.enhance import SAMPLE
from pixie_fast.model import checkpoint


@pytest.fixture(scope="module")
def enhance():
    try:
        model = pixie_fast.PixIE.from_pretrained()
    except pixie_fast.EncoderUnavailableError:
        pytest.skip("needs the Hugging Face Hub")
    return lambda image: pixie_fast.enhance(image, weights=model, precision="fp32")


def test_they_are_the_full_model_in_16_bits():
    stored = load_file(checkpoint.BUNDLED / checkpoint.WEIGHTS)
    assert {x.dtype for x in stored.values()} == {torch.float16}
    assert pixie_fast.PixIE.from_pretrained(encoder=None).native_pixels == 600 * 400
    assert sum(x.numel() for x in pixie_fast.PixIE.from_pretrained(encoder=None).parameters()) == 11_832_681


def test_the_sample_comes_back_near_its_original(enhance):
    error = (enhance(imread(SAMPLE)) - data.coffee().astype(float)) / 255
    assert -10 * np.log10(np.mean(error**2)) > 15  # the input has 7.9


@pytest.mark.slow
def test_a_dark_ramp_shows_no_grid(enhance):
    lit = 255 * enhance(np.linspace(0.02, 0.12, 576, dtype=np.float32)[:, None] * np.ones((384, 1, 3), np.float32))
    assert np.abs(lit - uniform_filter(lit, (17, 17, 0)))[24:-24, 24:-24].max() < 1


@pytest.mark.slow
def test_a_dusk_sky_has_no_blotches(enhance):
    grey = enhance(data.rocket()[:384]).mean(2)
    assert (gaussian_filter(grey, 4) - gaussian_filter(grey, 20))[20:110, 130:540].std() < 1


@pytest.mark.slow
def test_a_bright_sky_over_a_dark_scene_is_not_blown_out(enhance):
    scene = np.vstack([np.broadcast_to(np.uint8([170, 200, 235]), (120, 600, 3)), imread(SAMPLE)[:264]])
    lit = enhance(scene)
    assert np.abs(lit[:100] - scene[:100].astype(int)).max() < 20  # the blue channel would clip at 20
    assert lit[140:].mean() > 2 * scene[140:].mean()


def test_black_stays_black(enhance):
    assert enhance(np.zeros((128, 192, 3), np.uint8)).max() <= 8


@pytest.mark.slow
def test_a_lit_photo_stays_as_it_is(enhance):
    error = (enhance(photo := data.chelsea()) - photo.astype(float)) / 255
    assert -10 * np.log10(np.mean(error**2)) > 30
