"""Dense convolutions by Winograd's method, against direct ones in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import cases
from pixie_fast.portable import winograd
from pixie_fast.tuning.parity import MODES, check

from ..model.test_parity import tiny

pytestmark = pytest.mark.skipif(
    not winograd.pays(torch.empty(1, 64, 64, 64), torch.empty(64, 64, 3, 3)), reason="this CPU convolves directly"
)


@pytest.fixture
def transformed(monkeypatch):
    """Every convolution takes the method, in bands of a few cells. Lists the shape of each weight that did."""
    shapes, build = [], winograd.Filter.__init__
    monkeypatch.setattr(winograd.Filter, "__init__", lambda self, w: shapes.append(w.shape) or build(self, w))
    for name, value in {"LEAST_PIXELS": 1, "LEAST_PRODUCTS": 1, "BAND_CELLS": 24}.items():
        monkeypatch.setattr(winograd, name, value)
    return shapes


def operands(size, *shape):
    shapes = shape, (6, shape[1], size, size), (6,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def direct(x, weight, bias, padding):
    return F.conv2d(F.pad(x.double(), padding), weight.double(), bias.double())


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        assert (a - b).norm() <= 1e-5 * b.norm() and (a - b).abs().max() <= 4e-5 * b.abs().max()


@settings(max_examples=40)
@given(
    st.sampled_from([3, 5]), st.integers(1, 2), st.integers(5, 40), st.integers(5, 70), st.tuples(*4 * [st.booleans()])
)
@pytest.mark.parametrize("by_cell", [False, True])
def test_output_and_gradients(transformed, monkeypatch, by_cell, size, batch, height, width, borders):
    monkeypatch.setattr(winograd, "has_slow_products", lambda: by_cell)
    leaves, padding = operands(size, batch, 5, height, width), tuple(size // 2 * edge for edge in borders)
    outs = [convolve(*leaves, padding) for convolve in (winograd.Convolution.apply, direct)]
    grad = torch.randn_like(outs[0])
    assert_close(*([out, *torch.autograd.grad(out, leaves, grad.to(out))] for out in outs))


def test_second_derivative():
    leaves = operands(3, 2, 5, 9, 14)

    def second(convolve):
        grads = torch.autograd.grad(convolve(*leaves, (1, 0, 1, 1)).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    assert_close(second(winograd.Convolution.apply), second(direct))


@pytest.mark.parametrize("backward", [False, True])
def test_model(transformed, small_tiles, backward):
    small_tiles(1 << 17)
    check(tiny(1, 70, 130, depth=1), MODES["fp32"], backward=backward)
    assert {shape[2] for shape in transformed} == {3, 5}


@pytest.mark.parametrize("side", [5, 6, 7, 57, 58, 59, 62, 63])
def test_fusion_leaves_out_only_padding_that_it_cannot_reach(side):
    check(tiny(1, side, 64 - side, depth=1), MODES["fp32"], backward=False)


def test_a_weight_is_transformed_once_for_all_tiles_and_again_for_each_call(transformed, small_tiles):
    case, counts = tiny(1, 64, 128, depth=1), []
    for size in (1 << 30, 1 << 15):
        small_tiles(size)
        transformed.clear()
        case.reference.fusion.conv1.weight.data.neg_()
        check(case, MODES["fp32"], backward=False)
        counts.append(len(transformed))
    assert counts[0] == counts[1] > 0


def test_the_default_widths_take_it_in_fp32_alone(monkeypatch):
    case, calls, call = cases.model(1, 64, 64, token_dim=8), [], winograd.Filter.__call__
    monkeypatch.setattr(winograd.Filter, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            case.fast()(*case.inputs.values())
        try:
            torch.backends.mkldnn.matmul.fp32_precision = "bf16"
            case.fast()(*case.inputs.values())
        finally:
            torch.backends.mkldnn.matmul.fp32_precision = "none"
    assert not calls
    check(case, MODES["fp32"], backward=False)
    assert calls
