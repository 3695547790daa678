"""Pairs as people would have photographed them."""

import numpy as np
import pytest
import torch

from pixie_fast.data import pairs
from pixie_fast.training import camera, retakes, samples
from pixie_fast.training.recipe import RETAKES, Recipe

from .conftest import picture


def retaken(kind, count=40, size=(70, 90)):
    target = (picture(0, size) / 255).astype(np.float32)
    return [retakes.retake(kind, [target / 5, target], 64, np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("kind", RETAKES)
@pytest.mark.parametrize("level", [0, 0.5, 1])
def test_an_even_pair_of_the_smallest_size_gives_valid_pixels(kind, level):
    for seed in range(12):
        flat = np.full((16, 19, 3), level, np.float32)
        for x in retakes.retake(kind, [flat, flat], 32, np.random.default_rng(seed)):
            assert x.shape == (16, 16, 3) and x.dtype == np.float32 and 0 <= x.min() <= x.max() <= 1


def test_a_phone_changes_the_input_but_not_its_exposure_or_its_place():
    errors = [np.abs(low - target / 5).mean() for low, target in retaken("camera")]
    assert min(errors) > 0.0005 and max(errors) < 0.02


def test_compression_shares_colour_between_neighbours_in_most_files():
    stripes = torch.tensor([[0.6, 0.4], [0.4, 0.5], [0.4, 0.4]]).repeat(1, 16)[:, None].expand(3, 32, 32)
    kept = [camera.compressed(stripes, np.random.default_rng(seed))[0].diff().abs().mean() for seed in range(20)]
    assert sum(x < 0.05 for x in kept) > 12 and max(kept) > 0.15


def test_a_lit_input_is_its_own_target():
    assert all(np.array_equal(low, target) and low.mean() > 0.3 for low, target in retaken("lit"))


def test_a_night_is_lifted_but_keeps_its_blacks_and_lamps():
    nights = retaken("night", 80, (64, 64))
    assert np.median([target.mean() / max(low.mean(), 1e-6) for low, target in nights]) > 1.5
    assert sum(target.min() == 0 and target.max() == 1 for _, target in nights) > 4


def test_an_even_sky_is_tripled_and_some_are_black():
    skies = retaken("even")
    assert all(np.abs(3 * low - target).max() <= 1.51 / 255 for low, target in skies)
    assert 3 < sum(not low.any() for low, _ in skies) < 20


def test_each_kind_has_its_share_and_a_version_is_always_the_same_picture(lol):
    data = samples.Samples(pairs.find(lol, "train"), Recipe(crop=16, camera=0.5, lit=0.25, retakes=2))
    sources = np.array([data.source(number) for number in range(600)])
    shares = np.bincount(sources % data.versions, minlength=9) / 600
    np.testing.assert_allclose(shares, [0.25, 0.25, 0, 0.125, 0, 0.25, 0, 0.125, 0], atol=0.05)
    assert (sources // data.versions == [data.index(number) for number in range(600)]).all()
    assert np.array_equal(data.pictures(1), data.pictures(1)) and not np.array_equal(data.pictures(1), data.pictures(5))
    with pytest.raises(ValueError, match="--camera, --night, --lit, --even must add up to at most 1"):
        Recipe(camera=0.6, night=0.5)
