"""The search for launch settings, with a made-up clock, and the file that keeps them."""

import json
import warnings

import pytest
import torch
from triton.runtime.errors import OutOfResources

from pixie_fast.kernels import configs, tuned
from pixie_fast.kernels.common import launch
from pixie_fast.kernels.configs import Key
from pixie_fast.model import trial
from pixie_fast.tuning import search

from ..support import DEVICE, run_python

GPU = torch.empty(0, device=DEVICE).device
KEY = Key("gdfn_planar", "float16", 16)
WORKLOAD = search.Workload("denoising_block", 0, torch.float16, backward=False, width=16)


@pytest.fixture(autouse=True)
def own_table(tmp_path, monkeypatch):
    monkeypatch.setenv("PIXIE_FAST_CACHE", str(tmp_path))
    tuned.of.cache_clear()
    yield
    tuned.of.cache_clear()


def settings_now():
    return launch.settings(KEY.kernel, torch.empty(0, dtype=torch.float16, device=GPU), KEY.width)


@pytest.fixture
def small_search(monkeypatch):
    """Two changes gain, a third is within the noise, and one does not fit."""

    def clock(call, device):
        now = settings_now()
        if now["num_warps"] == 8:
            raise OutOfResources(2, 1, "shared memory")
        gains = {("CELL_H", 2): 20, ("stores_norm", 1): 10, ("num_stages", 2): 0.1}
        return 100 - sum(gain for (name, value), gain in gains.items() if now[name] == value)

    moves = configs.each(CELL_H=(2,), stores_norm=(1,), num_stages=(2,), num_warps=(8,))
    monkeypatch.setattr(configs, "MOVES", {KEY.kernel: moves})
    monkeypatch.setattr(search, "seconds", clock)
    monkeypatch.setattr(search, "PARITY_SIZE", (1, 5, 9))
    monkeypatch.setattr(search.Workload, "size", (1, 5, 9))
    return moves


def test_the_best_settings_are_stored_and_used_by_the_next_process(small_search, launches):
    progress = []
    (finding,) = search.tune(GPU, 600, [WORKLOAD], progress.append)
    best = {"CELL_H": 2, "stores_norm": 1}
    assert (finding.before, finding.after, finding.changes, progress) == (100, 70, {KEY: best}, [1])
    tuned.of.cache_clear()
    assert settings_now() == configs.defaults(KEY, launch.family(GPU)) | best
    launches.clear()
    assert search.has_parity(WORKLOAD, GPU) and "layer_norm_kernel" in launches


def test_faster_settings_without_parity_are_dropped(small_search, launches, monkeypatch):
    from pixie_fast.kernels import dconv

    monkeypatch.setattr(dconv, "layer_norm", lambda x, *arguments: x)  # which only `stores_norm` runs
    assert search.tune(GPU, 600, [WORKLOAD])[0].changes == {KEY: {"CELL_H": 2}}


def test_wrong_kernels_stop_the_search(small_search, launches, monkeypatch):
    monkeypatch.setattr(search, "has_parity", lambda workload, device: False)
    with pytest.raises(ValueError, match="the kernels are wrong"):
        search.tune(GPU, 600, [WORKLOAD])
    assert not tuned.path(GPU).exists()


def test_no_time_is_no_search(small_search, launches):
    assert search.tune(GPU, 0, [WORKLOAD]) == [] and not launches


def changed(**entry):
    def spoil(content):
        content["entries"][0] |= entry
        return json.dumps(content)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: json.dumps(content)[:-9], "damaged"),
        (lambda content: "", "damaged"),
        (lambda content: "[]", "damaged"),
        (lambda content: json.dumps(content | {"for": content["for"] | {"triton": "2.0"}}), "for another triton"),
        (lambda content: json.dumps(content | {"for": content["for"] | {"source": "0"}}), "for another pixie_fast"),
        (changed(kernel="gone"), "damaged"),
        (changed(settings=[1]), "damaged"),
        (changed(settings={"CELL_H": 3}), "unknown settings"),
        (changed(settings={"CELL_H": 2.0}), "unknown settings"),
        (changed(settings={"CHANNELS": 2}), "unknown settings"),
    ],
)
def test_a_stale_or_damaged_file_is_set_aside(spoil, cause):
    text = spoil(json.loads(tuned.dumps({KEY: {"CELL_H": 2}}, GPU)))
    tuned.path(GPU).write_text(text)
    with pytest.warns(UserWarning, match=f"set aside.*{cause}.*pixie-fast tune"):
        assert settings_now() == configs.defaults(KEY, launch.family(GPU))
    assert tuned.path(GPU).with_suffix(".old").read_text() == text
    tuned.of.cache_clear()
    with warnings.catch_warnings(action="error"):
        assert tuned.of(GPU) == {}


def test_tuned_settings_need_a_new_trial():
    subject = trial.Trial(None, GPU, torch.float32, None, False, False)
    before = trial.describe(subject)
    tuned.of(GPU)[KEY] = {"CELL_H": 2}
    assert trial.describe(subject) != before


def test_every_move_changes_settings_that_its_kernel_has():
    for kernel, moves in configs.MOVES.items():
        known = configs.defaults(Key(kernel, "bfloat16", 32), "hopper")
        assert {name for move in moves for name in move} <= known.keys(), kernel


def test_the_command_needs_a_gpu():
    done = run_python("-m", "pixie_fast", "tune", "--device", "cpu")
    assert done.returncode == 1 and "the kernels need a GPU" in done.stderr and "Traceback" not in done.stderr
