"""The training step on a GPU. These tests need no network and no data."""

import pytest
import torch

from pixie_fast.model import trial
from pixie_fast.training import replay

from ..support import assert_same, python
from . import stepping
from .stepping import EVERY_OPTION, SHALLOW
from .test_train import state

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:train goes on")]
SMALL = ["--crop=32", "--batch=2", "--device=cuda"]
RECIPES = {"shallow": SHALLOW, "every_option": [*EVERY_OPTION, "--no-denoise"], "whole_model": []}


@pytest.fixture
def events(monkeypatch):
    return stepping.count_replays(monkeypatch, replay.capture)


@pytest.fixture
def train(lol, command, random_encoders, random_vgg, monkeypatch):
    monkeypatch.setattr(trial, "find_fault", lambda trial: None)
    yield lambda folder, *options: command("train", lol, "-o", folder, *SMALL, "--workers=2", *options)
    trial.passes.cache_clear()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_graph_equals_direct_steps(recipe, train, events, tmp_path, monkeypatch):
    def run(folder, *options):
        return train(folder, *RECIPES[recipe], "--steps=6", "--holdout=0", *options)

    stepping.assert_a_graph_changes_nothing(run, tmp_path, events, monkeypatch, steps=6)


def test_a_batch_that_is_not_finite_is_skipped(train, events, tmp_path, monkeypatch):
    stepping.assert_bad_batches_are_skipped(lambda *x: train(*x, *SHALLOW), tmp_path, events, monkeypatch)


@pytest.mark.parametrize("graph", [True, False], ids=["graph", "direct"])
@pytest.mark.parametrize("recipe", ["every_option", "whole_model"])
def test_the_host_waits_only_at_log_lines(recipe, graph, train, events, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "is_possible", lambda device: graph)
    reads = stepping.watch_between_log_lines(
        monkeypatch, lambda on: torch.cuda.set_sync_debug_mode("error" if on else "default")
    )
    try:
        train(tmp_path / "run", *RECIPES[recipe], "--steps=23", "--save-minutes=999", "--holdout=0")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert reads == [20, 23] and events.count("replay") == 23 * graph


def test_direct_steps_follow_a_broken_capture(lol, tmp_path):
    """In a process of its own, since CUDA's random numbers may not recover."""
    script = """
import sys, warnings
from pixie_fast import cli
from pixie_fast.model import trial
from pixie_fast.training.loss import Loss

trial.find_fault, forward = lambda trial: None, Loss.forward
cli.app([*sys.argv[2:], "-o", f"{sys.argv[1]}/graph"], standalone_mode=False)
Loss.forward = lambda self, output, target: (target.sum().item(), forward(self, output, target))[1]
warnings.showwarning = lambda message, *_: print(message)
cli.app([*sys.argv[2:], "-o", f"{sys.argv[1]}/direct"], standalone_mode=False)
"""
    printed = python("-c", script, tmp_path, "train", lol, *SMALL, *SHALLOW, "--lpips=0", "--steps=4", "--workers=2")
    assert printed.count("train goes on without a CUDA graph") == 1
    assert_same(state(tmp_path / "direct"), state(tmp_path / "graph"))
