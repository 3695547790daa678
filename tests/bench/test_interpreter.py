"""The strict interpreter catches what it claims to."""

import pytest
import torch
import triton
import triton.language as tl

from ..support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="the kernels run on the GPU")


@triton.jit
def square(x, out, count, offset, OTHER: tl.constexpr = True):
    index = tl.arange(0, 16)
    if OTHER:
        values = tl.load(x + offset * 2 + index, mask=index < count, other=0.0)
    else:
        values = tl.load(x + index, mask=index < count)
    tl.store(out + index, values * values, mask=index < count)


def test_bf16_rounds_as_a_gpu_does():
    x, out = torch.randn(16).bfloat16(), torch.empty(16, dtype=torch.bfloat16)
    square[(1,)](x, out, 16, 0, OTHER=True)
    assert torch.equal(out, x * x)


@pytest.mark.parametrize(
    ("count", "offset", "other", "message"),
    [(9, 0, True, "out-of-bounds load"), (8, 2**30, True, "int32 overflow"), (8, 0, False, "without `other`")],
)
def test_faults_raise(count, offset, other, message):
    with pytest.raises(Exception, match=message):
        square[(1,)](torch.ones(16)[:8], torch.empty(16), count, offset, OTHER=other)
