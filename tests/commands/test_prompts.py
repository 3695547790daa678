"""The tokens that a training sample gets."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pixie_fast
from pixie_fast.data import pairs
from pixie_fast.reference.model import pad
from pixie_fast.training import prompts, samples
from pixie_fast.training.recipe import Recipe

from .conftest import write


class CentrePixels:
    """An encoder whose token is the colour at the centre of its patch."""

    def __init__(self, patch=16):
        self.patch, self.seen = patch, []

    def grid(self, height, width):
        return height // self.patch, width // self.patch

    def __call__(self, padded):
        self.seen += [x.shape[1:] for x in padded]
        return F.interpolate(padded, self.grid(*padded.shape[2:]), mode="nearest-exact")


@pytest.fixture
def mosaics(tmp_path):
    """Two pairs of 150 x 200, with one colour to each square of 32."""
    for seed in range(2):
        pixels = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8).repeat(32, 0).repeat(32, 1)
        for side in ("low", "high"):
            write(tmp_path / side / f"{seed}.png", pixels[:150, :200])
    return pairs.find(tmp_path, "train")


def prompted(found, numbers, encoder=None, crop=64, **options):
    data = samples.Samples(found, Recipe(crop=crop, **options))
    low = torch.stack([data[number][0] for number in numbers])
    return prompts.Prompts(SimpleNamespace(encoder=encoder or CentrePixels()), data)(low, numbers), low


@pytest.mark.parametrize(("crop", "whole_scenes", "patch"), [(64, 0, 16), (100, 0, 16), (64, 1, 16), (128, 0.5, 32)])
def test_the_whole_pictures_tokens_are_cropped_and_turned_with_its_pixels(mosaics, crop, whole_scenes, patch):
    tokens, low = prompted(mosaics, range(24), CentrePixels(patch), crop, whole_prompts=1, whole_scenes=whole_scenes)
    torch.testing.assert_close(tokens, CentrePixels(patch)(pad(low)), atol=5e-4, rtol=0)


def test_a_whole_picture_is_encoded_once_and_the_limit_on_keeping_it_changes_nothing(mosaics, monkeypatch):
    kept, _ = prompted(mosaics, range(20), encoder := CentrePixels(), whole_prompts=0.5)
    assert encoder.seen.count((192, 256)) == 2 and 5 < encoder.seen.count((64, 64)) < 15
    monkeypatch.setattr(prompts, "KEPT_BYTES", 0)
    again, _ = prompted(mosaics, range(20), encoder := CentrePixels(), whole_prompts=0.5)
    assert torch.equal(again, kept) and len(encoder.seen) == 20


def test_shuffling_moves_whole_tokens_in_that_share_of_samples(mosaics):
    plain, shuffled = (prompted(mosaics, range(40), shuffle_prompts=share)[0].flatten(2).mT for share in (0, 0.5))
    assert 12 < (shuffled != plain).flatten(1).any(1).sum() < 28
    assert all(sorted(a.tolist()) == sorted(b.tolist()) for a, b in zip(plain, shuffled, strict=True))


def test_a_shuffled_whole_prompt_has_tokens_from_outside_the_crop(mosaics):
    tokens, _ = prompted(mosaics, [0], whole_prompts=1, shuffle_prompts=1)
    assert len(tokens[0].flatten(1).unique(dim=1).T) > 9  # a crop meets nine squares at most


def test_a_prompt_follows_its_samples_number_in_any_batch(mosaics):
    both, odd = (prompted(mosaics, n, whole_prompts=0.5, shuffle_prompts=0.5)[0] for n in (range(20), range(1, 20, 2)))
    assert torch.equal(odd, both[1::2])


def test_a_real_model_gets_its_own_encoders_tokens(mosaics, random_encoders):
    model, data = pixie_fast.PixIE(width=8), samples.Samples(mosaics, Recipe(crop=64, whole_prompts=0))
    low = data[0][0][None]
    assert torch.equal(prompts.Prompts(model, data)(low, [0]), model.encoder(low))
