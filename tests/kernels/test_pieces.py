"""The shared `@triton.jit` pieces, against their definitions."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from pixie_fast.kernels.common import packed
from pixie_fast.kernels.common.activations import activate, gelu
from pixie_fast.kernels.common.tiles import round_to_tf32

from ..support import DEVICE


@triton.jit
def run_gelu(x, value, slope, DTYPE: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    results = gelu(tl.load(x + index), DTYPE)
    tl.store(value + index, results[0])
    tl.store(slope + index, results[1])


@triton.jit
def run_packed(x, y, out, SIZE: tl.constexpr):
    """A row of `out` for each piece."""
    index = tl.arange(0, SIZE // 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    a, b = tl.load(x + index), tl.load(y + index)
    tl.store(out + index, activate(a, a.dtype))
    tl.store(out + SIZE + index, packed.add(a, b))
    tl.store(out + 2 * SIZE + index, packed.multiply(a, b))
    tl.store(out + 3 * SIZE + index, packed.multiply_add(a, b, a))
    tl.store(out + 4 * SIZE + index, packed.narrow(b.to(tl.float32) * 3, a))
    tl.store(out + 5 * SIZE + index, packed.from_words(packed.as_words(b), b))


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_packed_arithmetic_rounds_once(dtype):
    x, y = torch.linspace(-5, 5, 4096).to(DEVICE, dtype), torch.randn(4096).to(DEVICE, dtype)
    x[:4] = torch.tensor([-60000, 60000, 0, float("nan")])
    out = x.new_empty(6, 4096)
    run_packed[(1,)](x, y, out, SIZE=4096)
    a, b = x.double(), y.double()
    want = torch.stack([a + b, a * b, a * b + a, 3 * b, b])
    torch.testing.assert_close(out[1:], want.to(dtype), atol=0, rtol=0, equal_nan=True)
    exact = F.gelu(a)
    assert out[0, 0] == 0 and out[0, 1] == x[1] and out[0, 2] == 0 and out[0, 3].isnan()
    assert (out[0] - exact)[4:].norm() <= 1.15 * (exact.to(dtype) - exact)[4:].norm()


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
