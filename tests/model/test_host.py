"""The host's work on the kernels, counted in calls of Python functions. No kernel runs."""

import collections
import sys
from pathlib import Path

import pytest
import torch
from triton.runtime.jit import KernelInterface

import pixie_fast
from bench import cases
from pixie_fast.kernels.common import launch

from ..support import DEVICE


@pytest.fixture
def calls(monkeypatch, request):
    """Counts a warm call's, by whether they are inside a launcher. With a true parameter, backward's too."""
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda *args, **settings: None)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(launch, "family", {DEVICE: "hopper"}.get)  # cached, as the real one is
    case, counts, inside = cases.model(1, 64, 64).to(DEVICE, torch.bfloat16), collections.Counter(), []
    model, kernels, backward = case.fast(), str(Path(launch.__file__).parents[1]), getattr(request, "param", False)

    def count(frame, event, argument):
        if event == "call":
            inside.append(any(inside[-1:]) or frame.f_code.co_filename.startswith(kernels))
            counts["launchers" if inside[-1] else "above them"] += 1
        elif event == "return":
            inside.pop()

    same_thread = torch.autograd.set_multithreading_enabled(False)
    with same_thread, torch.set_grad_enabled(backward), pixie_fast.backend("triton"):
        for profile in (None, count):
            sys.setprofile(profile)
            try:
                out = model(*case.inputs.values())
                if backward:
                    out.backward(out)
            finally:
                sys.setprofile(None)
    return counts


def test_calls_above_the_launchers(calls):
    assert 500 <= calls["above them"] <= 1500 and calls["launchers"] >= 200


def test_calls_in_all(calls):
    assert calls.total() <= 3500, calls


@pytest.mark.parametrize("calls", [True], indirect=True)
def test_calls_with_backward(calls):
    assert 5000 <= calls.total() <= 12_000, calls
