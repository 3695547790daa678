import json
import math
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from skimage.metrics import structural_similarity
from torchmetrics.functional.image.lpips import _LPIPS

import pixie_fast
from pixie_fast.evaluation import metrics
from pixie_fast.evaluation.perceptual import LPIPS
from pixie_fast.portable import tiles

from .conftest import picture, write, write_pairs


@pytest.fixture
def scores(command, tmp_path):
    def run(*arguments):
        (file := tmp_path / "scores.json").unlink(missing_ok=True)
        return command("evaluate", *arguments, "--json", file), json.loads(file.read_text())

    return run


def test_psnr_is_averaged_over_images_and_gt_mean_removes_a_gain(tmp_path, scores):
    target = picture(0) // 4 * 4
    for name, low in (("a", target - 4), ("[bold]b", target // 4)):
        write(tmp_path / f"set/low/{name}.png", low.clip(0, 250))
        write(tmp_path / f"set/high/{name}.png", target)
    printed, result = scores(tmp_path / "set", "--outputs", tmp_path / "set/low", "--no-lpips")
    a, b = result["images"]["a"], result["images"]["[bold]b"]
    assert a["psnr"] == pytest.approx(20 * math.log10(255 / 4))
    assert b["psnr"] == pytest.approx(20 * math.log10(255 / np.sqrt(np.mean((0.75 * target) ** 2))))
    assert (b["gt_mean_psnr"], b["gt_mean_ssim"]) == (None, 1)  # a gain of 4 is exact
    assert result["mean"]["psnr"] == pytest.approx((a["psnr"] + b["psnr"]) / 2)
    assert f"{result['mean']['psnr']:.2f}" in printed and "[bold]b" in printed


def test_ssim_is_gaussian_over_the_valid_region():
    x, y = (picture(seed).astype(np.float64) / 255 for seed in (0, 1))

    def mean(z):
        return gaussian_filter(z, (1.5, 1.5, 0), radius=5)[5:-5, 5:-5]

    product, squares = mean(x) * mean(y), mean(x) ** 2 + mean(y) ** 2
    contrast = (2 * (mean(x * y) - product) + 0.03**2) / (mean(x * x + y * y) - squares + 0.03**2)
    assert metrics.ssim(x, y) == pytest.approx(((2 * product + 0.01**2) / (squares + 0.01**2) * contrast).mean())


def test_a_black_output_has_no_gain():
    black = np.zeros((4, 4, 3), np.float32)
    assert not metrics.gt_mean(black, black + 0.5).any()


def test_a_model_that_adds_nothing_scores_as_its_input(lol, tmp_path, scores):
    model = pixie_fast.PixIE(width=8, dppb=False)
    for x in model.fusion.conv2.parameters():
        x.detach().zero_()
    model.save_pretrained(tmp_path / "model")
    result = scores(lol, "--weights", tmp_path / "model", "--no-lpips")[1]
    assert result == scores(lol, "--outputs", lol / "eval15/low", "--no-lpips")[1]
    assert list(result["images"]) == ["6", "7"]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_output_that_is_not_finite_gets_no_score(value, lol, tmp_path, command):
    model = pixie_fast.PixIE(width=8, dppb=False, denoise=False)
    model.fusion.conv2.bias.detach()[0] = value
    model.save_pretrained(tmp_path / "model")
    options = ["--weights", tmp_path / "model", "--no-lpips", "--json", tmp_path / "scores.json"]
    assert "6.png cannot be scored: the model's output is not finite" in command("evaluate", lol, *options, fails=True)
    assert not (tmp_path / "scores.json").exists()


def test_a_score_that_is_not_a_number_is_an_error(lol, command, monkeypatch):
    monkeypatch.setattr(metrics, "ssim", lambda *_: math.nan)
    message = command("evaluate", lol, "--outputs", lol / "eval15/low", "--no-lpips", fails=True)
    assert "6.png cannot be scored: its ssim is nan" in message


def test_outputs_in_subfolders(tmp_path, scores):
    for camera in ("Huawei", "Nikon"):
        write_pairs(tmp_path / "lsrw/Eval" / camera, [1])
        write(tmp_path / "out" / camera / "low/1.bmp", picture(1) if camera == "Nikon" else picture(2))
    rows = scores(tmp_path / "lsrw", "--outputs", tmp_path / "out", "--no-lpips")[1]["images"]
    assert rows["nikon/1"]["ssim"] == 1 > rows["huawei/1"]["ssim"]


def test_mistakes_are_named(lol, tmp_path, command):
    outputs = shutil.copytree(lol / "eval15/low", tmp_path / "out")
    write(outputs / "6.png", picture(6, (30, 48)))
    assert "6.png is 48 x 30, but its target" in command("evaluate", lol, "--outputs", outputs, fails=True)
    (outputs / "6.png").unlink()
    assert "6.png has no output" in command("evaluate", lol, "--outputs", outputs, fails=True)
    assert "not both" in command("evaluate", lol, "--outputs", outputs, "--weights", "x", fails=True)
    assert "7.png exists" in command("evaluate", lol, "--json", outputs / "7.png", fails=True)
    unwritable = ["--outputs", lol / "eval15/low", "--no-lpips", "--json", outputs / "7.png/scores.json"]
    assert "scores.json cannot be written" in command("evaluate", lol, *unwritable, fails=True)
    assert "'toaster' cannot be used" in command("evaluate", lol, "--device", "toaster", fails=True)


def test_no_targets(lol, command, scores, monkeypatch):
    dark, lit = lol / "eval15/low", lol / "eval15/high"
    monkeypatch.setitem(sys.modules, "pyiqa", None)
    assert "pip install pyiqa" in command("evaluate", dark, "--outputs", lit, fails=True)
    judges = {"niqe": torch.mean, "clipiqa": torch.amax}
    monkeypatch.setitem(sys.modules, "pyiqa", SimpleNamespace(create_metric=lambda name, **_: judges[name]))
    want = {"niqe": picture(6).mean() / 255, "clipiqa": picture(6).max() / 255}
    assert scores(dark, "--outputs", lit)[1]["images"]["6"] == pytest.approx(want)


def test_niqe_takes_the_y_of_ycbcr_on_the_cpu(monkeypatch):
    made = {}

    def create_metric(name, **options):
        made[name] = options
        return lambda x: torch.tensor(x.device == options["device"])

    monkeypatch.setitem(sys.modules, "pyiqa", SimpleNamespace(create_metric=create_metric))
    assert metrics.NoReference(meta := torch.device("meta"))(picture(0) / 255) == {"niqe": True, "clipiqa": True}
    assert made == {"niqe": {"device": torch.device("cpu"), "color_space": "ycbcr"}, "clipiqa": {"device": meta}}


def test_a_picture_that_niqe_cannot_fit_is_named(tmp_path, command, monkeypatch):
    write(tmp_path / "black.png", np.zeros((96, 96, 3), np.uint8))
    judges = {"niqe": lambda x: torch.linalg.pinv(x / x), "clipiqa": torch.amax}
    monkeypatch.setitem(sys.modules, "pyiqa", SimpleNamespace(create_metric=lambda name, **_: judges[name]))
    assert "black.png cannot be scored: NIQE needs" in command("evaluate", tmp_path, "--outputs", tmp_path, fails=True)


def test_lpips_and_its_gradient_are_torchmetrics(random_vgg, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_BYTES", 1 << 16)
    library = _LPIPS(net="vgg", pnet_rand=True)
    for index, layer in enumerate(layer for stage in library.net.children() for layer in stage):
        layer.load_state_dict({name: random_vgg[f"features.{index}.{name}"] for name in layer.state_dict()})
    x, target = torch.rand(2, 3, 37, 50, requires_grad=True), torch.rand(2, 3, 37, 50)
    ours, theirs = LPIPS()(x, target), library(x, target, normalize=True).flatten()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    found, expected = (torch.autograd.grad(distance.sum(), x)[0] for distance in (ours, theirs))
    assert (found - expected).norm() < 1e-2 * expected.norm()  # rounding can flip a ReLU or a pooling's choice


def test_both_lpips_scores_are_against_the_target(random_vgg):
    target = picture(0).astype(np.float32) // 2 * 2 / 255
    scores = metrics.FullReference(torch.device("cpu"), lpips=True)(target / 2, target)
    assert scores["gt_mean_lpips_vgg"] < 1e-6 < 1e-4 < scores["lpips_vgg"]


def test_scores_and_precision_fp32_never_use_tf32(lol, weights, command, monkeypatch, request):
    seen, forward = [], pixie_fast.PixIE.forward

    def watched(*arguments):
        seen.append((torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision))
        return forward(*arguments)

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    monkeypatch.setattr(pixie_fast.PixIE, "forward", watched)
    command("evaluate", lol, "--weights", weights, "--no-lpips")
    pixie_fast.enhance(torch.rand(3, 8, 8), weights=weights, precision="fp32")
    assert set(seen) == {("ieee", "ieee")} and torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32


def test_ssim_is_scikit_images():
    target = (picture(0) / 255).astype(np.float32)
    output = metrics.to_8_bits(np.random.default_rng(0).normal(0.8 * target, 0.05))
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    wanted = structural_similarity(output, target, data_range=1, channel_axis=2, **window)
    assert metrics.ssim(output, target) == pytest.approx(wanted, abs=1e-5)
