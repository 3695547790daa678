"""The training step with no GPU. A stand-in for a graph repeats the recorded operators on the same tensors."""

import copy
from contextlib import ExitStack, nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pixie_fast
from pixie_fast.training import prompts, replay
from pixie_fast.training.batches import Batch
from pixie_fast.training.loss import Loss
from pixie_fast.training.processes import Processes
from pixie_fast.training.recipe import Recipe
from pixie_fast.training.state import State
from pixie_fast.training.step import Step

from ..support import assert_same
from . import stepping
from .stepping import EVERY_OPTION, RULES, SHALLOW
from .test_train import TINY, state

pytestmark = pytest.mark.filterwarnings("error:train goes on")


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func.namespace != "profiler":
            self.calls.append((func, args, kwargs or {}, out))
        return out

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, out in self.calls:
            for old, new in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def on_a_cpu(call):
    with Recording() as recording:
        results = call()
    return recording.replay, results


@pytest.fixture
def events(monkeypatch):
    monkeypatch.setattr(replay, "is_possible", lambda device: True)
    monkeypatch.setattr(prompts, "can_select", lambda mask: False)
    monkeypatch.setattr(replay, "capture_stream", lambda index: None)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    for name in ("synchronize", "current_device", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    return stepping.count_replays(monkeypatch, on_a_cpu)


@pytest.fixture
def train(lol, command):
    return lambda folder, *options: command("train", lol, "-o", folder, *TINY, *SHALLOW, "--holdout=0", *options)


def test_a_graph_equals_direct_steps(train, events, tmp_path, monkeypatch):
    def run(folder, *options):
        return train(folder, *EVERY_OPTION, "--steps=4", *options)

    stepping.assert_a_graph_changes_nothing(run, tmp_path, events, monkeypatch, steps=4)


@pytest.mark.slow
def test_a_graph_follows_each_batchs_prompts(train, events, random_encoders, tmp_path, monkeypatch):
    def run(folder, *options):
        return train(folder, "--dppb", "--whole-prompts=0.5", "--shuffle-prompts=0.5", "--steps=4", *options)

    stepping.assert_a_graph_changes_nothing(run, tmp_path, events, monkeypatch, steps=4)


def test_a_batch_that_is_not_finite_is_skipped(train, events, tmp_path, monkeypatch):
    stepping.assert_bad_batches_are_skipped(train, tmp_path, events, monkeypatch)


@pytest.mark.parametrize("fault", ["differs", "not permitted"])
def test_a_faulty_graph_is_never_used(fault, train, events, tmp_path, monkeypatch):
    def faulty(call):
        if fault == "differs":
            return lambda: None, call()
        with monkeypatch.context() as patch:  # after backward, so that gradients are left behind
            patch.setattr(State, "advance", lambda self: torch._assert_async(torch.tensor(False), "not permitted"))
            return call()

    train(tmp_path / "graph", *RULES, "--steps=3")
    events = stepping.count_replays(monkeypatch, faulty)
    with pytest.warns(UserWarning, match=f"without a CUDA graph.*{fault}"):
        train(tmp_path / "direct", *RULES, "--steps=3")
    assert events == ["capture"] + ["replay"] * (fault == "differs")
    assert_same(state(tmp_path / "direct"), state(tmp_path / "graph"))


class NoScalars(TorchDispatchMode):
    """Refuses to read a value on the host. The step's counter lives there, and is the only integer that is read."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.split(".")[0] in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
            assert args[0].dtype == torch.int64, f"{func} waits for the device"
        return func(*args, **(kwargs or {}))


class NoCopies(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func not in (Tensor.tolist, Tensor.numpy, Tensor.cpu, torch.tensor), f"{func} waits for the device"
        return func(*args, **(kwargs or {}))


def test_the_host_waits_only_at_log_lines(train, random_vgg, tmp_path, monkeypatch):
    with ExitStack() as modes:
        reads = stepping.watch_between_log_lines(
            monkeypatch, lambda on: [modes.enter_context(x()) for x in (NoScalars, NoCopies)] if on else modes.close()
        )
        train(tmp_path / "run", *EVERY_OPTION, "--lpips=0.1", "--steps=22", "--crop=16", "--save-minutes=999")
    assert reads == [20, 22]


def test_a_run_stops_for_skipped_steps_that_ended_before_they_were_read(train, lol, command, tmp_path, monkeypatch):
    train(run := tmp_path / "run", "--steps=30", "--until=2")
    before, begin = state(run), Step.begin

    def poisoned(self, batch):
        inputs = begin(self, batch)
        return inputs | {"low": inputs["low"] * torch.nan} if self.state.step <= 22 else inputs

    monkeypatch.setattr(Step, "begin", poisoned)
    for minutes in (0, 999):
        options = [*TINY, *SHALLOW, "--holdout=0", "--steps=30", f"--save-minutes={minutes}"]
        assert "20 steps, up to 22" in command("train", lol, "-o", run, *options, fails=True)
        assert_same(state(run), before)


def test_gradients_are_sent_to_other_processes_while_backward_runs(tmp_path, monkeypatch):
    def send(state, bucket):
        early.append(model.stem.weight.grad is None)
        return allreduce_hook(state, bucket)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, recipe, early = pixie_fast.PixIE(width=8, prompted=False, denoise=False), Recipe(lpips=0), []
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        wrapped = Processes(0, 2, torch.device("cpu")).wrap(model)
        wrapped.register_comm_hook(None, send)
        step = Step(State(model, recipe), wrapped, Loss(recipe), None, bf16=False)
        for _ in range(2):  # the first shows DDP the order of the gradients
            early.clear()
            step.work(step.begin(Batch({"low": torch.rand(1, 3, 16, 16), "target": torch.rand(1, 3, 16, 16)})))
    finally:
        dist.destroy_process_group()
    assert early[0] and not early[-1]


def test_the_rules_are_torchs_own(monkeypatch):
    """Its Adam, Muon and average, with the rate and the decay as numbers."""
    monkeypatch.setattr("pixie_fast.training.optimizers.has_bf16", lambda device: True)
    model, recipe = pixie_fast.PixIE(width=8, dppb=False, denoise=False), Recipe(steps=4, lr=0.01, muon=True, ema=0.1)
    ours, twin, average = State(model, recipe), copy.deepcopy(model), copy.deepcopy(model)
    by_muon = {name for name, _ in model.named_parameters() if f"muon.{name}.momentum_buffer" in ours.tensors()}
    moved = {name: x.detach().flatten(1) if name in by_muon else x for name, x in twin.named_parameters()}
    rules = [
        torch.optim.Adam([x for name, x in moved.items() if name not in by_muon]),
        torch.optim.Muon([moved[name] for name in by_muon], weight_decay=0, adjust_lr_fn="match_rms_adamw"),
    ]
    for step, decay in enumerate([0, 1 / 11, 0.1]):
        for name, x in model.named_parameters():
            x.grad = torch.randn_like(x)
            moved[name].grad = x.grad.view_as(moved[name]).clone()
        ours.begin_step()
        assert not ours.advance()
        for rule in rules:
            rule.param_groups[0]["lr"] = recipe.learning_rate(step)
            rule.step()
        torch.optim.swa_utils.get_ema_multi_avg_fn(decay)([*average.parameters()], [*twin.parameters()], None)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-6, rtol=0)
    torch.testing.assert_close(ours.published.state_dict(), average.state_dict(), atol=1e-6, rtol=0)
