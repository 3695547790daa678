import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pixie_fast
from pixie_fast.data import pairs
from pixie_fast.training import monitor
from pixie_fast.training.folder import STATE
from pixie_fast.training.loss import Loss
from pixie_fast.training.step import Step

from ..support import ROOT, assert_same, python
from .conftest import TORCHRUN, picture, write, write_pairs

TINY = ["--width=8", "--crop=32", "--batch=2", "--lpips=0", "--no-bf16", "--device=cpu", "--lr=2e-3"]
SHALLOW = [*TINY, "--no-dppb", "--no-denoise"]
EVERY_OPTION = ["--ema=0.9", "--warmup=2", "--clip=0.5", "--ssim=0.2", "--vary-exposure=0.5", "--whole-scenes=0.5"]
EVERY_OPTION += ["--edges=0.5", "--gt-mean=0.5", "--muon", "--patch-lr=0.1", "--edge-scales=2", "--shuffle-prompts=0.5"]
EVERY_OPTION += ["--smooth-scenes=0.5"]
ADDED_IN_3 = ["--skies=0.5", "--tints=0.25"]
ADDED_IN_5 = ["--frame=0.5", "--camera=0.25", "--night=0.5", "--lit=0.125", "--even=0.1", "--retakes=2"]


def state(run):
    return load_file(run / "state.safetensors")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_run_learns_and_leaves_curves_pictures_and_weights(lol, tmp_path, command):
    printed = command("train", lol, "-o", tmp_path / "run", *SHALLOW, "--steps=40", "--validate-every=10")
    assert "Training on 5 pairs and validating on 1" in printed
    logs = EventAccumulator(str(tmp_path / "run/logs")).Reload()
    losses, scores = ([x.value for x in logs.Scalars(name)] for name in ("loss/total", "validation/psnr"))
    assert losses[1] < 0.8 * losses[0] and len(scores) == 4 and scores[-1] > 12  # the input has under 8
    assert logs.Images("validation/0")[-1].width == 3 * 48
    assert state(tmp_path / "run")["best_psnr"] == pytest.approx(max(scores))
    for name in ("last", "best"):
        assert pixie_fast.PixIE.from_pretrained(tmp_path / "run" / name).config.width == 8


@pytest.mark.slow
def test_the_papers_loss_with_an_encoder_in_bf16(lol, tmp_path, command, random_encoders, random_vgg):
    options = ["--width=8", "--crop=32", "--batch=1", "--steps=2", "--bf16", "--shuffle-prompts=1"]
    command("train", lol, "-o", tmp_path / "run", *options, "--whole-prompts=0.5")
    logs = EventAccumulator(str(tmp_path / "run/logs")).Reload()
    total, l1, lpips = (logs.Scalars(f"loss/{name}")[0].value for name in ("total", "l1", "lpips"))
    assert total == pytest.approx(l1 + 0.1 * lpips) and lpips > 0
    assert state(tmp_path / "run")["adam.scales.0.blocks.0.modulation.weight.exp_avg"].any()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter stands in for the GPU")
def test_a_run_carries_on_past_wrong_kernels(lol, tmp_path, command, first_use, monkeypatch):
    monkeypatch.setattr("pixie_fast.kernels.conv_backward.down_backward", lambda grad, weight, other: 0 * other)
    with pytest.warns(pixie_fast.PortablePathWarning, match="differ from the portable path in the gradients"):
        command("train", lol, "-o", tmp_path / "run", *SHALLOW, "--steps=2")
    with pixie_fast.backend("torch"):
        command("train", lol, "-o", tmp_path / "portable", *SHALLOW, "--steps=2")
    assert_same(state(tmp_path / "run"), state(tmp_path / "portable"))


def test_every_model_option_reaches_the_model(lol, tmp_path, command):
    ablations = ["denoise", "mrpe", "prompted", "continuous", "attention"]
    options = ["--attn-dim=4", "--max-prompt-tokens=0", "--encoder=unused", *(f"--no-{name}" for name in ablations)]
    command("train", lol, "-o", tmp_path / "run", *TINY, "--steps=1", *options)
    config = pixie_fast.PixIE.from_pretrained(tmp_path / "run/last").config
    assert (config.attn_dim, config.max_prompt_tokens, config.encoder, config.dppb) == (4, None, "unused", True)
    assert not any(getattr(config, name) for name in ablations)


def test_stretches_give_the_weights_of_one_run(lol, tmp_path, command):
    common = ["train", lol, *TINY, "--no-prompted", *EVERY_OPTION, *ADDED_IN_3, *ADDED_IN_5, "--steps=5", "-o"]
    command(*common, tmp_path / "whole")
    assert "At step 2 of 5" in command(*common, tmp_path / "parts", "--until=2")
    moved = lol.rename(tmp_path / "moved")
    for _ in range(2):
        assert "At step 5 of 5" in command("train", moved, *common[2:], tmp_path / "parts", "--workers=2")
    assert_same(state(tmp_path / "parts"), stored := state(tmp_path / "whole"))
    published = load_file(tmp_path / "whole/last/model.safetensors")["stem.weight"]
    assert torch.equal(published, stored["ema.stem.weight"]) and not torch.equal(published, stored["model.stem.weight"])


def test_init_starts_from_a_checkpoint(lol, tmp_path, command):
    (model := pixie_fast.PixIE(width=16, dppb=False, denoise=False)).save_pretrained(tmp_path / "first")
    still = ["--lr=0", "--final-lr=0", "--steps=1", "--crop=32", "--lpips=0"]
    command("train", lol, "-o", tmp_path / "run", "--init", tmp_path / "first", *still)
    assert_same(load_file(tmp_path / "run/last/model.safetensors"), model.state_dict())


@pytest.mark.slow
def test_kill_9(lol, tmp_path):
    """It saves at every step, so most kills land inside a save."""
    common = ["-m", "pixie_fast", "train", lol, *SHALLOW, "--ema=0.9", "--steps=60", "--save-minutes=0", "-o"]
    python(*common, tmp_path / "whole", OMP_NUM_THREADS="1")
    file, reached = tmp_path / "killed/state.safetensors", 0
    for delay in (0.01, 0.1):
        arguments = [sys.executable, *map(str, common), file.parent]
        with subprocess.Popen(arguments, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
            while not file.exists() or state(file.parent)["step"] <= reached:
                assert process.poll() is None
                time.sleep(0.005)
            time.sleep(delay)
            process.kill()
        reached = state(file.parent)["step"]
        assert reached < 60
    python(*common, file.parent, OMP_NUM_THREADS="1")
    assert_same(state(file.parent), state(tmp_path / "whole"))
    assert not list(file.parent.rglob(".saving-*"))


@pytest.mark.slow
def test_two_processes_follow_one(lol, tmp_path, command):
    """The two resume once, so the second gets Adam's state from the first."""
    common = ["train", lol, *TINY, "--no-prompted", "--batch=4", "--lr=1e-4", "--steps=4", "-o"]
    command(*common, tmp_path / "one")
    for until in (2, 4):
        python(*TORCHRUN, *common, tmp_path / "two", f"--until={until}")
    one, two = state(tmp_path / "one"), state(tmp_path / "two")
    for part in ("model.", ".exp_avg"):
        got, want = (torch.cat([x[name].flatten() for name in one if part in name]) for x in (two, one))
        assert (got - want).norm() <= 1e-4 * want.norm()


@pytest.mark.slow
def test_three_processes_resume_exactly(lol, tmp_path):
    three = [x.replace("node=2", "node=3") for x in TORCHRUN]
    common = [*three, "train", lol, *SHALLOW, "--batch=3", "--steps=3", "-o"]
    python(*common, tmp_path / "whole")
    for until in (1, 3):
        python(*common, tmp_path / "parts", f"--until={until}")
    assert_same(state(tmp_path / "parts"), state(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("number", "owner", "name", "step"),
    [(signal.SIGINT, Step, "work", 1), (signal.SIGTERM, monitor, "enhanced", 2)],
    ids=["in a step", "in validation"],
)
def test_a_signal_saves_and_changes_no_result(number, owner, name, step, lol, tmp_path, command, monkeypatch):
    common, run = ["train", lol, *SHALLOW, "--steps=2", "--holdout=0.3", "-o"], tmp_path / "run"
    command(*common, tmp_path / "whole")
    original, handler = getattr(owner, name), signal.signal(number, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: (signal.raise_signal(number), original(*arguments))[1])
        assert command(*common, run, fails=True) == 128 + number
    assert signal.signal(number, handler) is signal.default_int_handler
    assert state(run)["step"] == step and (run / "last").exists() and not (run / "best").exists()
    command(*common, run)
    assert_same(state(run), state(tmp_path / "whole"))
    assert (run / "best").exists() and "validation PSNR" not in command(*common, run)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [["-m", "pixie_fast"], TORCHRUN], ids=["alone", "torchrun"])
def test_sigterm_to_a_whole_job_saves(launcher, lol, tmp_path):
    options = [*SHALLOW, "--workers=1", "--steps=9999", "--validate-every=20", "-o", run := tmp_path / "run"]
    arguments = [sys.executable, *launcher, "train", *map(str, [lol, *options])]
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True) as job:
        while not (run / "last/config.json").exists():
            assert job.poll() is None
            time.sleep(0.01)
        time.sleep(0.2)
        os.killpg(job.pid, signal.SIGTERM)
        printed = job.communicate(timeout=60)[0]
    assert job.returncode and state(run)["step"] > 20 and f"At step {state(run)['step']} of 9999" in printed


def test_what_is_gone_from_a_run_is_written_again_or_named(lol, tmp_path, command):
    command(*(common := ["train", lol, *SHALLOW, "--ema=0.9", "--steps=2", "-o", run := tmp_path / "run"]))
    before = files(run / "last")
    for name in ("last", "best"):
        shutil.rmtree(run / name)
    with pytest.warns(UserWarning, match="best is gone"):
        command(*common)
    assert files(run / "last") == before
    (run / STATE).unlink()
    assert f"{STATE} is gone" in command(*common, fails=True)
    assert files(run / "last") == before


@pytest.mark.parametrize(("limit", "name"), [(10_000, "last"), (None, STATE)])
def test_a_failed_write_is_named_and_loses_no_checkpoint(limit, name, lol, tmp_path, command):
    resource = pytest.importorskip("resource")
    common = ["train", lol, *SHALLOW, "--steps=2", "--holdout=0", "-o", run := tmp_path / "run"]
    command(*common, "--until=1")
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), state(run)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit or (run / STATE).stat().st_size - 1, limits[1]))
    try:
        message = command(*common, fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{name} cannot be written" in message and "File too large" in message
    assert_same(state(run), before)
    assert "At step 2" in command(*common)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("fails_at", [b"brain.Event", b"loss/total"])
def test_curves_that_cannot_be_written_are_named(fails_at, lol, tmp_path, command, monkeypatch):
    def write_record(self, data):
        if fails_at in data:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", write_record)
    message = command("train", lol, *SHALLOW, "--steps=1", "-o", tmp_path / "run", fails=True)
    assert "logs cannot be written: No space left on device" in message


def test_another_run_is_never_overwritten(lol, tmp_path, command):
    common = ["train", lol, *SHALLOW, "--steps=2", "-o", run := tmp_path / "run"]
    command(*common, "--until=1")
    before = files(run)
    assert "--seed 0, not 1; --width 8, not 16" in command(*common, "--seed=1", "--width=16", fails=True)
    assert "not a run" in command(*common, "-o", lol, fails=True)
    with FileLock(run / ".lock"):
        assert "Another process" in command(*common, fails=True)
    write(lol / "our485/high/1.png", picture(99))
    assert "other data" in command(*common, fails=True)
    assert files(run) == before


def test_a_damaged_checkpoint_is_not_started_over(lol, tmp_path, command):
    common = ["train", lol, *SHALLOW, "--steps=2", "-o", tmp_path / "run"]
    command(*common, "--until=1")
    (file := tmp_path / "run/state.safetensors").write_bytes(file.read_bytes()[:-9])
    assert "state.safetensors is damaged" in command(*common, fails=True)


@pytest.mark.parametrize(
    "poison", [lambda x: x * torch.nan, lambda x: x + torch.inf, lambda x: x + (x - x.item()).sqrt()]
)
def test_a_step_that_is_not_finite_changes_nothing(poison, lol, tmp_path, command, monkeypatch):
    common = ["train", lol, *SHALLOW, "--ema=0.9", "--steps=99", "--save-minutes=0", "-o", run := tmp_path / "run"]
    command(*common, "--until=2")
    before, forward = state(run), Loss.forward
    monkeypatch.setattr(Loss, "forward", lambda *arguments: {"total": poison(forward(*arguments)["total"])})
    assert "not finite for 20 steps" in command(*common, fails=True)
    assert_same(state(run), before)
    assert "Step 3 was skipped" in command(*common, "--until=3")
    assert_same(state(run), before | {"step": torch.tensor(3)})


def test_weights_that_overflow_in_validation_replace_no_checkpoint(lol, tmp_path, command):
    common = ["train", lol, *SHALLOW, "--steps=2", "-o", run := tmp_path / "run"]
    command(*common, "--until=1")
    save_file(before := {name: 1e30 * x if "model." in name else x for name, x in state(run).items()}, run / STATE)
    assert "Training diverged by step 2" in command(*common, fails=True)
    assert_same(state(run), before)
    assert not (run / "best").exists()


def test_bad_pairs_are_named_before_anything_is_written(lol, tmp_path, command):
    common, low = ["train", lol, *SHALLOW, "-o", tmp_path / "run"], lol / "our485/low"
    write(low / "extra.png", picture(0))
    assert "extra.png has no target" in command(*common, fails=True)
    (low / "extra.png").unlink()
    (low / "1.png").write_bytes(b"")
    write(low / "2.png", picture(2, (40, 50)))
    message = command(*common, fails=True)
    assert "1.png cannot be read" in message and "2.png is 50 x 40, but its target" in message
    assert "0.png is 48 x 40, smaller than the crop of 41" in command(*common, "--crop=41", fails=True)
    for path in list(low.iterdir()):
        path.unlink()
    assert "low holds no images" in command(*common, fails=True)
    assert "--targets" in command("train", lol / "eval15/low", "-o", tmp_path / "run", fails=True)
    assert not (tmp_path / "run").exists()


def test_a_run_in_format_1_resumes_whole(tmp_path, command):
    """Never edit these names and values: a later format needs a migration that passes this test."""
    ramp = np.indices((40, 48, 3)).sum(0).astype(np.uint8)
    write(tmp_path / "data/low/a.png", ramp)
    write(tmp_path / "data/high/a.png", 2 * ramp + 9)
    common = [
        "train",
        tmp_path / "data",
        *SHALLOW,
        "--ema=0.9",
        "--steps=9",
        "--until=8",
        "-o",
        run := tmp_path / "run",
    ]
    settings = {
        "format_version": 1, "steps": 9, "batch": 2, "crop": 32, "lr": 2e-3, "final_lr": 1e-7, "lpips": 0, "ssim": 0,
        "warmup": 0, "clip": 0, "ema": 0.9, "vary_exposure": 0, "whole_scenes": 0, "holdout": 0.03, "seed": 0,
        "width": 8, "attn_dim": 16, "encoder": "vit_small_patch16_dinov3.lvd1689m", "max_prompt_tokens": 8192,
        "token_dim": 1536, "denoise": False, "mrpe": True, "dppb": False, "prompted": True, "continuous": True,
        "attention": True, "init": None, "data": "963137e67b31d8f2",
    }  # fmt: skip
    stored = {"step": torch.tensor(7), "best_psnr": torch.tensor(12.5)}
    for name, x in pixie_fast.PixIE(width=8, dppb=False, denoise=False).state_dict().items():
        stored |= {f"model.{name}": x, f"ema.{name}": x + 1, f"adam.{name}.step": torch.tensor(7.0)}
        stored |= {f"adam.{name}.{moment}": torch.full_like(x, 1e6) for moment in ("exp_avg", "exp_avg_sq")}
    run.mkdir()
    (run / "run.json").write_text(json.dumps(settings))
    save_file(stored, run / "state.safetensors")
    assert "from step 7" in command(*common)
    after = state(run)
    assert after["best_psnr"] == 12.5 and after["adam.stem.weight.step"] == 8
    assert after["adam.stem.weight.exp_avg"].mean() == pytest.approx(0.9e6)
    assert after["adam.stem.weight.exp_avg_sq"].mean() == pytest.approx(0.999e6)
    kept = after["ema.stem.weight"] - after["model.stem.weight"]
    torch.testing.assert_close(kept, 7 / 17 * (stored["ema.stem.weight"] - after["model.stem.weight"]))


@pytest.mark.parametrize(
    ("version", "options", "lacking"),
    [(2, [], ["skies", "tints", "whole_prompts"]), (3, ADDED_IN_3, ["whole_prompts"]), (4, ADDED_IN_3, [])],
)
def test_a_run_in_formats_2_to_4_resumes_whole(lol, tmp_path, command, weights, version, options, lacking):
    """Their `--init` took the paper's recipe."""
    common = ["train", lol, *SHALLOW, *EVERY_OPTION, *options, "--init", weights, "--steps=2", "-o"]
    command(*common, unbroken := tmp_path / "unbroken", "--recipe=paper")
    command(*common, run := tmp_path / "run", "--until=1", "--recipe=paper")
    lacking = [*lacking, "frame", "camera", "night", "lit", "even", "retakes", "keep_best", "recipe", "defaults"]
    settings = json.loads((run / "run.json").read_text()) | {"format_version": version}
    (run / "run.json").write_text(json.dumps({name: x for name, x in settings.items() if name not in lacking}))
    assert "from step 1" in command(*common, run)
    assert all(torch.equal(x, state(unbroken)[name]) for name, x in state(run).items() if name != "best_psnr")


@pytest.mark.parametrize("other", ["testing", "extra"])
def test_a_run_keeps_the_pairs_that_an_earlier_release_chose(other, tmp_path, command, monkeypatch):
    data, found = tmp_path / "data", []
    for part in (other, "training"):
        write_pairs(data / part, [1])
        found.append(pairs.Pair(f"{part}/1", data / part / "low/1.png", data / part / "high/1.png"))
    common = ["train", data, *SHALLOW, "--steps=2", "--holdout=0", "-o"]
    with monkeypatch.context() as patch:
        patch.setattr(pairs, "find", lambda *_: found)
        command(*common, tmp_path / "unbroken")
        command(*common, tmp_path / "run", "--until=1")
    with pytest.warns(UserWarning, match="2 pairs that an earlier release chose"):
        command(*common, tmp_path / "run")
    assert_same(state(tmp_path / "run"), state(tmp_path / "unbroken"))


def test_formats_2_to_5_keep_their_names(lol, tmp_path, command):
    """Never edit these: a later format needs a migration from them."""
    options = [*SHALLOW, *EVERY_OPTION, *ADDED_IN_3, *ADDED_IN_5, "--whole-prompts=0.75", "--keep-best"]
    command("train", lol, *options, "--steps=1", "-o", run := tmp_path / "run")
    added = {"format_version": 5, "edges": 0.5, "gt_mean": 0.5, "muon": True, "patch_lr": 0.1, "whole_prompts": 0.75}
    added |= {"edge_scales": 2, "shuffle_prompts": 0.5, "smooth_scenes": 0.5, "skies": 0.5, "tints": 0.25}
    added |= {"frame": 0.5, "camera": 0.25, "night": 0.5, "lit": 0.125, "even": 0.1, "retakes": 2, "keep_best": True}
    added |= {"recipe": "paper", "defaults": {}}
    assert json.loads((run / "run.json").read_text()).items() >= added.items()
    stored = state(run)
    assert stored["muon.fusion.conv1.weight.momentum_buffer"].shape == (16, 216)
    assert "adam.fusion.conv1.weight.step" not in stored and stored["adam.fusion.conv1.bias.step"] == 1
