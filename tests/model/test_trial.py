"""The check of the kernels before a device's first use. With no GPU, the interpreter stands in for one."""

import json

import pytest
import torch

import pixie_fast
from pixie_fast.evaluation.perceptual import random_lpips
from pixie_fast.kernels import bias_gelu, conv_backward, lpips
from pixie_fast.model import trial
from pixie_fast.ops.routing import Route, route

from ..support import DEVICE

pytestmark = pytest.mark.usefixtures("first_use")


@pytest.fixture
def model():
    return pixie_fast.PixIE(width=8, denoise=False, dppb=False).to(DEVICE)


def spoil(monkeypatch, launcher, change, module=bias_gelu):
    original = getattr(module, launcher)
    monkeypatch.setattr(module, launcher, lambda *arguments: change(original(*arguments)))


def fail(*arguments):
    raise RuntimeError("out of resource: shared memory")


def on_kernels(model, **options):
    """In a new process, as far as the verdicts go."""
    trial.passes.cache_clear()
    with trial.checked_backend(model, **options):
        return route("op", model.stem.weight) is Route.KERNELS


def test_right_kernels_are_tried_once_and_disturb_nothing(model, first_use, monkeypatch):
    def state():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all(), *(x.clone() for x in model.parameters())]

    before = state()
    with torch.inference_mode():
        assert on_kernels(model, backward=True)
    assert all(map(torch.equal, state(), before)) and all(x.grad is None for x in model.parameters())
    (file,) = first_use.iterdir()
    assert json.loads(file.read_text())["torch"] == torch.__version__
    monkeypatch.setattr(trial, "find_fault", fail)
    assert on_kernels(model, backward=True)


def test_each_precision_direction_and_version_has_its_own_verdict(model, monkeypatch):
    trials = []
    monkeypatch.setattr(trial, "find_fault", trials.append)
    for _ in range(2):
        on_kernels(model), on_kernels(model, backward=True)
        with torch.autocast(DEVICE.type, torch.float16):
            on_kernels(model)
    assert [(x.autocast, x.backward) for x in trials] == [(None, False), (None, True), (torch.float16, False)]
    for count, version in enumerate(["torch.__version__", "triton.__version__"], 4):
        monkeypatch.setattr(version, "99")
        assert on_kernels(model) and len(trials) == count


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: 1.2 * x, "differ from the portable path in the output"),
        (lambda x: x * torch.nan, "differ from the portable path in the output"),
        (fail, "failed to launch .*shared memory"),
    ],
)
def test_enhance_carries_on_past_wrong_kernels(change, message, model, first_use, monkeypatch):
    image = torch.rand(3, 20, 30, device=DEVICE)
    with pixie_fast.backend("torch"):
        want = pixie_fast.enhance(image, weights=model, precision="fp16")
    spoil(monkeypatch, "bias_gelu_forward", change)
    with pytest.warns(pixie_fast.PortablePathWarning, match=f"{message}.*delete .*kernels-"):
        assert torch.equal(pixie_fast.enhance(image, weights=model, precision="fp16"), want)
    assert torch.equal(pixie_fast.enhance(image, weights=model, precision="fp16"), want)  # with no second warning
    monkeypatch.setattr(trial, "find_fault", fail)
    with pytest.warns(pixie_fast.PortablePathWarning, match=message), torch.autocast(DEVICE.type, torch.float16):
        assert not on_kernels(model)


def test_one_wrong_gradient_bars_only_training(model, monkeypatch):
    spoil(monkeypatch, "gelu_conv_backward", lambda grads: (grads[0], 0 * grads[1], *grads[2:]), conv_backward)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert on_kernels(model)
        with pytest.warns(pixie_fast.PortablePathWarning, match="in the gradient"):
            assert not on_kernels(model, backward=True)


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00", b"[]", b"{}", b'{"fault": 1}'])
def test_a_damaged_verdict_is_made_again(content, model, first_use, monkeypatch):
    monkeypatch.setattr(trial, "find_fault", lambda trial: None)
    on_kernels(model)
    (file,) = first_use.iterdir()
    file.write_bytes(content)
    assert on_kernels(model) and json.loads(file.read_text())["fault"] is None


def test_an_unwritable_folder_stops_nothing(model, first_use, monkeypatch):
    monkeypatch.setattr(trial, "find_fault", lambda trial: None)
    first_use.write_text("a file where the folder would be")
    assert on_kernels(model)


def test_a_lack_of_memory_is_no_verdict(model, first_use, monkeypatch):
    def exhaust(x):
        raise torch.OutOfMemoryError

    spoil(monkeypatch, "bias_gelu_forward", exhaust)
    with pytest.raises(torch.OutOfMemoryError):
        on_kernels(model)
    assert not first_use.exists()


def test_a_device_left_unusable_is_named_and_the_next_start_is_portable(model, monkeypatch):
    monkeypatch.setattr(trial, "find_fault", lambda trial: "failed to launch (an illegal memory access)")
    with monkeypatch.context() as broken, pytest.raises(OSError, match=r"illegal memory access.*start again"):
        broken.setattr(torch, "zeros", lambda *size, device: fail())
        on_kernels(model)
    with pytest.warns(pixie_fast.PortablePathWarning):
        assert not on_kernels(model)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_chosen_backend_is_not_tried(backend, model, monkeypatch):
    monkeypatch.setattr(trial, "find_fault", fail)
    with pixie_fast.backend(backend):
        assert on_kernels(model) == (backend == "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_the_default_model_passes(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        assert on_kernels(pixie_fast.PixIE(encoder=None).cuda(), backward=dtype is torch.bfloat16)


def test_the_kernels_of_a_loss_are_tried_too(model, first_use, monkeypatch):
    assert on_kernels(model, loss=random_lpips)
    next(first_use.iterdir()).unlink()
    spoil(monkeypatch, "pool_backward", torch.neg, lpips)
    with pytest.warns(pixie_fast.PortablePathWarning, match="differ from the portable path in the loss's gradient"):
        assert not on_kernels(model, loss=random_lpips)
