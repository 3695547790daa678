"""The shared `@triton.jit` pieces, against their definitions."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from pixie_fast.kernels.common.activations import gelu
from pixie_fast.kernels.common.tiles import round_to_tf32

from ..support import DEVICE


@triton.jit
def run_gelu(x, value, slope, DTYPE: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    results = gelu(tl.load(x + index), DTYPE)
    tl.store(value + index, results[0])
    tl.store(slope + index, results[1])


@triton.jit
def run_rounding(x, out, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), round_to_tf32(tl.load(x + tl.arange(0, SIZE))))


@pytest.mark.parametrize(("dtype", "bound"), [(tl.float32, 1e-6), (tl.float16, 1e-6), (tl.bfloat16, 1e-4)])
def test_gelu_at_every_magnitude(dtype, bound):
    far = torch.logspace(1, 30, 48)
    x = torch.cat([torch.linspace(-10, 10, 4000), far, -far]).to(DEVICE)
    value, slope = torch.empty_like(x), torch.empty_like(x)
    run_gelu[(1,)](x, value, slope, DTYPE=dtype, SIZE=4096)
    exact = x.double().requires_grad_()
    F.gelu(exact).sum().backward()
    torch.testing.assert_close(value.double(), F.gelu(exact), atol=bound, rtol=2e-7)
    reasonable = x.abs() < 1e9
    torch.testing.assert_close(slope.double()[reasonable], exact.grad[reasonable], atol=4 * bound, rtol=0)


def test_rounding_to_tf32_is_unbiased_and_keeps_special_values():
    x = torch.randn(4096, device=DEVICE)
    x[:3] = torch.tensor([0.0, float("inf"), float("nan")])
    x.view(torch.int32)[3] = 0x7FFFFFFF  # the NaN that a GPU makes
    out = torch.empty_like(x)
    run_rounding[(1,)](x, out, SIZE=4096)
    assert out[0] == 0 and out[1].isposinf() and out[2:4].isnan().all()
    error = out[4:] / x[4:] - 1
    assert error.abs().max() <= 2**-11 and error.mean().abs() < 2e-5
    assert not (out[4:].view(torch.int32) & 0x1FFF).any()
