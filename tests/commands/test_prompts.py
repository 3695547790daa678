"""The tokens that a training sample gets."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from pixie_fast.data import pairs
from pixie_fast.reference import Encoder
from pixie_fast.reference.model import pad
from pixie_fast.training import prompts, samples
from pixie_fast.training.batches import Batches
from pixie_fast.training.recipe import Recipe

from .conftest import write


class CentrePixels:
    """An encoder whose token is the colour at the centre of its patch."""

    dim, grid = 3, Encoder.grid

    def __init__(self, max_tokens=None):
        self.max_tokens, self.seen = max_tokens, []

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
    encoder = encoder or CentrePixels()
    batches = Batches(samples.Samples(found, Recipe(crop=crop, **options)), encoder)
    tokens, (inputs, wholes) = prompts.Prompts(encoder, batches, torch.device("cpu")), batches[numbers]
    if "is_whole" in inputs:
        inputs["parts"] = tokens.parts_of_wholes(wholes, inputs["order"])
    return tokens(inputs) if "order" in inputs else encoder(pad(inputs["low"])), inputs["low"]


@pytest.mark.parametrize(("crop", "whole_scenes", "share"), [(64, 0, 1), (100, 0, 1), (64, 1, 1), (128, 0.5, 0.5)])
def test_the_whole_pictures_tokens_are_cropped_and_turned_with_its_pixels(mosaics, crop, whole_scenes, share):
    tokens, low = prompted(mosaics, range(24), crop=crop, whole_prompts=share, whole_scenes=whole_scenes)
    torch.testing.assert_close(tokens, CentrePixels()(pad(low)), atol=5e-4, rtol=0)


def test_a_picture_past_the_encoders_limit_is_sent_shrunk_and_its_tokens_keep_their_places(mosaics):
    tokens, low = prompted(mosaics, range(24), encoder := CentrePixels(48), whole_prompts=1)
    assert encoder.seen == [(96, 128)] * 2
    torch.testing.assert_close(tokens, CentrePixels()(low), atol=5e-4, rtol=0)


def test_a_worker_stops_sending_a_picture_whose_tokens_are_kept(mosaics):
    batches = Batches(samples.Samples(mosaics[:1], Recipe(crop=64, whole_prompts=1)), encoder := CentrePixels())
    tokens, sent = prompts.Prompts(encoder, batches, torch.device("cpu")), []
    for inputs, wholes in DataLoader(batches, None, sampler=[[number] for number in range(6)], num_workers=1):
        assert tokens.parts_of_wholes(wholes, inputs["order"]).any()
        sent.append(wholes[0].pixels is not None)
    assert sent[0] and not any(sent[3:]) and len(encoder.seen) == 1  # a worker is up to three batches ahead


def test_a_whole_picture_is_encoded_once_and_the_limit_on_keeping_it_changes_nothing(mosaics, monkeypatch):
    kept, _ = prompted(mosaics, range(20), encoder := CentrePixels(), whole_prompts=0.5)
    assert encoder.seen.count((192, 256)) == 2 and 5 < encoder.seen.count((64, 64)) < 15
    monkeypatch.setattr(prompts, "KEPT_BYTES", 0)
    again, _ = prompted(mosaics, range(20), encoder := CentrePixels(), whole_prompts=0.5)
    assert torch.equal(again, kept) and len(encoder.seen) == 20


@pytest.mark.parametrize(("share", "crops"), [(0.5, 20), (1, 0)])
def test_a_gpu_encodes_all_crops_or_none_for_the_same_prompts(mosaics, share, crops, monkeypatch):
    selected, _ = prompted(mosaics, range(20), whole_prompts=share, shuffle_prompts=0.5)
    monkeypatch.setattr(prompts, "can_select", lambda mask: False)
    fixed, _ = prompted(mosaics, range(20), encoder := CentrePixels(), whole_prompts=share, shuffle_prompts=0.5)
    assert torch.equal(fixed, selected) and encoder.seen.count((64, 64)) == crops


@pytest.mark.parametrize("share", [0, 1])
def test_prompts_from_a_real_encoder(mosaics, share):
    encoder = Encoder(pretrained=False)
    tokens, low = prompted(mosaics, [0, 1], encoder, whole_prompts=share, shuffle_prompts=1e-9)
    assert tokens.shape == (2, 1536, 4, 4) and torch.equal(tokens, encoder(low)) != bool(share)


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
