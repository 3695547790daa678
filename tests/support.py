import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import cases

ROOT = Path(__file__).parents[1]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# The smallest useful case of each op: (height, width, channels).
SMALL = {
    "modulation_field": (16, 32, 8),
    "rms_norm_modulate": (5, 7, 8),
    "gated_residual": (5, 7, 8),
    "bias_gelu": (5, 7, 8),
    "scc_attention": (32, 32, 4),
    "layer_norm_mdta": (4, 7, 8),
    "layer_norm_gdfn": (4, 7, 8),
    "dppb": (16, 32, 8),
}
PATCHED = ("modulation_field", "scc_attention", "dppb")  # their sizes are whole patches
every_op = pytest.mark.parametrize("op", [build.__name__ for build in cases.OPS])


def slow_for(values, *slow):
    """The parameters of a test, with the longest ones left to `-m slow`."""
    return [pytest.param(x, marks=pytest.mark.slow) if x in slow else x for x in values]


def small(op, batch=1):
    return cases.CASES[op](batch, *SMALL[op]).to(DEVICE)


def run_python(*arguments, cwd=ROOT, **environment):
    """Runs Python outside the interpreter of this process."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True)


def python(*arguments, **options):
    """What it printed. It must succeed."""
    done = run_python(*arguments, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert torch.equal(got[name], want[name]), name


def outputs_and_gradients(module, *inputs):
    """Of the inputs and of each parameter. None where one takes no part."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    leaves = dict(enumerate(inputs)) | {name: x for name, x in module.named_parameters() if x.requires_grad}
    out = module(*inputs)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    grads = torch.autograd.grad(out, list(leaves.values()), grad, allow_unused=True)
    return {"output": out.detach(), **dict(zip(leaves, grads, strict=True))}


def assert_close_together(got, want, note=""):
    """By the model's bounds in fp32: the output and all gradients to 1e-4, and each gradient to 1e-2."""
    got, want = ({name: x.flatten() for name, x in results.items() if x is not None} for results in (got, want))
    assert got.keys() == want.keys(), note
    for results in (got, want):
        results["all"] = torch.cat(list(results.values()))
    for name, x in want.items():
        bound = 1e-4 if name in ("output", "all") else 1e-2
        assert (got[name] - x).norm() <= bound * x.norm(), (note, name)
