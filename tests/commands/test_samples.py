"""What the model is shown, and what is held out."""

import math

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import connected_components

from pixie_fast.data import pairs
from pixie_fast.training import samples, scenes
from pixie_fast.training.recipe import Recipe

from .conftest import picture, write


def test_the_default_recipe_is_the_papers():
    recipe = Recipe()
    assert (recipe.steps, recipe.batch, recipe.crop, recipe.lpips) == (120_000, 8, 256, 0.1)
    assert not (recipe.ssim or recipe.clip or recipe.ema or recipe.vary_exposure or recipe.whole_scenes)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50, 1e-7)
    for step in range(50):
        assert Recipe(steps=50).learning_rate(step) == pytest.approx(cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()
    assert Recipe(warmup=9).learning_rate(0) == pytest.approx(3e-5)


@pytest.mark.parametrize("option", [{"steps": 0}, {"lr": math.nan}, {"ema": 1}, {"vary_exposure": 1.5}, {"crop": 8}])
def test_a_wrong_recipe_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option)).replace("_", "-")):
        Recipe(**option)


@pytest.mark.parametrize("whole_scenes", [0, 1])
def test_both_sides_are_cropped_and_turned_together(lol, whole_scenes):
    data = samples.Samples(pairs.find(lol, "train"), Recipe(crop=32, whole_scenes=whole_scenes))
    for number in range(12):
        low, target = (torch.round(255 * x) for x in data[number])
        assert low.shape == (3, 32, 32) and torch.equal(low, target // 5)


def test_an_epoch_has_every_pair_once_and_all_eight_turns_occur(tmp_path):
    originals = [picture(seed, (16, 16)) for seed in range(3)]
    for seed, pixels in enumerate(originals):
        for side in ("low", "high"):
            write(tmp_path / side / f"{seed}.png", pixels)
    forms = [np.rot90(x, turn).tobytes() for pixels in originals for x in (pixels, pixels[::-1]) for turn in range(4)]
    data = samples.Samples(pairs.find(tmp_path, "train"), Recipe(crop=16))
    seen = np.array(
        [forms.index((data[i][0] * 255).round().byte().permute(1, 2, 0).numpy().tobytes()) for i in range(60)]
    )
    assert (np.sort((seen // 8).reshape(-1, 3)) == [0, 1, 2]).all() and set(seen % 8) == set(range(8))


def test_varied_exposure_lies_between_the_sides(lol):
    found = pairs.find(lol, "train")
    plain, varied = (samples.Samples(found, Recipe(crop=32, vary_exposure=share)) for share in (0, 1))
    light = []
    for number in range(12):
        (low, target), (lit, same) = plain[number], varied[number]
        assert torch.equal(target, same) and (low - 1e-6 <= lit).all() and (lit <= target + 1e-6).all()
        light.append(((lit - low) / (target - low))[0])
    assert any(x.min() < 0.05 and x.max() > 0.95 for x in light)


def test_a_scene_is_held_out_at_all_its_exposures(tmp_path):
    for scene in range(10):
        for take, gain in enumerate((1, 0.8, 0.6)):
            write(tmp_path / f"low/{take}{scene}.png", picture(scene) // 5)
            write(tmp_path / f"high/{take}{scene}.png", (picture(scene) * gain).astype(np.uint8))
    training, validation, *_ = scenes.prepare(pairs.find(tmp_path, "train"), Recipe(crop=16, holdout=0.2))
    assert (len(training), len(validation)) == (24, 6)
    assert not {pair.name[1] for pair in training} & {pair.name[1] for pair in validation}


def test_a_smooth_scene_is_a_gradient_with_the_pairs_own_exposures(lol):
    plain, smooth = (samples.Samples(pairs.find(lol, "train"), Recipe(crop=32, smooth_scenes=x))[0] for x in (0, 1))
    for before, after in zip(plain, smooth, strict=True):
        torch.testing.assert_close(after.mean((1, 2)), before.mean((1, 2)))
        assert all(after.diff(2, axis).abs().max() < 1e-6 < after.diff(1, axis).abs().max() for axis in (1, 2))


def with_and_without(lol, option):
    plain, changed = (samples.Samples(pairs.find(lol, "train"), Recipe(crop=32, **{option: x})) for x in (0, 1))
    return [(torch.stack(plain[number]), torch.stack(changed[number])) for number in range(8)]


def test_a_sky_is_bright_and_the_same_on_both_sides(lol):
    for before, (low, target) in with_and_without(lol, "skies"):
        sky = (low != before[0]).any(0)
        assert 0 < sky.float().mean() < 1 and torch.equal(target[:, ~sky], before[1][:, ~sky])
        assert torch.equal(low[:, sky], target[:, sky]) and 0.35 < low[:, sky].amax(0).min() <= low.max() <= 1


def test_a_tint_dims_two_channels_alike_on_both_sides(lol):
    for before, after in with_and_without(lol, "tints"):
        gains = after.sum((0, 2, 3)) / before.sum((0, 2, 3))
        torch.testing.assert_close(after, before * gains[:, None, None])
        assert gains.max() == 1 and 0.3 <= gains.min() < 1


def test_scenes_are_numbered_as_connected_components():
    """A stored run's validation scenes depend on these numbers."""
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 14)
    thumbnails = np.vstack([np.stack([np.cos(angles), np.sin(angles)], 1), np.zeros((2, 2))])
    count, numbers = connected_components(thumbnails @ thumbnails.T > scenes.SAME_SCENE, directed=False)
    assert 3 < count < 10 and np.array_equal(scenes.scenes(list(thumbnails)), numbers)
