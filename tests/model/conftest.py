import pytest
import torch.nn.functional as F

from pixie_fast.model import plain
from pixie_fast.reference import functional


@pytest.fixture
def refusals(monkeypatch):
    """Lists each module that leaves the fused route."""
    found, weights = [], plain.weights

    def recorded(root, *rest):
        result = weights(root, *rest)
        found.extend([root] if result is None else [])
        return result

    monkeypatch.setattr(plain, "weights", recorded)
    return found


@pytest.fixture
def plain_between(monkeypatch):
    """The kernels between the blocks have their own tests, and are slow in the interpreter."""

    def down_backward(grad, weight, other):
        return other + F.conv_transpose2d(grad, weight, stride=2, padding=1)

    def gelu_conv(x, shift, weight, bias):
        return F.conv2d(functional.bias_gelu(x, shift), weight, bias, padding=1)

    monkeypatch.setattr("pixie_fast.ops.bias_gelu", functional.bias_gelu)
    monkeypatch.setattr("pixie_fast.ops.convolutions.gelu_conv", gelu_conv)
    monkeypatch.setattr("pixie_fast.kernels.conv_backward.down_backward", down_backward)
