"""Named recipes, and training on from a checkpoint."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import pixie_fast
from pixie_fast.model import checkpoint
from pixie_fast.training import recipe
from pixie_fast.training.loss import Loss

from ..support import ROOT, assert_same
from .conftest import picture, write
from .test_train import state


def scores(printed):
    found = re.search(r"Validation PSNR: (\S+) dB at the start, (\S+) dB at the end", printed)
    return float(found[1]), float(found[2])


def stored(run):
    return json.loads((run / "run.json").read_text())


@pytest.fixture
def tune(lol, weights, tmp_path, command, monkeypatch):
    """With the small checkpoint as the bundled one."""
    monkeypatch.setattr(checkpoint, "BUNDLED", weights)
    monkeypatch.setitem(recipe.FINE_TUNE, "steps", 8)
    monkeypatch.chdir(tmp_path)
    return lambda *options, data=lol, **how: command("train", data, "-o", "run", "--init=bundled", *options, **how)


def test_init_alone_fine_tunes_and_prints_both_scores(tune, tmp_path):
    first, last = scores(printed := tune())
    assert last > first and printed.count("validation PSNR") == 5
    assert stored(tmp_path / "run").items() >= {"recipe": "fine-tune", "crop": 40, "lr": 1.5e-4}.items()
    assert scores(tune()) == (first, last)


def test_a_run_that_only_gets_worse_ends_on_its_first_weights(tune, tmp_path, weights, monkeypatch):
    monkeypatch.setattr(Loss, "forward", lambda _, output, target: {"total": output.mean()})  # darker and darker
    first, last = scores(printed := tune())
    assert last == first and "did not improve" in printed
    for _ in range(2):
        assert_same(load_file(tmp_path / "run/last/model.safetensors"), load_file(weights / "model.safetensors"))
        shutil.rmtree(tmp_path / "run/last")
        tune()


def test_a_run_keeps_its_recipe_when_a_release_changes_it(tune, tmp_path, monkeypatch):
    whole = scores(tune())
    (tmp_path / "run").rename(tmp_path / "whole")
    assert "dB in run" in tune("--until=3")
    monkeypatch.setitem(recipe.FINE_TUNE, "lr", 0.1)
    assert "--steps 8, not 120000" in tune("--recipe=paper", "--crop=40", "--lpips=0", fails=True)
    assert scores(tune()) == whole
    assert_same(state(tmp_path / "run"), state(tmp_path / "whole"))


def test_the_pairs_of_a_fixed_camera_are_validated_too(tune, tmp_path):
    for take in range(4):
        write(tmp_path / f"one/low/{take}.png", picture(0) // (4 + take))
        write(tmp_path / f"one/high/{take}.png", picture(0))
    assert "Training on 3 pairs and validating on 1" in tune("--steps=1", data=tmp_path / "one")


def test_a_crop_that_was_asked_for_is_not_shrunk(tune):
    assert "smaller than the crop of 41" in tune("--crop=41", fails=True)
    assert "At step 1 of 1" in tune("--crop=16", "--steps=1")


@pytest.mark.parametrize(("before", "after"), [(None, None), (100, 40 * 48), (9000, 9000)])
def test_the_native_size_follows_larger_pairs(before, after, tune, tmp_path, weights):
    (model := pixie_fast.PixIE.from_pretrained(weights)).native_pixels = before
    model.save_pretrained(tmp_path / "bundled")  # a folder of that name comes first
    tune("--steps=1")
    assert pixie_fast.PixIE.from_pretrained(tmp_path / "run/last").native_pixels == after


def test_the_bundled_recipe_from_new_weights(lol, tmp_path, command):
    small = ["--steps=2", "--crop=32", "--width=8", "--no-dppb", "--no-denoise"]
    assert "at the start" not in command("train", lol, "-o", run := tmp_path / "run", "--recipe=bundled", *small)
    assert stored(run).items() >= (recipe.BUNDLED | {"steps": 2, "crop": 32}).items()
    assert "dinov2" in stored(run)["encoder"] and all(torch.isfinite(x).all() for x in state(run).values())


def test_help_shows_a_few_options_and_help_all_the_rest(command):
    few, every = (set(re.findall(r"^.[ *]+(--[a-z-]+)", command("train", x), re.M)) for x in ("--help", "--help-all"))
    assert {"--init", "--recipe", "--help-all"} <= few and len(few) <= 9
    assert every >= few | {recipe.flag(name) for name in vars(recipe.Recipe())}


def test_the_docs_give_each_recipes_values():
    rows = re.findall(r"^\| `--(\S+)` \| (\S+) \| (\S+) \| (\S+) \|", (ROOT / "docs/training.md").read_text(), re.M)
    told = {name.replace("-", "_"): [float({"-": 0, "on": 1}.get(x, x)) for x in values] for name, *values in rows}
    recipes = [vars(recipe.Recipe(**departures)) for departures in recipe.NAMED.values()]
    assert told == {name: [values[name] for values in recipes] for name in recipes[0]}
