"""What the tests of the training step share, with and without a GPU."""

import torch

from pixie_fast.training import replay
from pixie_fast.training.ledger import Ledger
from pixie_fast.training.step import Step

from ..support import assert_same
from .test_train import state

SHALLOW = ["--no-dppb", "--no-denoise"]
RULES = ["--muon", "--ema=0.9", "--warmup=3", "--clip=0.5", "--patch-lr=0.1"]
EVERY_OPTION = [*RULES, "--ssim=0.2", "--edges=0.5", "--gt-mean=0.5", "--whole-prompts=0.5", "--shuffle-prompts=0.5"]
EVERY_OPTION += ["--frame=0.3"]


def count_replays(monkeypatch, capture):
    """Graphs are made by `capture`. Returns a list of each capture and replay."""
    events = []

    def counted(call):
        events.append("capture")
        start, results = capture(call)
        return lambda: (events.append("replay"), start()), results

    monkeypatch.setattr(replay, "capture", counted)
    return events


def watch_between_log_lines(monkeypatch, forbid_waiting):
    """From the second step on, `forbid_waiting(True)` holds until the losses are read. Returns the steps read last."""
    reads, begin, read = [], Step.begin, Ledger.read

    def watched_begin(self, batch):
        forbid_waiting(False)
        forbid_waiting(int(self.state.step) > 0)
        return begin(self, batch)

    def watched_read(self):
        forbid_waiting(False)
        reads.append(max(self.unread))
        return read(self)

    monkeypatch.setattr(Step, "begin", watched_begin)
    monkeypatch.setattr(Ledger, "read", watched_read)
    return reads


def assert_a_graph_changes_nothing(train, tmp_path, events, monkeypatch, steps):
    """`train(folder, *options)` gives the same state from a graph, directly, and from a graph that was resumed."""
    train(tmp_path / "graph")
    assert events == ["capture"] + ["replay"] * steps
    train(tmp_path / "resumed", "--until=2")
    train(tmp_path / "resumed")
    events.clear()
    monkeypatch.setattr(replay, "is_possible", lambda device: False)
    train(tmp_path / "direct")
    assert not events and state(tmp_path / "direct")["adam.stem.weight.step"] == steps
    for name in ("graph", "resumed"):
        assert_same(state(tmp_path / name), state(tmp_path / "direct"))


def assert_bad_batches_are_skipped(train, tmp_path, events, monkeypatch):
    """The first of six batches has a NaN, which puts off the capture, and so has the fourth, which is replayed."""
    begin, before = Step.begin, {}

    def poisoned(self, batch):
        inputs = begin(self, batch)
        step = int(self.state.step)
        before[step] = {name: x.clone() for name, x in self.state.tensors().items() if name != "step"}
        if step in (1, 4):
            inputs["low"][0, 0, 0, 0].fill_(torch.nan)
        return inputs

    monkeypatch.setattr(Step, "begin", poisoned)
    printed = train(tmp_path / "run", *RULES, "--steps=6")
    assert events == ["capture"] + ["replay"] * 5
    assert [step for step in range(1, 7) if f"Step {step} was skipped" in printed] == [1, 4]
    for step in (1, 4):
        assert_same(before[step + 1], before[step])
    for name in ("model.stem.weight", "ema.fusion.conv1.weight", "muon.fusion.conv1.weight.momentum_buffer"):
        assert not torch.equal(before[6][name], before[5][name])
    assert state(tmp_path / "run")["adam.stem.weight.step"] == 4
